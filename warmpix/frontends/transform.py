"""What a batch should look like."""

import dataclasses
import functools
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, TypeAlias, get_args, overload

import numpy as np
from numpy.typing import NDArray

from warmpix.core import checks
from warmpix.errors import InvalidArgumentError
from warmpix.ops.convert import Conversion, Float, Scaling, converted, normalised_levels
from warmpix.ops.pixels import fill_of, grey_of, pack_colour
from warmpix.ops.resize.spec import SIZING, ResizeSpec

Dtype: TypeAlias = Literal["uint8", "float16", "bfloat16", "float32", "float64"]
Layout: TypeAlias = Literal["NHWC", "NCHW", "channels_last"]
Channels: TypeAlias = Literal["RGB", "BGR", "L"]
Input: TypeAlias = Literal["pil", "tensor"]
OnError: TypeAlias = Literal["raise", "skip"]

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

_CHOICES = {
    "channels": Channels,
    "scaling": Scaling,
    "precision": Float,
    "dtype": Dtype,
    "layout": Layout,
}
_DRAWN = "augment", "erase"


def _check_steps(name: str, given: Any) -> tuple[Any, ...]:
    if isinstance(given, list | tuple) and not given:
        return ()
    from warmpix.frontends.steps.choose import check_steps  # late, as pydantic is slow to load

    return check_steps(name, given)


def _for_depth(name: str, values: Any, depth: int) -> Any:
    if values is None or len(values) == depth:
        return values
    if len(set(values)) > 1:
        raise InvalidArgumentError(f"{name} must be one number for images of {depth} channel(s)")
    return values[:1]


@functools.lru_cache(256)
def _conversion(depth: int, planar: bool, reverse: bool, grey: bool, *fields: Any) -> Conversion:
    """Builds a Conversion. It is cached by these fields alone, so other sizes share it."""
    mean, std, scaling, precision, dtype, fill, pad_value = fields
    mean, std = _for_depth("mean", mean, depth), _for_depth("std", std, depth)
    levels = normalised_levels("none" if dtype == "uint8" else scaling, mean, std, depth, precision)
    values = converted(levels, dtype, "mean and std")
    if pad_value is None:
        fill = (grey_of(*fill),) * 3 if grey else fill[::-1] if reverse and depth >= 3 else fill
        padding = values[range(depth), fill_of(pack_colour(fill), depth)]
    else:
        padding = converted(np.full(depth, pad_value), dtype, "pad_value")
    return Conversion(values, padding, depth, planar, reverse, grey)


