"""Takes a batch apart by shard, and puts the shards' rows together in order."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmpix.api import wire
from warmpix.api.results import Result
from warmpix.cluster.shard import Answer
from warmpix.engine.batching import Share
from warmpix.errors import InvalidArgumentError
from warmpix.service.schemas import BatchBody
from warmpix.transform.items import RandomBoxes


def part_of(body: BatchBody, places: list[int], count: int) -> BatchBody:
    """For the items at `places`. Bad ones are skipped, so that the whole can name the first."""

    def picked(values: Sequence[Any] | None) -> list[Any] | None:
        return None if values is None else [values[place] for place in places]

    boxes: Any = body.boxes
    if isinstance(boxes, RandomBoxes):
        boxes = dataclasses.replace(boxes, seeds=picked(boxes.seeds) or [])
    else:
        boxes = picked(boxes)
    part = BatchBody.model_construct(
        transform=body.transform, boxes=boxes, flips=picked(body.flips), on_error="skip"
    )
    part._share = Share(places, count)
    return part


class Gathered:
    """The shards' frames, as one array that has yet to be copied together."""

    def __init__(self, count: int, body: BatchBody, frames: list[tuple[list[int], Answer]]) -> None:
        spec = body.transform
        self.dtype = spec.values.dtype
        self.shape: tuple[int, ...] = spec.shape_of(0, *(spec.output_size or (0, 0)))
        results: dict[int, Result] = {}
        self._rows: dict[int, NDArray[Any]] = {}
        for places, (headers, data) in frames:
            line = int(dict(headers)[wire.LINE_LENGTH.lower().encode()])
            theirs, fields = wire.unpack_line(data[:line].tobytes())
            results.update(zip(places, theirs, strict=True))
            rows = data[line:].view(self.dtype).reshape(fields["shape"])
            kept = [place for place in places if results[place].error is None]
            if kept and self._rows and rows.shape[1:] != self.shape[1:]:
                raise InvalidArgumentError(
                    f"source {kept[0]} comes out in another size than source {min(self._rows)}; "
                    "give the Transform a crop or an exact resize"
                )
            self._rows.update(zip(kept, rows, strict=True))
            if kept:
                self.shape = (len(self._rows), *rows.shape[1:])
        self.results = [results[place] for place in range(count)]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def numpy(self, out: NDArray[Any] | None = None) -> NDArray[Any]:
        out = np.empty(self.shape, self.dtype) if out is None else out
        for row, place in enumerate(sorted(self._rows)):
            out[row] = self._rows[place]
        return out
