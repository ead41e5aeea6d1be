"""The store over many shards."""

import contextlib
import copy
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from prometheus_client import Metric

from warmpix.api.results import EntryInfo, Result
from warmpix.api.store import Answer, Backing, BatchRequest, Delivery, HostArray, Store
from warmpix.cluster.batches import Gathered, gathered_files, part_of
from warmpix.cluster.shards import ShardLink, ShardLostError, Shards
from warmpix.codecs.jpeg.format import JpegFormat
from warmpix.core.admit import AdmitPeak, check_bytes, check_pixels
from warmpix.device import Sizing
from warmpix.errors import NotCachedError, NotReadyError, SourceError
from warmpix.frontends.transform import Transform
from warmpix.service.metrics import families_of, timed
from warmpix.service.threads import in_thread
from warmpix.settings import EngineSettings
from warmpix.sources.keys import Key, Options, keys_of
from warmpix.sources.kinds import Source
from warmpix.sources.paths import Paths
from warmpix.sources.table import SourceTable

_QUICK_BYTES = 512 << 10  # hashing more would hold the event loop up


def _labelled(families: Iterable[Metric], **labels: str) -> list[Metric]:
    copies = [copy.copy(family) for family in families]
    for family in copies:
        family.samples = [s._replace(labels=s.labels | labels) for s in family.samples]
    return copies


def _total(values: list[Any]) -> Any:
    if isinstance(values[0], str):
        return ",".join(sorted(set(values)))
    if isinstance(values[0], dict):
        return dict(sum(map(Counter, values), Counter()))
    return sum(values)


async def _check_items(request: BatchRequest, count: int) -> None:
    # Many steps take a second to check, which would hold up every other request.
    items = await in_thread(request.items, count) if request.steps else request.items(count)
    items.check_against(request.transform)


def _check_results(request: BatchRequest, results: list[Result]) -> None:
    """Raises the first bad source's error, unless the request skips those as the shards do."""
    for index, result in enumerate(results):
        if request.on_error == "raise" and isinstance(result.error, SourceError):
            raise result.error.at(index)