@dataclass(frozen=True, kw_only=True)
class Transform(ResizeSpec):
    """The steps, in order: an item's box, `augment`, `resize`, `crop`, an item's flip, the
    conversion, and one of `pad`, `tiles`, `patches`, `ragged` and `erase`. docs/transforms.md
    describes each.

    augment, erase: steps that are drawn anew for each image; docs/augmentation.md has them.
    resize: the shorter side, or the exact (height, width), unless `resize_rule` reads it otherwise.
    max_size: bounds the longer side.
    fit: in place of those, a side or (height, width) to shrink into, as Pillow's `thumbnail` does.
    multiple: sides are then rounded to a multiple of this, within `min_area` and `max_area`.
    arithmetic: the library whose resize is reproduced.
    crop: a centre crop, one side or (height, width). A smaller image is padded with `fill`.
    crop_multiple: that padding is made less by as many times this as it can be.
    pad: pads right and below, to a size or to the "largest" of the batch.
    pad_value: what that padding holds after normalising, in place of `fill`.
    mean, std: floats are `(pixel / 255 - mean) / std`, given in the output's channel order.
    scaling: the order in which that is rounded, or "none" to leave the 255 out.
    precision: the type in which that is worked out, before it is converted to `dtype`.
    """

    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid"}

    pad: int | tuple[int, int] | tuple[int] | Literal["largest"] | None = None
    pad_value: float | None = None
    ragged: bool = False
    channels: Channels = "RGB"
    mean: float | tuple[float, ...] | list[float] | None = None
    std: float | tuple[float, ...] | list[float] | None = None
    scaling: Scaling = "divide"
    precision: Float = "float32"
    dtype: Dtype = "uint8"
    layout: Layout = "NHWC"
    augment: tuple[Any, ...] = dataclasses.field(default=(), hash=False)  # which would be slow
    erase: tuple[Any, ...] = dataclasses.field(default=(), hash=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, kind in _CHOICES.items():
            checks.check_choice(name, getattr(self, name), kind)
        if conflict := self._output_conflict():
            raise InvalidArgumentError(conflict)
        self.conversion(3)  # raises if a value overflows

    def _in_one_form(self) -> dict[str, Any]:
        to_largest = isinstance(self.pad, str) and self.pad == "largest"
        return super()._in_one_form() | {
            "pad": self.pad if to_largest else checks.check_pair("pad", self.pad),
            "pad_value": checks.check_number("pad_value", self.pad_value),
            "ragged": checks.check_flag("ragged", self.ragged),
            "mean": checks.check_per_channel("mean", self.mean, self.depth),
            "std": checks.check_per_channel("std", self.std, self.depth),
            "precision": checks.dtype_name(self.precision),
            "dtype": checks.dtype_name(self.dtype),
            **{name: _check_steps(name, getattr(self, name)) for name in _DRAWN},
        }

    def _output_conflict(self) -> str | None:
        if len(given := self._changed(("pad", "tiles", "patches", "ragged", "erase"))) > 1:
            return f"{' and '.join(given)} do not go together"
        if self.layout == "channels_last" and (self.patches or self.ragged):
            return f"layout 'channels_last' does not go with {given[0]}"
        if self.patches and self.patches.frames > 1 and self.layout != "NCHW":
            return "patches with frames need layout 'NCHW'"
        if self.pad_value is not None and not (self.pad or (self.patches and self.patches.count)):
            return "pad_value needs pad, or patches with a count; a crop is padded with fill"
        if self.dtype == "uint8" and (self.mean or self.std):
            return "mean and std need dtype float16, bfloat16, float32 or float64"
        return None

    @overload
    @classmethod
    def like(  # type: ignore[overload-overlap]
        cls, reference: list[Any] | tuple[Any, ...], *, input: Input = "pil"
    ) -> list["Transform"]: ...

    @overload
    @classmethod
    def like(cls, reference: object, *, input: Input = "pil") -> "Transform": ...

    @classmethod
    def like(cls, reference: Any, *, input: Input = "pil") -> "Transform | list[Transform]":
        """The transform that gives the same bytes as a torchvision, timm or open_clip pipeline.

        `input` is what the pipeline is called with: RGB PIL images, or uint8 tensors on the CPU.
        A step that cannot be reproduced raises an InvalidArgumentError that names it.
        A list of pipelines gives a list of transforms, for `Engine.views`.
        """
        from warmpix.frontends.like import read_pipeline

        if isinstance(reference, list | tuple):
            distinct = {id(view): view for view in reference}
            read = {key: read_pipeline(view, input, cls) for key, view in distinct.items()}
            return [read[id(view)] for view in reference]  # the same object is quick to compare
        return read_pipeline(reference, input, cls)

    @classmethod
    def letterbox(
        cls, size: int | tuple[int, int] = 640, *, stride: int | None = None, **more: Any
    ) -> "Transform":
        """YOLO's: OpenCV's resize to fit inside `size`, centred on grey. `more` are any fields.

        With a `stride`, it pads only to a multiple of that, as YOLO's `predict` does.
        """
        steps: dict[str, Any] = {
            "resize_rule": "longer",
            "arithmetic": "opencv",
            "crop": size,
            "crop_multiple": stride,
            "fill": 114,
        }
        return cls(resize=size, **(steps | more))

    def to_dict(self) -> dict[str, Any]:
        """The JSON that /v1/batch takes as "transform". It leaves defaults out."""
        values = dataclasses.asdict(self)
        for name in _DRAWN:
            steps = getattr(self, name)
            values[name] = [step.as_json() for step in steps]
        return {
            name: list(values[name]) if isinstance(values[name], tuple) else values[name]
            for name in self._changed(tuple(values))
        }

    def squashed_to(self, size: tuple[int, int]) -> "Transform":
        """A copy with one exact resize in place of its own resize and crop."""
        names = (*SIZING, "crop", "crop_multiple")
        defaults: dict[str, Any] = {name: getattr(Transform, name) for name in names}
        defaults["resize"] = size
        return dataclasses.replace(self, **defaults)

    @cached_property
    def is_arranged(self) -> bool:
        """Whether images are padded, cut up or joined once they are resized."""
        return bool(self.pad or self.tiles or self.patches or self.ragged)

    @property
    def gives_pictures(self) -> bool:
        """Whether each source becomes one image as a picture's file holds it."""
        is_pixels = self.dtype == "uint8" and self.layout != "NCHW" and self.channels != "BGR"
        return is_pixels and not (self.tiles or self.patches)

    @property
    def has_row_for_each(self) -> bool:
        """Whether the first axis counts sources, and not tiles, patches or values."""
        return not (self.tiles or self.ragged or (self.patches and not self.patches.count))

    @cached_property
    def output_size(self) -> tuple[int, int] | None:
        """(height, width), unless that depends on the image, or the rows are no whole images."""
        size: Any = self.window_size
        if self.augment and not (self.crop or self.resizes):
            from warmpix.frontends.steps.step import size_after

            size = size_after(self.augment)
        size = self.pad if self.is_arranged else size
        return size if isinstance(size, tuple) else None

    def depth_for(self, channels: int) -> int:
        """Counts the output's channels, for images of so many."""
        return 1 if self.channels == "L" else channels

    @property
    def depth(self) -> int:
        """The number of channels, for RGB images."""
        return self.depth_for(3)

    def shape_of(self, count: int, height: int, width: int) -> tuple[int, int, int, int]:
        if self.layout == "NHWC":
            return count, height, width, self.depth
        return count, self.depth, height, width

    def conversion(self, channels: int) -> Conversion:
        """Says how images of so many channels are written. Raises if its values cannot be."""
        depth, grey = self.depth_for(channels), bool(self.grey) or self.channels == "L"
        for erasing in self.erase:
            erasing.values(self.dtype, depth)
        values: Any = self.mean, self.std, self.scaling, self.precision, self.dtype
        order = self.layout == "NCHW", self.channels == "BGR", grey
        return _conversion(depth, *order, *values, self.fill, self.pad_value)

    @cached_property
    def values(self) -> NDArray[Any]:
        """What each byte of an RGB image becomes in each output channel."""
        return self.conversion(3).values


def check_call(transform: object, on_error: object) -> Transform:
    """Checks the arguments that every `batch` takes, and fills in the default transform."""
    if on_error not in get_args(OnError):
        raise InvalidArgumentError(f"on_error must be raise or skip, not {on_error!r}")
    if transform is not None and not isinstance(transform, Transform):
        raise InvalidArgumentError(
            f"expected a warmpix.Transform, not {transform!r}; "
            "Transform.like reads a torchvision or timm pipeline"
        )
    return transform or _PLAIN


def check_encoding(transform: object, on_error: object) -> Transform:
    """Checks the arguments of `encode` as `check_call` does, and that they make pictures."""
    checked = check_call(transform, on_error)
    if not checked.gives_pictures or checked.pad == "largest":
        raise InvalidArgumentError(
            "a JPEG file holds one image of uint8, not BGR, with its channels last; "
            'so encode takes no other dtype, layout "NCHW", tiles, patches or pad="largest"'
        )
    return checked


def check_views(transforms: object, on_error: object) -> list[Transform]:
    if not isinstance(transforms, list | tuple) or not transforms:
        raise InvalidArgumentError(f"expected a list of Transforms, not {transforms!r:.200}")
    return [check_call(transform, on_error) for transform in transforms]


_PLAIN = Transform()
