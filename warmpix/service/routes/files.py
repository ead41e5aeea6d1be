"""Answers for single files under the root."""

import time
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from warmpix.api.store import Answer, Delivery, Store
from warmpix.device.files import are_settled, status_of
from warmpix.errors import NotCachedError, UnreadablePathError, without_traceback
from warmpix.frontends.transform import Transform
from warmpix.service.bodies.path_sandbox import PathSandbox
from warmpix.service.threads import in_thread
from warmpix.sources.keys import Key, Options
from warmpix.sources.kinds import Refused, Vetted

_REMEMBERED = 1 << 16  # files, at some 500 bytes each
_MOST_RETRIES = 3  # of a file that keeps being replaced


class File(NamedTuple):
    """A file as it was found, for one set of options."""

    source: Vetted
    options: Options
    statted_at: int
    signature: tuple[object, ...]  # which any change alters
    key: Key | None  # if it has not changed since an earlier request
    was_hit: bool  # in that request


class RootFiles:
    """Finds files, and remembers their keys, so that a hit is as cheap as a request by key.

    Every request checks its path anew. All that is saved is the engine's work on the path.
    """

    def __init__(self, store: Store, sandbox: PathSandbox) -> None:
        self._store, self._sandbox = store, sandbox
        self._seen = OrderedDict[int, tuple[tuple[object, ...], Key, bool]]()

    async def find(self, name: str, options: Options) -> File:
        """Raises a SourceError unless the name leads to something within the root."""
        seen, now = self._seen.get(hash((name, options))), time.time_ns()
        if seen and self._sandbox.is_local:  # the kernel has it cached, and a thread costs more
            source = self._sandbox.vet(name)
        else:
            source = await in_thread(self._sandbox.vet, name)
        if isinstance(source, Refused):
            raise without_traceback(source.error)
        s = source.status
        signature = s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns, options
        known = seen[1:] if seen and seen[0] == signature else (None, False)
        return File(source, options, now, signature, *known)

    async def image(self, file: File, spec: Transform | None, delivery: Delivery) -> Answer:
        """As `Store.image`. Only a file that was last a hit is tried by its key first."""
        if file.key and file.was_hit:
            try:
                return await self._store.image(file.key, file.options, spec, delivery)
            except NotCachedError:
                pass
        retries = _MOST_RETRIES
        while True:
            try:
                answer = await self._store.image(file.source, file.options, spec, delivery)
            except UnreadablePathError:
                before, file = file, await self.find(file.source.name, file.options)
                if file.signature == before.signature or (retries := retries - 1) < 0:
                    raise
            else:
                self._remember(file, answer)
                return answer

    def _remember(self, file: File, answer: Answer) -> None:
        status = np.array([status_of(file.source.path, file.source.status)])
        if are_settled(status, file.statted_at).all():
            result, place = answer.results[0], hash((file.source.name, file.options))
            self._seen[place] = file.signature, Key(result.key), result.cached
            if len(self._seen) > _REMEMBERED:
                self._seen.popitem(last=False)
