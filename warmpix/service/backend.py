"""What the routes ask of one engine, or of many. Nothing here may block the event loop."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from fastapi import Response
from prometheus_client import Metric

from warmpix.api.keys import Key, Options
from warmpix.api.results import EntryInfo, Result
from warmpix.service.formats import Delivery
from warmpix.service.schemas import BatchBody, Health
from warmpix.settings import EngineSettings
from warmpix.sources.kinds import Source
from warmpix.transform.spec import Transform


class Backend(ABC):
    """Methods raise WarmpixErrors, and call `delivery.admit` before they hold an answer."""

    settings: EngineSettings

    @abstractmethod
    async def decode(
        self, data: bytes, options: Options, spec: Transform | None, delivery: Delivery
    ) -> Response: ...

    @abstractmethod
    async def fetch(self, key: Key, spec: Transform | None, delivery: Delivery) -> Response: ...

    @abstractmethod
    async def add(self, sources: Sequence[Source], options: Options) -> list[Result]: ...

    @abstractmethod
    async def batch(
        self, sources: Sequence[Source], body: BatchBody, options: Options, delivery: Delivery
    ) -> Response: ...

    @abstractmethod
    async def missing(self, keys: Sequence[Key]) -> list[Key]: ...

    @abstractmethod
    async def info(self, key: Key) -> EntryInfo: ...

    @abstractmethod
    async def keys(self) -> list[Key]: ...

    @abstractmethod
    async def set_pinned(self, key: Key, pinned: bool) -> None: ...

    @abstractmethod
    async def remove(self, key: Key) -> bool: ...

    @abstractmethod
    async def clear(self) -> None: ...

    @abstractmethod
    async def stats(self) -> dict[str, Any]: ...

    @abstractmethod
    async def metrics(self, own: list[Metric]) -> list[Metric]:
        """All of them, with this process's `own`. Does not raise when a device has failed."""

    @abstractmethod
    async def health(self) -> Health:
        """Raises if only a restart of this process can help."""

    @abstractmethod
    async def readiness(self) -> Health:
        """Raises unless images can be decoded."""

    @abstractmethod
    def close(self) -> None:
        """Blocks until work in progress has ended."""
