"""A loader of labelled images."""

import functools
import math
import operator
import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from threading import Event
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import numpy as np
import torch
from numpy.typing import NDArray

from warmpix.api.idling import when_idle
from warmpix.api.interrupts import stopping_when
from warmpix.api.keys import Colour, Options, StoreFilter
from warmpix.api.tensors import Batch, Tensor
from warmpix.cache.columns import KEY_WORDS
from warmpix.errors import InvalidArgumentError, WarmpixError
from warmpix.sources.folders import Search
from warmpix.sources.table import Hinted
from warmpix.transform.items import RandomBoxes
from warmpix.transform.spec import IMAGENET_MEAN, IMAGENET_STD, OnError, Transform, check_call

if TYPE_CHECKING:
    from warmpix import Client, Engine

Path: TypeAlias = str | os.PathLike[str]

IMAGENET = Transform(
    resize=256,
    crop=224,
    mean=IMAGENET_MEAN,
    std=IMAGENET_STD,
    dtype="float32",
    layout="NCHW",
)

_MOST_THREADS = 4


class _Epoch(NamedTuple):
    samples: NDArray[np.int64]
    seeds: NDArray[np.int64]
    flips: NDArray[np.bool_]


class _Made(NamedTuple):
    """One batch, which has a row for each of its samples that has no error."""

    images: Tensor
    part: slice  # of the epoch
    errors: dict[int, WarmpixError]  # by place in the batch


def _read_tree(root: Path, search: Search) -> tuple[list[str], list[tuple[Path, int]]]:
    """Classes are the folders directly under `root`, numbered in sorted order."""
    try:
        classes = sorted(e.name for e in os.scandir(root) if e.is_dir() and e.name[0] != ".")
    except OSError as error:
        raise InvalidArgumentError(f"cannot list {os.fspath(root)!r}: {error.strerror}") from None
    samples: list[tuple[Path, int]] = [
        (path, label)
        for label, name in enumerate(classes)
        for path in search.images_under(os.path.join(root, name))
    ]
    if not samples:
        remark = search.remark and f"; {search.remark}"
        raise InvalidArgumentError(
            f"{os.fspath(root)!r} holds no class folders with images{remark}"
        )
    if search.passed_over.keys() - {"hidden"}:
        warnings.warn(f"in {os.fspath(root)!r}: {search.remark}", stacklevel=3)
    return classes, samples


def _whole_number(name: str, value: Any, least: int = 0) -> int:
    with suppress(TypeError):
        if (number := operator.index(value)) >= least:
            return number
    raise InvalidArgumentError(f"{name} must be a whole number from {least} up, not {value!r:.80}")


def _source_of(sample: Any) -> Any:
    return os.fsdecode(sample[0]) if isinstance(sample[0], os.PathLike) else sample[0]


