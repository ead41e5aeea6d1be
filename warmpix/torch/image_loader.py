"""A loader of labelled images."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from warmpix.device.base import Ints
from warmpix.errors import InvalidArgumentError
from warmpix.frontends.boxes import RandomBoxes
from warmpix.frontends.transform import IMAGENET_MEAN, IMAGENET_STD, OnError, Transform, check_call
from warmpix.sources.folders import Search
from warmpix.sources.keys import Colour, Mode, Options, StoreFilter
from warmpix.torch.arguments import check_engine, rank_and_world_size, whole_number
from warmpix.torch.base_loader import BaseLoader
from warmpix.torch.batch_maker import BatchMaker
from warmpix.torch.batches import Begun
from warmpix.torch.jobs import Request, without
from warmpix.torch.listed_jobs import ListedJob, ListedJobs
from warmpix.torch.placeholders import views_of
from warmpix.torch.sampling import Order, SamplerStep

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


class _NoSeed(int):
    """Tells the default from a 0 that the caller gave."""


_NO_SEED = _NoSeed(0)


def _read_tree(root: Path, search: Search) -> tuple[list[str], list[tuple[Path, int]]]:
    """Lists a tree's classes, the folders directly under `root` in sorted order, and samples."""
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


def _not_taken(cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        "ImageLoader takes a folder, (path, label) pairs, or `labels` beside the paths, "
        f"but {cause}; for any other data set, use warmpix.torch.DataLoader"
    )


def _listed(data: Any, paired: bool) -> list[Any]:
    """Lists samples. Stops at the first wrong one, since a data set may be decoding each."""
    samples = []
    try:
        for sample in data:
            if paired and (isinstance(sample, str | bytes | Mapping) or len(sample) != 2):
                raise TypeError(f"a sample is {sample!r:.80}")
            source = sample[0] if paired else sample
            if hasattr(source, "getpixel") or getattr(source, "ndim", 1) > 1:
                raise TypeError("its images are decoded already")
            samples.append(sample)
    except (LookupError, TypeError) as error:
        cause = f"reading this {type(data).__name__} gave {type(error).__name__}: {error}"
        raise _not_taken(cause) from error
    return samples


def _as_tensor(labels: Any) -> Any:
    """Makes labels a tensor. Python's floats get torch's default type; a typed float64 stays."""
    numbers = np.asarray(labels)
    if numbers.dtype.kind not in "biuf":
        raise InvalidArgumentError(f"labels must be numbers, not {numbers.tolist()[0]!r:.80}")
    typed = hasattr(labels, "__array__") or (len(labels) and hasattr(labels[0], "dtype"))
    return torch.tensor(numbers if typed and numbers.dtype == np.float64 else numbers.tolist())


def _source_of(sample: Any) -> Any:
    return os.fsdecode(sample[0]) if isinstance(sample[0], os.PathLike) else sample[0]


