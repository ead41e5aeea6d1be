"""Takes a batch apart by shard, and puts the shards' rows together in order."""

import dataclasses
import math
from typing import Any

from numpy.typing import NDArray

from warmpix.api.results import Result
from warmpix.api.store import Answer, BatchRequest, HostArray
from warmpix.errors import InvalidArgumentError
from warmpix.transform.items import RandomBoxes, Share
from warmpix.transform.spec import Transform


def part_of(request: BatchRequest, places: list[int], count: int) -> BatchRequest:
    """For the items at `places`. Bad ones are skipped, so that the whole can name the first."""

    def picked(values: Any) -> list[Any] | None:
        return None if values is None else [values[place] for place in places]

    boxes = request.boxes
    if isinstance(boxes, RandomBoxes):
        boxes = dataclasses.replace(boxes, seeds=picked(boxes.seeds) or [])
    else:
        boxes = picked(boxes)
    share = Share(places, count)
    return BatchRequest(request.transform, boxes, picked(request.flips), "skip", share)


class Gathered:
    """The shards' answers, as one array that has yet to be copied together."""

    def __init__(self, count: int, spec: Transform, parts: list[tuple[list[int], Answer]]) -> None:
        self._dtype = spec.values.dtype
        self._shape: tuple[int, ...] = spec.shape_of(0, *(spec.output_size or (0, 0)))
        results: dict[int, Result] = {}
        self._rows: dict[int, NDArray[Any]] = {}
        for places, (theirs, array) in parts:
            assert isinstance(array, HostArray)
            results.update(zip(places, theirs, strict=True))
            kept = [place for place in places if results[place].error is None]
            if kept and self._rows and array.shape[1:] != self._shape[1:]:
                raise InvalidArgumentError(
                    f"source {kept[0]} comes out in another size than source {min(self._rows)}; "
                    "give the Transform a crop or an exact resize"
                )
            self._rows.update(zip(kept, array.numpy(), strict=True))
            if kept:
                self._shape = (len(self._rows), *array.shape[1:])
        self.results = [results[place] for place in range(count)]

    @property
    def nbytes(self) -> int:
        return math.prod(self._shape) * self._dtype.itemsize

    def joined(self) -> HostArray:
        """Blocks while the rows are copied."""
        whole = HostArray.empty(self._shape, self._dtype)
        out = whole.numpy()
        for row, place in enumerate(sorted(self._rows)):
            out[row] = self._rows[place]
        return whole