class ImageLoader:
    """Yields (images, labels) on the engine's device, valid on the current torch stream.

    `data` is an ImageFolder tree, a list of (path, label), or paths with `labels` beside them.
    Batches are made ahead on a thread and a side stream; the host blocks only if that falls behind.
    Each pass is a new epoch, and depends only on `seed`, the rank and the epoch's number. A file
    is not looked at again while its image stays cached.

    random_crop: cut a box as RandomResizedCrop does, within `scale` and `ratio`, and resize it
        straight to the transform's output size.
    rank, world_size: torch.distributed's by default. A rank keeps the same images in every epoch,
        so its cache needs only those. A shard that is one short repeats an image.
    on_error: "skip" leaves bad files out with a warning, and lists them in `errors`.
    """

    def __init__(
        self,
        data: Path | Iterable[Any],
        engine: "Engine | Client",
        batch_size: int = 256,
        transform: Transform = IMAGENET,
        *,
        labels: Sequence[Any] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        random_crop: bool = False,
        scale: tuple[float, float] = RandomBoxes.scale,
        ratio: tuple[float, float] = RandomBoxes.ratio,
        random_flip: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        prefetch: int = 2,
        on_error: OnError = "raise",
        exif: bool = True,
        store_size: int | None = None,
        store_filter: StoreFilter = None,
        allow_truncated: bool = False,
        background: Colour | None = None,
    ) -> None:
        if not hasattr(engine, "batch"):
            raise InvalidArgumentError(f"engine must be an Engine or a Client, not {engine!r:.80}")
        self.classes: list[str] = []
        search = Search()
        if isinstance(data, str | os.PathLike):
            self.classes, data = _read_tree(data, search)
        self.passed_over = dict(search.passed_over)
        self.samples = list(data)
        if labels is not None:
            if len(labels) != len(self.samples):
                raise InvalidArgumentError(f"{len(labels)} labels for {len(self.samples)} paths")
            self.samples = list(zip(self.samples, np.asarray(labels).tolist(), strict=True))
        if any(isinstance(sample, str | bytes | os.PathLike) for sample in self.samples):
            raise InvalidArgumentError("give (path, label) pairs, or `labels` beside the paths")
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        self.errors: dict[Path, WarmpixError] = {}
        self.epoch = 0

        joined = torch.distributed.is_available() and torch.distributed.is_initialized()
        if world_size is None:
            world_size = torch.distributed.get_world_size() if joined else 1
        if rank is None:
            rank = torch.distributed.get_rank() if joined else 0
        rank, world_size = _whole_number("rank", rank), _whole_number("world_size", world_size, 1)
        if rank >= world_size:
            raise InvalidArgumentError(f"rank {rank} needs a larger world_size than {world_size}")
        if world_size > len(self.samples):
            raise InvalidArgumentError(
                f"{len(self.samples)} images are too few for a world_size of {world_size}"
            )
        batch_size = _whole_number("batch_size", batch_size, 1)
        prefetch, seed = _whole_number("prefetch", prefetch), _whole_number("seed", seed)
        everything = np.arange(len(self.samples))
        if shuffle:  # not by `seed`: shards must not overlap where each rank has its own
            np.random.default_rng(0).shuffle(everything)
        self._shard = np.resize(everything[rank::world_size], -(-len(everything) // world_size))

        transform = check_call(transform, on_error)
        if not transform.has_row_for_each:
            raise InvalidArgumentError("labels need a transform that gives one row for each image")
        self._boxes = RandomBoxes((), scale, ratio) if random_crop else None
        if random_crop:
            if transform.output_size is None:
                raise InvalidArgumentError(
                    "random_crop needs a transform with a crop or an exact resize"
                )
            transform = transform.squashed_to(transform.output_size)
        self._engine, self._transform, self.batch_size = engine, transform, batch_size
        self._shuffle, self._entropy, self._random_flip = shuffle, (seed, rank), random_flip
        self._drop_last, self._prefetch, self._on_error = drop_last, prefetch, on_error
        self._options: dict[str, Any] = vars(
            Options(exif, store_size, allow_truncated, background, store_filter)
        )
        numbers = np.array([label for _, label in self.samples])
        if numbers.dtype.kind not in "biuf":
            raise InvalidArgumentError(f"labels must be numbers, not {self.samples[0][1]!r:.80}")
        self._labels = torch.as_tensor(numbers.tolist())
        self._keys = np.zeros((len(self.samples), KEY_WORDS), np.int64)
        self._device = torch.device(engine.device)
        # Not torch's: they come from a pool, so one of them could also be capturing a graph.
        self._stream = engine._new_stream()
        # In one call, the engine reads one batch's files while the GPU decodes another's.
        self._batches_per_call = 1
        if transform.output_size and (settings := getattr(engine, "settings", None)):
            values = math.prod(transform.shape_of(batch_size, *transform.output_size))
            fitting = settings.max_output_size // (values * transform.values.itemsize)
            self._batches_per_call = max(min(prefetch, fitting), 1)

    @functools.cached_property
    def _sources(self) -> NDArray[np.object_]:
        """As `samples` has them when the first pass begins."""
        return np.fromiter(map(_source_of, self.samples), object, len(self.samples))

    def __len__(self) -> int:
        whole, rest = divmod(len(self._shard), self.batch_size)
        return whole + bool(rest and not self._drop_last)

    def set_epoch(self, epoch: int) -> None:
        """Numbers the next pass, as when resuming."""
        self.epoch = _whole_number("epoch", epoch)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        rng = np.random.default_rng([*self._entropy, self.epoch, 1])
        self.epoch += 1
        order = rng.permutation(self._shard) if self._shuffle else self._shard
        flips = (rng.random(len(order)) < 0.5) & self._random_flip
        return self._run(_Epoch(order, rng.integers(1 << 63, size=len(order)), flips))

    def _run(self, epoch: _Epoch) -> Iterator[tuple[Any, Any]]:
        labels = self._labels[epoch.samples]
        if self._device.type == "cuda":  # from pinned memory, or the copy would wait for the model
            labels = labels.pin_memory().to(self._device, non_blocking=True)
        # The first batch is made alone, since the caller is waiting for it.
        bounds = 0, *range(1, len(self), self._batches_per_call), len(self)
        calls = [slice(a * self.batch_size, b * self.batch_size) for a, b in pairwise(bounds) if b]
        calls_ahead = self._prefetch // self._batches_per_call
        threads, left = ThreadPoolExecutor(min(calls_ahead + 1, _MOST_THREADS), "loader"), Event()
        ahead: deque[Future[list[_Made]]] = deque()
        # A call starts once the one before it only waits. Sooner, they would fight for the GIL.
        turn = Event()
        turn.set()
        try:
            for number in range(len(calls)):
                for coming in calls[number + len(ahead) : number + calls_ahead + 1]:
                    turns = turn, (turn := Event())
                    ahead.append(threads.submit(self._load_in_turn, *turns, epoch, coming, left))
                for images, part, errors in ahead.popleft().result():
                    targets = labels[part]
                    if errors:
                        self._report(errors, epoch.samples[part])
                        targets = targets[[at for at in range(len(targets)) if at not in errors]]
                    if images.shape[0]:
                        yield torch.from_dlpack(images), targets
        finally:
            left.set()
            threads.shutdown()  # cancels none, as a later call would wait for its turn for ever

    def _load_in_turn(
        self, own: Event, following: Event, epoch: _Epoch, part: slice, left: Event
    ) -> list[_Made]:
        try:
            own.wait()
            with stopping_when(left.is_set), when_idle(following.set):
                return [] if left.is_set() else self._load(epoch, part)
        finally:
            following.set()

    def _load(self, epoch: _Epoch, part: slice) -> list[_Made]:
        samples = epoch.samples[part]
        sources = Hinted(self._sources[samples].tolist())
        sources.hints = self._keys.take(samples, 0)
        boxes = self._boxes and RandomBoxes(
            cast(Sequence[int], epoch.seeds[part]), self._boxes.scale, self._boxes.ratio
        )
        batch = self._engine.batch(
            sources,
            self._transform,
            boxes=boxes,
            flips=epoch.flips[part],
            on_error="skip",
            stream=self._stream,
            **self._options,
        )
        self._keys[samples] = batch._keys
        return list(self._split(batch, part.start, len(samples)))

    def _split(self, whole: Batch, start: int, count: int) -> Iterator[_Made]:
        """Not by torch's views, which autograd would take to be changed together."""
        all_errors, row = whole.errors if whole.shape[0] < count else {}, 0
        for first in range(0, count, self.batch_size):
            end = min(first + self.batch_size, count)
            errors = {at - first: error for at, error in all_errors.items() if first <= at < end}
            kept = end - first - len(errors)
            yield _Made(whole._rows(row, kept), slice(start + first, start + end), errors)
            row += kept

    def _report(self, errors: dict[int, WarmpixError], samples: NDArray[np.int64]) -> None:
        for index, error in errors.items():
            source = self.samples[samples[index]][0]
            named = isinstance(source, str | os.PathLike)
            path = source if named else f"sample {samples[index]}"
            if self._on_error == "raise":
                raise type(error)(f"{os.fspath(path)!r:.300}: {error}")
            if path not in self.errors:
                warnings.warn(f"skipping {os.fspath(path)!r:.300}: {error}", stacklevel=3)
            self.errors[path] = error