class ImageLoader(BaseLoader):
    """Yields (images, labels) on the engine's device, valid on the current torch stream.

    `data` is an ImageFolder tree, a list of (path, label), or paths with `labels` beside them.
    Batches are made ahead on a thread and a side stream; the host blocks only if that falls behind.
    Each pass is a new epoch, and depends only on `seed`, the rank and the epoch's number.

    random_crop: cut a box as RandomResizedCrop does, within `scale` and `ratio`, and resize it
        straight to the transform's output size.
    seed: if none is given, it is the number of passes that such loaders have begun in this process,
        so that one which is rebuilt for each epoch does not repeat itself. `set_epoch` makes it 0.
    rank, world_size: by default, torch.distributed's when a pass begins. A rank keeps the same
        images in every epoch, so its cache needs only those. A shard that is one short repeats one.
    on_error: "skip" leaves bad files out with a warning, and lists them in `errors`.
    """

    _unseeded_passes = 0

    def __init__(
        self,
        data: Path | Iterable[Any],
        engine: "Engine | Client",
        batch_size: int = 256,
        transform: Transform = IMAGENET,
        *,
        labels: Sequence[Any] | None = None,
        shuffle: bool = False,
        seed: int = _NO_SEED,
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
        mode: Mode = "RGB",
    ) -> None:
        check_engine(engine)
        self.classes: list[str] = []
        self.samples: list[Any]
        search = Search()
        if isinstance(data, str | os.PathLike):
            self.classes, self.samples = _read_tree(data, search)
        else:
            self.samples = _listed(data, paired=labels is None)
        self.passed_over = dict(search.passed_over)
        if labels is None:
            labels = [label for _, label in self.samples]
        elif len(labels) != len(self.samples):
            raise InvalidArgumentError(f"{len(labels)} labels for {len(self.samples)} paths")
        else:
            self.samples = list(zip(self.samples, np.asarray(labels).tolist(), strict=True))
        self._labels = _as_tensor(labels)
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}

        self._given_rank, self._given_world_size = rank, world_size
        self._place()
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self._unseeded = seed is _NO_SEED
        self._seed = self._unseeded_passes if self._unseeded else whole_number("seed", seed)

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
        self._views = views_of((transform,))
        self._shuffle, self._random_flip, self._drop_last = shuffle, random_flip, drop_last
        options = Options(exif, store_size, allow_truncated, background, store_filter, mode)
        prefetch = whole_number("prefetch", prefetch)
        self._maker = BatchMaker(engine, options, prefetch, on_error, "an ImageLoader")
        self.errors = self._maker.errors

    def _place(self) -> tuple[int, int]:
        """The rank and the world's size."""
        rank, world_size = rank_and_world_size()
        if self._given_rank is not None:
            rank = whole_number("rank", self._given_rank)
        if self._given_world_size is not None:
            world_size = whole_number("world_size", self._given_world_size, 1)
        if rank >= world_size:
            raise InvalidArgumentError(f"rank {rank} needs a larger world_size than {world_size}")
        if world_size > len(self._labels):
            raise InvalidArgumentError(
                f"{len(self._labels)} images are too few for a world_size of {world_size}"
            )
        return rank, world_size

    @functools.cached_property
    def _sources(self) -> NDArray[np.object_]:
        """The sources, as `samples` has them when the first pass begins."""
        return np.fromiter(map(_source_of, self.samples), object, len(self.samples))

    @functools.cached_property
    def _dealt(self) -> Ints:
        """The order in which samples go to ranks. It ignores `seed`, in which they may differ."""
        count = len(self._labels)
        return np.random.default_rng(0).permutation(count) if self._shuffle else np.arange(count)

    def __len__(self) -> int:
        whole, rest = divmod(-(-len(self._labels) // self._place()[1]), self.batch_size)
        return whole + bool(rest and not self._drop_last)

    @property
    def sampler(self) -> Self:
        """The loader itself, since frameworks tell a loader's sampler the epoch."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Numbers the next pass, as when resuming."""
        self._number_next_pass(epoch)

    def _number_next_pass(self, epoch: int) -> None:
        super()._number_next_pass(epoch)
        if self._unseeded:
            self._unseeded, self._seed = False, 0

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was given. Any rank's state serves all ranks."""
        return self._progress.state(self.batch_size) | {"start": {"seed": self._seed}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Has the next pass go on from a saved place. What it skips is not decoded."""
        self._progress.load(state, self.batch_size)
        if self._unseeded:
            self._unseeded, self._seed = False, whole_number("seed", state["start"].get("seed"))

    def _prepare_pass(self) -> Callable[[], Begun]:
        return self._begin

    def _begin(self) -> Begun:
        (rank, world_size), this, size = self._place(), self._progress.coming, self.batch_size
        this.set_up(rank, world_size=world_size, images=len(self._labels))
        shard = np.resize(self._dealt[rank::world_size], -(-len(self._dealt) // world_size))
        rng = np.random.default_rng([self._seed, rank, this.epoch, 1])
        numbers = rng.permutation(shard) if self._shuffle else shard
        flips = (rng.random(len(numbers)) < 0.5) & self._random_flip
        seeds = ~rng.integers(1 << 63, size=(1, len(numbers))).astype(np.uint64)
        this.start |= {"private": True, "continued": True}  # so it draws from no global generator
        steps = torch.utils.data.BatchSampler(numbers.data, size, self._drop_last)
        order = Order(steps, None, this, 0, "the order is another; `seed` and `shuffle` must stay")
        self._progress.begin()
        ImageLoader._unseeded_passes += self._unseeded
        this.is_at_end = order.is_at_end
        labels, device = self._labels[numbers], self._maker.caller.side.device
        if device.type == "cuda":  # from pinned memory, or the copy would wait for the model
            labels = labels.pin_memory().to(device, non_blocking=True)

        def job(step: SamplerStep) -> ListedJob:
            part, rows = slice(step.number * size, (step.number + 1) * size), len(step.indices)
            sources = self._sources[numbers[part]].tolist()
            return ListedJob(
                step,
                Request(sources, self._views, seeds[:, part], self._boxes, flips[part]),
                lambda row: self._name(step.indices[row]),
                lambda bad: (
                    labels[part][without(range(rows), bad)] if bad else labels[part].clone()
                ),
                lambda images, own: (images[0], own),
            )

        return Begun(this, ListedJobs(order, job), world_size > 1)

    def _name(self, number: int) -> Any:
        source = self.samples[number][0]
        return source if isinstance(source, str | os.PathLike) else f"sample {number}"