class ClusterStore(Store):
    """Sends each source to its key's shard, which hashes it again: a key here only routes."""

    def __init__(self, name: str, shards: Shards, settings: EngineSettings) -> None:
        self.name, self.settings, self._shards = name, settings, shards
        self._paths = Paths(Sizing(1, 1), 1)
        self._backing = Backing(settings.device, settings.decoder)

    async def _keys_of(self, sources: Sequence[Source], options: Options) -> Sequence[str]:
        def find() -> Sequence[str]:
            """Hashes the sources. A bad one has no key; any shard will find it bad."""
            table = SourceTable(sources, options, self._paths)
            table.hash_on_host(table.unnamed, self.settings.max_file_size)
            return keys_of(table.keys)

        sizes = [len(s) if isinstance(s, bytes | Key) else _QUICK_BYTES for s in sources]
        return find() if sum(sizes) < _QUICK_BYTES else await in_thread(find)

    async def image(
        self, source: Source, options: Options, spec: Transform | None, delivery: Delivery
    ) -> Answer:
        (key,) = [source] if isinstance(source, Key) else await self._keys_of([source], options)
        with timed("shard"):
            asked = source, options, spec, delivery.pixels, delivery.jpeg
            answer: Answer = await self._shards.at_home(key, "image", *asked)
        if isinstance(answer.array, HostArray):
            delivery.admit(answer.array.nbytes)
        return answer

    async def add(self, sources: Sequence[Source], options: Options) -> list[Result]:
        async def add_there(link: ShardLink, places: list[int]) -> Any:
            return await link.call("add", [sources[place] for place in places], options)

        keys = await self._keys_of(sources, options)
        with timed("shard"):
            parts = await self._shards.spread(keys, add_there)
        results = {place: r for part in parts for place, r in zip(*part, strict=True)}
        return [results[place] for place in range(len(sources))]

    async def _in_parts(
        self,
        method: str,
        sources: Sequence[Source],
        options: Options,
        request: BatchRequest,
        jpeg: JpegFormat | None = None,
    ) -> list[tuple[list[int], Answer]]:
        """Has each shard answer for its own sources, and gives their places with each answer."""

        async def make_there(link: ShardLink, places: list[int]) -> Answer:
            own, part = [sources[place] for place in places], part_of(request, places, len(sources))
            answer: Answer = await link.call(method, own, options, part, True, jpeg)
            return answer

        keys = await self._keys_of(sources, options)
        with timed("shard"):
            return await self._shards.spread(keys, make_there)

    async def batch(
        self, sources: Sequence[Source], options: Options, request: BatchRequest, delivery: Delivery
    ) -> Answer:
        count, spec = len(sources), request.transform
        await _check_items(request, count)
        admit_peak = AdmitPeak(delivery.admit)

        def admit(size: int) -> None:
            check_bytes(size, self.settings.max_output_size)
            admit_peak(size)

        admit(math.prod(spec.shape_of(count, *(spec.output_size or (0, 0)))) * spec.values.itemsize)
        whole = Gathered(count, spec, await self._in_parts("batch", sources, options, request))
        _check_results(request, whole.results)
        if canvas := whole.arrangement.canvas:  # each shard has seen only its own largest
            check_pixels(*canvas, self.settings.max_pixels)
        admit(whole.arrangement.nbytes)
        with timed("render"):
            return Answer(whole.results, await in_thread(whole.joined), whole.geometry)

    async def encode(
        self, sources: Sequence[Source], options: Options, request: BatchRequest, delivery: Delivery
    ) -> Answer:
        await _check_items(request, len(sources))
        parts = await self._in_parts("encode", sources, options, request, delivery.jpeg)
        results, files = gathered_files(parts)
        _check_results(request, results)
        sizes = np.array(list(map(len, files)), np.int64)
        check_bytes(total := int(sizes.sum()), self.settings.max_output_size)
        delivery.admit(total)
        with timed("render"):
            return Answer(results, await in_thread(HostArray.of_files, files), sizes)

    async def missing(self, keys: Sequence[Key]) -> list[Key]:
        async def ask_there(link: ShardLink, places: list[int]) -> Any:
            return await link.call("missing", [keys[place] for place in places])

        absent = {key for _, part in await self._shards.spread(keys, ask_there) for key in part}
        return [key for key in keys if key in absent]

    async def info(self, key: Key) -> EntryInfo:
        info: EntryInfo = await self._shards.at_home(key, "info", key)
        return info

    async def _on_all(self, method: str, *args: Any) -> dict[ShardLink, Any]:
        answers = await self._shards.everywhere("call", method, *args)
        self._shards.home_of("")  # raises if none is left
        return answers

    async def keys(self) -> list[Key]:
        """Lists the keys, but not those that a shard has in place of their present owner."""
        held = await self._on_all("keys")
        home_of = self._shards.home_of
        return await in_thread(
            lambda: [key for link, keys in held.items() for key in keys if home_of(key) is link]
        )

    async def set_pinned(self, key: Key, pinned: bool) -> None:
        if not pinned:  # a former home may still hold it
            with contextlib.suppress(NotCachedError):
                await self._on_all("set_pinned", key, False)
        await self._shards.at_home(key, "set_pinned", key, pinned)

    async def remove(self, key: Key) -> bool:
        """Removes a key from every shard, or a substitute's copy could turn up again."""
        removed = await self._on_all("remove", key)
        return bool(removed.get(self._shards.home_of(key)))

    async def clear(self) -> None:
        await self._on_all("clear")

    async def stats(self) -> dict[str, Any]:
        each = await self._shards.everywhere("stats")
        names = {name: None for stats in each.values() for name in stats if name != "pid"}
        totals = {name: _total([s[name] for s in each.values() if name in s]) for name in names}
        shards = [
            {"shard": link.number, "up": link in each, **each.get(link, {})}
            for link in self._shards.links
        ]
        return totals | {"shards_up": len(each), "shards": shards}

    async def report(self, own: list[Metric]) -> None:
        with contextlib.suppress(ShardLostError, NotReadyError):
            await self._shards.home_of(self.name).ask("report", self.name, own)

    async def metrics(self, own: list[Metric]) -> list[Metric]:
        each = await self._shards.everywhere("metrics")
        families = families_of({"shards_up": len(each)})
        reports: dict[str, list[Metric]] = {}
        for link in self._shards.links:
            theirs, kept = each.get(link) or (families_of({"up": 0}), {})
            families += _labelled(theirs, shard=str(link.number))
            reports |= kept
        for name, report in (reports | {self.name: own}).items():
            families += _labelled(report, replica=name)
        return families

    async def health(self) -> Backing:
        """Always passes, since restarting a front end would not bring a shard back."""
        return self._backing

    async def readiness(self) -> Backing:
        backing: Backing = await self._shards.at_home(self.name, "readiness")
        self._backing = backing
        return backing

    def close(self) -> None:
        self._shards.close()
