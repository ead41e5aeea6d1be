"""Makes a job of the placeholders in a collated batch."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from warmpix.errors import InvalidArgumentError
from warmpix.ops.seeds import words_from
from warmpix.torch.batch_segment import BatchSegment
from warmpix.torch.calls import ragged
from warmpix.torch.containers import copied, replaced
from warmpix.torch.jobs import Assembled, Job, NothingLeft, Outputs, Request, bad_rows, without
from warmpix.torch.placeholders import (
    DeferredImage,
    Placeholder,
    ViewTransforms,
    placeholder,
    views_of,
)

_GIVEN = -1  # in place of a request: the images that are tensors already


@dataclass(slots=True)
class _RowSelection:
    """Takes a placeholder's place in a job. It has a (request, view, row) for each image."""

    picks: Any
    stacked: bool

    def filled(self, outputs: Any) -> Any:
        if not self.stacked:
            request, view, row = self.picks[0]
            return outputs[request][view].image(row)
        picks = np.asarray(self.picks)
        parts = np.split(picks, np.flatnonzero(np.diff(picks[:, :2], axis=0).any(axis=1)) + 1)
        stacks = [outputs[part[0, 0]][part[0, 1]].stack(part[:, 2]) for part in parts]
        if len(stacks) == 1:
            return stacks[0]
        request, view, _ = picks[picks[:, 0].argmax()]  # any but the given ones
        return outputs[request][view].copied(lambda: torch.cat(stacks))


class _Given:
    """Acts as an `Output` for the images that are tensors already."""

    def __init__(self, images: list[Any], side: Any) -> None:
        self._images, self._side = images, side

    def _moved(self, tensor: Any) -> Any:
        if tensor.is_cuda:  # which the current stream may still be writing
            torch.cuda.current_stream(tensor.device).synchronize()
        return self._side.copied(lambda: tensor.to(self._side.device, copy=True))

    def image(self, row: int) -> Any:
        return self._moved(self._images[row])

    def stack(self, rows: Any) -> Any:
        return self._moved(torch.stack([self._images[row] for row in rows]))


class _Planner:
    """Sorts a batch's images into requests: one for each stack and deferred transform."""

    def __init__(self, placeholders: list[Placeholder]) -> None:
        columns: dict[tuple[ViewTransforms, int | None], list[DeferredImage]] = {}
        self.given: list[Any] = []
        self.places: dict[int, tuple[int, int, int]] = {}  # by id: request, first view, row
        seen = set()
        for number, one in enumerate(placeholders):
            for image, _ in one.picks:
                if image.views is None:
                    self.places[id(image)] = _GIVEN, 0, len(self.given)
                    self.given.append(image.source)
                elif id(image) not in seen:
                    seen.add(id(image))
                    key = (image.views, number) if one.stacked else (image.views, None)
                    columns.setdefault(key, []).append(image)
        self.requests: list[Request] = []
        self.names: list[list[str | None]] = []
        for (views, stack), images in columns.items():
            self._add(images, ragged(views) if stack is None else views)

    def _add(self, images: list[DeferredImage], views: ViewTransforms) -> None:
        """Deferred transforms that were given the same files share a request, and so one decode."""
        sources, first = [image.source for image in images], 0
        draws = np.array([[image.draw for image in images]], np.uint64)
        if len(views.transforms) > 1:
            draws = words_from(draws[0], len(views.transforms)) * (draws != 0)
        known = [(request.sources, request.views.mode) for request in self.requests]
        if (sources, views.mode) in known:
            request = self.requests[number := known.index((sources, views.mode))]
            first, request.views = len(request.views.transforms), _both(request.views, views)
            request.seeds = np.concatenate([request.seeds, draws])
        else:
            number = len(known)
            self.requests.append(Request(sources, views, draws))
            self.names.append([image.name for image in images])
        self.places |= {id(image): (number, first, row) for row, image in enumerate(images)}

    def selection(self, one: Placeholder) -> _RowSelection:
        """A placeholder's selection, without picks for images that the batch leaves out."""
        places = [(self.places.get(id(image)), view) for image, view in one.picks]
        picks = [(place[0], place[1] + view, place[2]) for place, view in places if place]
        return _RowSelection(np.array(picks) if one.stacked else picks, one.stacked)


def _both(first: ViewTransforms, second: ViewTransforms) -> ViewTransforms:
    return views_of(first.transforms + second.transforms, first.mode)


def placeholders_in(value: Any) -> list[Placeholder]:
    found: list[Placeholder] = []
    if Placeholder.are_in_use:
        replaced(value, Placeholder, found.append)
    return found


def copied_samples(samples: list[Any]) -> list[Any]:
    """Copies samples: `collate_fn` may change them, and a tensor's view pickles its whole base."""
    return [copied(sample, Placeholder) for sample in samples]


