"""The steps that cut, pad, mirror or resize."""

import functools
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from warmpix.augment.layout import PADDINGS, Floats
from warmpix.augment.plan import Plan
from warmpix.augment.step import Size, Step, packed
from warmpix.augment.values import Colour, Length, PositiveRange, Side, pick
from warmpix.device.base import Ints
from warmpix.errors import UnsupportedImageError
from warmpix.transform.items import RandomBoxes, draw_boxes
from warmpix.transform.spec import Arithmetic, Filter, ResizeRule, Transform


class Flip(Step):
    step: Literal["flip"]
    vertical: bool = False

    def draw(self, plan: Plan, rows: Ints, numbers: Floats) -> None:
        plan.add(rows, "flip", mode=not self.vertical)


class Crop(Step):
    """Pads by (top, left, bottom, right), and cuts out `size` at random or from the `centre`.

    With `pad_if_needed`, what a side still lacks is added at both its ends.
    """

    step: Literal["crop"]
    size: tuple[Side, Side] | None = None
    padding: tuple[Length, Length, Length, Length] = (0, 0, 0, 0)
    pad_if_needed: bool = False
    centre: bool = False
    mode: Literal["constant", "edge", "reflect", "symmetric"] = "constant"
    fill: Colour = (0, 0, 0)

    @property
    def width(self) -> int:
        return 2

    def size_after(self, size: Size) -> Size:
        top, left, bottom, right = self.padding
        return self.size or (size and (size[0] + top + bottom, size[1] + left + right))

    def draw(self, plan: Plan, rows: Ints, numbers: Floats) -> None:
        padded = plan.sides[rows] + self.padding[:2] + self.padding[2:]
        size = self.size or padded
        spare = padded - size
        if self.centre:
            corner = np.where(spare < 0, np.trunc(spare / 2), np.rint(spare / 2))
        else:
            corner = pick(numbers.T, abs(spare) + 1) + np.minimum(spare, 0)
        mode, fill = PADDINGS.index(self.mode), packed(self.fill)
        plan.add(rows, "crop", *(corner - self.padding[:2]).T, size=size, mode=mode, fill=fill)
        if not (self.centre or self.pad_if_needed):
            for at in (spare < 0).any(axis=1).nonzero()[0]:
                reason = f"it is {tuple(padded[at].tolist())}, and smaller than the crop, {size}"
                plan.fail(rows[at], UnsupportedImageError(f"{reason}; resize it, or pad_if_needed"))


class Resize(Step):
    """As a Transform's, by one of `filters`. With a `scale`, it takes a box as RandomBoxes does."""

    step: Literal["resize"]
    size: Side | tuple[Side, Side] | None = None
    rule: ResizeRule = "shorter"
    max_size: Side | None = None
    filters: Annotated[tuple[Filter, ...], Field(min_length=1, max_length=6)] = ("bilinear",)
    arithmetic: Arithmetic = "pillow"
    scale: PositiveRange | None = None
    ratio: PositiveRange = RandomBoxes.ratio

    @model_validator(mode="after")
    def _check(self) -> Self:
        _ = self.transforms
        return self

    @functools.cached_property
    def transforms(self) -> list[Transform]:
        sizing: dict[str, Any] = {"resize_rule": self.rule, "max_size": self.max_size}
        return [
            Transform(resize=self.size, filter=filter, arithmetic=self.arithmetic, **sizing)
            for filter in self.filters
        ]

    @property
    def width(self) -> int:
        return 2

    def size_after(self, size: Size) -> Size:
        return self.transforms[0].output_size

    def draw(self, plan: Plan, rows: Ints, numbers: Floats) -> None:
        boxes = None
        if self.scale:
            boxes, seeds = np.empty((len(rows), 4), np.int64), pick(numbers[0], 2.0**53)
            draw_boxes(boxes, plan.sides[rows], seeds.view(np.uint64), *self.scale, *self.ratio)
        picks = pick(numbers[1], len(self.filters))
        for number, transform in enumerate(self.transforms):
            if len(theirs := (picks == number).nonzero()[0]):
                plan.resize(rows[theirs], None if boxes is None else boxes[theirs], transform)
