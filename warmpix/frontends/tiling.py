"""How processors of transformers cut images into square tiles, worked out for a batch at once.

An image is resized, centred on a black canvas of whole tiles, and cut row by row. An overview is
the image at the size of one tile. A sample has the tiles of its images, and then zeros, up to the
number that the longest sample has. Pairs are (height, width).
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmpix.device.base import Ints


class Grids(NamedTuple):
    """For each image: its size as given and after each resize in turn, and its canvas."""

    sizes: list[Ints]
    canvases: Ints
    has_overview: NDArray[np.bool_]

    @property
    def corners(self) -> Ints:
        """The (top, left) of each resized image on its canvas."""
        return (self.canvases - self.sizes[-1]) // 2


class TileLayout:
    """Where a batch's tiles lie. `lengths` counts each sample's images.

    An image's `cells` tiles begin at `starts`, and its overview is at `overviews`. Both count tiles
    from the start of the tensor. `totals` counts each sample's, with the overviews.
    """

    def __init__(self, tiling: "Tiling", sides: Ints, lengths: list[int]) -> None:
        self.grids = grids = tiling.grids(sides)
        self.bounds = bounds = np.cumsum([0, *lengths])
        self.cells: Ints = (grids.canvases // tiling.side).prod(axis=1)
        before = np.append(0, (self.cells + grids.has_overview).cumsum())
        self.totals = np.diff(before[bounds])
        most = int(self.totals.max())
        self.shape = len(lengths), most, 3, tiling.side, tiling.side
        shifts = np.arange(len(lengths)) * most - before[bounds[:-1]]
        first = before[:-1] + shifts.repeat(lengths)
        self.starts = first + (grids.has_overview & tiling.leads_with_source)
        self.overviews = first if tiling.leads_with_source else first + self.cells


@dataclass(frozen=True)
class Tiling:
    """One processor's rules, for tiles of `side` by `side`."""

    # Whether the overview is of the given image and comes first, or of the resized one and last.
    leads_with_source: ClassVar[bool]

    side: int

    def lengths(self, nested: list[int] | None, count: int) -> list[int] | None:
        """Counts each sample's images, for a flat list of `count` or for lists of these lengths.
        Gives None if the processor does not tile such a call."""
        raise NotImplementedError

    def grids(self, sides: Ints) -> Grids:
        raise NotImplementedError

    def extras(
        self, layout: TileLayout, send: Callable[[Any], Any], repeat: Callable[..., Any]
    ) -> dict[str, Any]:
        """Makes what the processor returns besides `pixel_values`. `send` makes a tensor of an
        array, and `repeat` does what a tensor's method of that name does."""
        raise NotImplementedError


def _with_longer_side(sides: Ints, longer: Any) -> Ints:
    """Scales the shorter side to match, through the aspect ratio in floats, and rounds it down."""
    height, width = sides.T
    ratio, is_wide = width / height, width >= height
    pairs = np.where(is_wide, longer / ratio, longer), np.where(is_wide, longer, longer * ratio)
    return np.stack(pairs, axis=1).astype(np.int64)


@functools.lru_cache(8)
def _mask_dtype(kind: type) -> Any:
    """Finds the type of a processor's mask, which differs between releases."""
    import torch

    from warmpix.frontends.recorder.scope import on_host

    with on_host():
        sizes = {"size": {"longest_edge": 8}, "max_image_size": {"longest_edge": 8}, "resample": 2}
        image = torch.zeros(3, 8, 8, dtype=torch.uint8, device="cpu")
        return kind(**sizes)(image, return_tensors="pt")["pixel_attention_mask"].dtype


@dataclass(frozen=True)
class Idefics3Tiling(Tiling):
    """Resizes to a `longest` side if it has one, and then to whole tiles, or to a single tile."""

    leads_with_source = False

    longest: int | None
    splits: bool
    tells_grids: bool
    kind: type  # of the processor

    def lengths(self, nested: list[int] | None, count: int) -> list[int] | None:
        return nested or [count]

    def grids(self, sides: Ints) -> Grids:
        sizes, side = [sides], self.side
        if self.longest:
            scaled, is_wide = _with_longer_side(sides, self.longest), sides[:, 1] >= sides[:, 0]
            is_shorter = np.stack([is_wide, ~is_wide], axis=1)
            sizes.append(np.maximum(scaled + scaled % 2 * is_shorter, 1))
        canvases = np.full_like(sides, side)
        if self.splits:
            scaled = _with_longer_side(sizes[-1], -(-sizes[-1].max(axis=1) // side) * side)
            canvases = np.maximum(-(-scaled // side), 1) * side
        return Grids([*sizes, canvases], canvases, canvases.max(axis=1) > side)

    def extras(
        self, layout: TileLayout, send: Callable[[Any], Any], repeat: Callable[..., Any]
    ) -> dict[str, Any]:
        are_tiles = np.arange(layout.shape[1]) < layout.totals[:, None]
        flags = send(are_tiles[..., None, None]).to(_mask_dtype(self.kind))
        extras = {"pixel_attention_mask": repeat(flags, [1, 1, self.side, self.side])}
        if self.tells_grids:
            counts = layout.grids.canvases.T // self.side * layout.grids.has_overview
            samples = list(itertools.pairwise(layout.bounds.tolist()))
            for name, own in zip(("rows", "cols"), counts.tolist(), strict=True):
                extras[name] = [own[start:end] for start, end in samples]
        return extras


@dataclass(frozen=True)
class OnevisionTiling(Tiling):
    """Fits an image into the first of the `canvases` that keeps the most of its pixels, and of
    those wastes the fewest."""

    leads_with_source = True

    canvases: tuple[tuple[int, int], ...]

    def lengths(self, nested: list[int] | None, count: int) -> list[int] | None:
        return None if nested and max(nested) > 1 else [1] * count

    def grids(self, sides: Ints) -> Grids:
        options, each = np.array(self.canvases), sides[:, None]
        fitted = (each * (options / each).min(axis=2, keepdims=True)).astype(np.int64)
        kept = np.minimum(fitted.prod(axis=2), each.prod(axis=2))
        areas = np.where(kept == kept.max(axis=1, keepdims=True), options.prod(axis=1), np.inf)
        canvases = options[areas.argmin(axis=1)]
        scales = canvases / sides
        sizes = np.minimum(np.ceil(sides * scales[:, ::-1]).astype(np.int64), canvases)
        is_wider = scales[:, 1] < scales[:, 0]
        sizes = np.where(np.stack([~is_wider, is_wider], axis=1), canvases, sizes)
        return Grids([sides, sizes], canvases, np.ones(len(sides), bool))

    def extras(
        self, layout: TileLayout, send: Callable[[Any], Any], repeat: Callable[..., Any]
    ) -> dict[str, Any]:
        sizes, lengths = layout.grids.sizes[0], np.diff(layout.bounds)
        return {"image_sizes": send(sizes), "batch_num_images": send(lengths)}