class CollatedJob(Job):
    """A job from a collated batch. It may be made in a worker, and pickled from there."""

    collate_fn: Callable[[Any], Any]  # which is set in the loader's process

    def __init__(self, batch: Any, samples: list[Any], keep_samples: bool) -> None:
        plan = _Planner(placeholders_in(batch))
        self.requests, self._names, self._given = plan.requests, plan.names, plan.given
        self._batch = replaced(batch, Placeholder, plan.selection)
        self._owners = [np.full(len(request.sources), -1) for request in self.requests]
        self._assembled = False
        owner = 0

        def owned(one: Placeholder) -> _RowSelection:
            selection = plan.selection(one)
            for request, _, row in selection.picks:
                if request != _GIVEN:
                    self._owners[request][row] = owner
            return selection

        kept = []
        for owner in range(len(samples) if self.requests else 0):
            kept.append(replaced(samples[owner], Placeholder, owned))
        whole = samples and all(owners.min() >= 0 for owners in self._owners)
        self._samples: list[Any] | bytes | None = kept if keep_samples and whole else None

    def pack(self) -> None:
        """Readies it for leaving a worker."""
        if self._samples:  # seldom needed, so each tensor among them must not take shared memory
            self._samples = pickle.dumps(self._samples)
        for request in self.requests:
            files = request.sources
            if isinstance(files, list) and set(map(type, files)) == {bytes} and any(files):
                request.sources = BatchSegment(files)

    def name(self, request: int, row: int) -> str:
        owner = self._owners[request][row]
        if name := self._names[request][row]:
            return name
        if owner >= 0 and self.indices is not None:
            return f"sample {self.indices[owner]}"
        place = f"image {row}" if owner < 0 else f"sample {owner}"
        return f"{place} of a batch" if self.digest is None else f"{place} of batch {self.number}"

    @property
    def has_images(self) -> bool:
        return bool(self.requests or self._given)

    @property
    def has_host_images_only(self) -> bool:
        """Tells whether the data set seems to have decoded its images itself."""
        found: list[Any] = []
        replaced(self._batch, (torch.Tensor, np.ndarray), found.append)
        return not self.has_images and any(one.ndim >= 3 for one in found)

    def assemble(self, outputs: Outputs, side: Any) -> Assembled:
        bad, batch, gone = [list(bad_rows(views)) for views in outputs], self._batch, set()
        if self._samples and (any(bad) or self._assembled):  # the caller may have changed it
            pairs = zip(self._owners, bad, strict=True)
            gone = {int(owner) for owners, rows in pairs for owner in owners[rows]}
            batch = self._collated_without(gone)
        elif any(bad):
            gone = {row for rows in bad for row in rows}
            batch = self._rows_without(gone)
        self._assembled, parts = True, [*outputs, [_Given(self._given, side)]]
        batch = replaced(batch, _RowSelection, lambda selection: selection.filled(parts))
        return Assembled(batch, without(self.indices, gone))

    def _collated_without(self, gone: set[int]) -> Any:
        """Collates again without `gone`: only `collate_fn` knows what a sample becomes."""
        samples: Any = self._samples
        samples = pickle.loads(samples) if isinstance(samples, bytes) else copied_samples(samples)
        kept = [
            replaced(s, _RowSelection, self._revived)
            for at, s in enumerate(samples)
            if at not in gone
        ]
        if not kept:
            raise NothingLeft
        return replaced(self.collate_fn(kept), Placeholder, self._selection_of_revived)

    def _revived(self, selection: _RowSelection) -> Placeholder:
        """Makes a selection a placeholder again, with requests and rows in place of files."""
        picks = [
            (DeferredImage(self._given[row]), 0)
            if request == _GIVEN
            else (DeferredImage((request, row), None, self.requests[request].views), view)
            for request, view, row in selection.picks
        ]
        return placeholder(picks, selection.stacked)

    def _selection_of_revived(self, one: Placeholder) -> _RowSelection:
        picks = []
        for image, view in one.picks:
            if image.views is None:
                self._given.append(image.source)
            request, row = image.source if image.views else (_GIVEN, len(self._given) - 1)
            picks.append((request, view, row))
        return _RowSelection(picks, one.stacked)

    def _rows_without(self, bad: set[int]) -> Any:
        """Drops bad rows from a batch that cannot be collated again."""
        count = max(len(request.sources) for request in self.requests)
        rows = list(range(count))
        if not (kept := [row for row in rows if row not in bad]):
            raise NothingLeft

        def shortened(column: Any) -> Any:
            if isinstance(column, _RowSelection) and [row for *_, row in column.picks] == rows:
                return _RowSelection(column.picks[kept], True)
            if isinstance(column, list | tuple):
                if column and all(isinstance(one, _RowSelection) and one.stacked for one in column):
                    return type(column)(map(shortened, column))
                if len(column) == count:
                    return type(column)(column[row] for row in kept)
            if isinstance(column, torch.Tensor | np.ndarray) and column.shape[:1] == (count,):
                return column[kept]
            raise InvalidArgumentError(
                "cannot skip a bad image in this batch, whose parts do not each have one entry for "
                "each image; call the deferred transform in the data set, and let the loader batch"
            )

        batch = self._batch
        if isinstance(batch, Mapping):
            return {key: shortened(column) for key, column in batch.items()}
        if isinstance(batch, list | tuple) and not all(
            isinstance(one, _RowSelection) and not one.stacked for one in batch
        ):
            return getattr(batch, "_make", type(batch))(map(shortened, batch))
        return shortened(batch)
