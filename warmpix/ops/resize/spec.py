"""How images are to be resized."""

import numbers
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from warmpix.core import checks
from warmpix.core.checks import MAX_SIDE
from warmpix.device.base import Ints
from warmpix.errors import InvalidArgumentError
from warmpix.ops.grids import Patches, Tiles, check_grid
from warmpix.ops.op import ARITHMETICS, FILTERS
from warmpix.ops.pixels import pack_colour

ResizeRule: TypeAlias = Literal[
    "shorter", "detr", "longer", "longer_floor", "sam", "timm_longer", "timm_shorter", "patches",
    "dpt",
]  # fmt: skip
Filter: TypeAlias = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
Arithmetic: TypeAlias = Literal["pillow", "torch", "torch_float", "opencv"]
CropRounding: TypeAlias = Literal["even", "floor", "truncate"]
Grey: TypeAlias = Literal["before_resize", "after_resize"]

SIZING = ("resize", "resize_rule", "max_size", "multiple", "min_area", "max_area", "fit")

_LARGEST_AREA = MAX_SIDE**2
_CHOICES = {
    "resize_rule": ResizeRule,
    "arithmetic": Arithmetic,
    "filter": Filter,
    "crop_rounding": CropRounding,
}
_FILTERS = {
    "pillow": get_args(Filter),
    "torch": ("bilinear", "bicubic", "lanczos"),
    "torch_float": ("bilinear", "bicubic"),
    "opencv": ("bilinear",),
}


@dataclass(frozen=True, kw_only=True)
class ResizeSpec:
    """The fields of a Transform that decide a resize and its centre crop. It describes them."""

    resize: int | tuple[int, int] | tuple[int] | None = None
    resize_rule: ResizeRule = "shorter"
    max_size: int | None = None
    multiple: int | None = None
    min_area: int | None = None
    max_area: int | None = None
    fit: int | tuple[int, int] | tuple[int] | None = None
    filter: Filter = "bilinear"
    arithmetic: Arithmetic = "pillow"
    crop: int | tuple[int, int] | tuple[int] | None = None
    crop_rounding: CropRounding = "even"
    crop_multiple: int | None = None
    fill: int | tuple[int, ...] = (0, 0, 0)
    tiles: Tiles | None = None
    patches: Patches | None = None
    grey: Grey | None = None

    def __post_init__(self) -> None:
        for name, value in self._in_one_form().items():
            object.__setattr__(self, name, value)
        for name, kind in _CHOICES.items():
            checks.check_choice(name, getattr(self, name), kind)
        if self.grey is not None:
            checks.check_choice("grey", self.grey, Grey)
        if conflict := self._sizing_conflict():
            raise InvalidArgumentError(conflict)

    def _in_one_form(self) -> dict[str, Any]:
        most = {"max_size": MAX_SIDE, "multiple": MAX_SIDE, "crop_multiple": MAX_SIDE}
        most |= {"min_area": _LARGEST_AREA, "max_area": _LARGEST_AREA}
        counts = {
            name: checks.check_count(name, getattr(self, name), limit)
            for name, limit in most.items()
            if getattr(self, name) is not None
        }
        fill = (self.fill,) * 3 if isinstance(self.fill, numbers.Integral) else self.fill
        return counts | {
            "resize": checks.check_size("resize", self.resize),
            "fit": checks.check_pair("fit", self.fit),
            "filter": checks.filter_name(self.filter, self.arithmetic),
            "crop": checks.check_pair("crop", self.crop),
            "fill": checks.check_colour("fill", fill),
            "tiles": check_grid("tiles", Tiles, self.tiles),
            "patches": check_grid("patches", Patches, self.patches),
        }

    def _sizing_conflict(self) -> str | None:
        rule, resize, max_size = self.resize_rule, self.resize, self.max_size
        if self.filter not in (filters := _FILTERS[self.arithmetic]):
            return f"filter must be one of {filters} for {self.arithmetic}, not {self.filter!r}"
        if self.tiles and (self.crop or self._changed(SIZING)):
            return "tiles decide the size, so they go with no resize or crop"
        if self.fit and len(given := self._changed(SIZING)) > 1:
            return f"fit decides the size, so it does not go with {given[0]}"
        if self.crop_multiple and not self.crop:
            return "crop_multiple needs a crop"
        if rule == "patches":
            if not (self.patches and self.patches.count) or len(self._changed(SIZING)) > 1:
                return "resize_rule 'patches' needs patches with a count, and no other resize"
        elif rule != "shorter" and resize is None:
            return f"resize_rule {rule!r} needs a resize"
        if rule == "detr" and not (isinstance(resize, int) and max_size):
            return "resize_rule 'detr' needs one side as resize, and a max_size"
        if rule == "dpt" and not self.multiple:
            return "resize_rule 'dpt' needs a multiple, which may be 1"
        if max_size and (rule not in ("shorter", "detr") or isinstance(resize, tuple)):
            return "max_size goes only with a resize of the shorter side, or with none"
        if (self.min_area or self.max_area) and not self.multiple:
            return "min_area and max_area need a multiple, which may be 1"
        if (self.min_area or 1) > (self.max_area or _LARGEST_AREA):
            return "min_area is more than max_area"
        return None

    def _changed(self, names: tuple[str, ...]) -> list[str]:
        """Lists those of the fields that are not at their defaults."""
        return [name for name in names if getattr(self, name) != getattr(type(self), name)]

    @cached_property
    def resizes(self) -> bool:
        return bool(self.tiles or self._changed(SIZING))

    @cached_property
    def resizes_plainly(self) -> bool:
        """Whether `resize` alone decides the size."""
        return not self.tiles and not self._changed(SIZING[1:])

    @property
    def window_size(self) -> tuple[int, int] | None:
        """The result's (height, width), unless that depends on the image."""
        size: Any = self.crop or (self.resize if self.resizes_plainly else None)
        return size if isinstance(size, tuple) and not self.crop_multiple else None

    @cached_property
    def numbers(self) -> Ints:
        """The fields as `plan_views` takes them. Zero stands for a size that is not given."""
        resize: Any = self.resize if self.resizes_plainly else None
        crop: Any = self.crop or (0, 0)
        sides = (0, 0, resize) if isinstance(resize, int) else (*(resize or (0, 0)), 0)
        rounding = get_args(CropRounding).index(self.crop_rounding)
        how = FILTERS.index(self.filter), ARITHMETICS.index(self.arithmetic)
        colours = self.grey == "before_resize", pack_colour(self.fill)
        return np.array((*sides, *crop, rounding, *how, *colours), np.int64)
