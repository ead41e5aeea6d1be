"""Takes a batch apart by shard, and puts the shards' rows together in order."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmpix.api.results import Result
from warmpix.api.store import Answer, BatchRequest, HostArray
from warmpix.api.wire import split_files
from warmpix.frontends.arrangement import Arrangement, other_channels, other_size
from warmpix.frontends.boxes import RandomBoxes
from warmpix.frontends.items import Share
from warmpix.frontends.transform import Transform
from warmpix.pipeline.geometry import PAIRS, WINDOW


def part_of(request: BatchRequest, places: list[int], count: int) -> BatchRequest:
    """The request for the items at `places`. It skips bad ones, so the whole can name the first."""

    def picked(values: Any) -> list[Any] | None:
        return None if values is None else [values[place] for place in places]

    boxes = request.boxes
    if isinstance(boxes, RandomBoxes):
        boxes = dataclasses.replace(boxes, seeds=picked(boxes.seeds) or [])
    else:
        boxes = picked(boxes)
    own: Any = {
        name: picked(getattr(request, name)) for name in ("flips", "sizes", "seeds", "steps")
    }
    return request._replace(boxes=boxes, on_error="skip", share=Share(places, count), **own)


def gathered_files(parts: list[tuple[list[int], Answer]]) -> tuple[list[Result], list[memoryview]]:
    """Puts the results and the files of the shards' answers to `encode` in order."""
    results: dict[int, Result] = {}
    files: dict[int, memoryview] = {}
    for places, (theirs, array, sizes) in parts:
        assert isinstance(array, HostArray)
        assert sizes is not None
        results.update(zip(places, theirs, strict=True))
        kept = [place for place in places if results[place].error is None]
        files.update(zip(kept, split_files(array.data, sizes.tolist()), strict=True))
    return [results[place] for place in sorted(results)], [files[place] for place in sorted(files)]


class Gathered:
    """The shards' answers, as one array that has yet to be copied together."""

    def __init__(self, count: int, spec: Transform, parts: list[tuple[list[int], Answer]]) -> None:
        self._spec = spec
        results: dict[int, Result] = {}
        self._items: dict[int, NDArray[Any]] = {}
        depths: dict[int, int] = {}
        table = np.zeros((count, len(PAIRS), 2), np.int64)
        for places, (theirs, array, geometry) in parts:
            assert isinstance(array, HostArray)
            assert geometry is not None
            results.update(zip(places, theirs, strict=True))
            kept = [place for place in places if results[place].error is None]
            table[kept] = geometry
            own = Arrangement.of_array(spec, geometry[:, WINDOW], array.shape)
            self._items.update(zip(kept, own.parts_of(array.numpy()), strict=True))
            depths.update(dict.fromkeys(kept, own.depth))
        self.results, kept = [results[place] for place in range(count)], sorted(self._items)
        self.geometry = table[kept]
        windows = self.geometry[:, WINDOW]
        if not spec.is_arranged and (others := (windows != windows[:1]).any(axis=1)).any():
            raise other_size(*((kept[n], tuple(windows[n].tolist())) for n in (0, others.argmax())))
        depth = depths[kept[0]] if kept else spec.depth
        for place in (place for place in kept if depths[place] != depth):
            raise other_channels((kept[0], depth), (place, depths[place]))
        self.arrangement = Arrangement(spec, windows, depth)

    def joined(self) -> HostArray:
        """Copies the items into one array. Blocks."""
        spec, whole = self._spec, HostArray.empty(self.arrangement.shape, self._spec.values.dtype)
        parts = self.arrangement.parts_of(whole.numpy())
        for part, place in zip(parts, sorted(self._items), strict=True):
            item = self._items[place]
            if item.shape != part.shape:  # its shard has padded it only to the largest there
                padding = spec.conversion(self.arrangement.depth).padding
                part[:] = padding.reshape((-1, 1, 1) if spec.layout == "NCHW" else -1)
            part[tuple(map(slice, item.shape))] = item
        return whole
