"""A pipeline's steps, gathered one by one into the fields of a Transform."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from warmpix.core.checks import check_size, dtype_name, filter_name
from warmpix.errors import InvalidArgumentError
from warmpix.frontends.wrappers import converts_to_rgb, wrapped_by
from warmpix.ops.convert import Float, Scaling, normalised, normalised_levels, rounded

Reader: TypeAlias = Callable[["Pipeline", Any], None]
Step: TypeAlias = dict[str, Any]  # of `augment`

# Steps by the names of Pillow's enhancers, which torchvision and timm give their ops too.
ENHANCERS = {
    "Brightness": "brightness",
    "Color": "saturation",
    "Contrast": "contrast",
    "Sharpness": "sharpness",
}

_RESIZING = "max_size", "arithmetic"


class Unsupported(Exception):
    """A step cannot be reproduced. The message says why."""


@contextlib.contextmanager
def naming(step: str) -> Iterator[None]:
    """Puts the step's name before the reason."""
    try:
        yield
    except (Unsupported, InvalidArgumentError) as error:
        raise InvalidArgumentError(f"cannot reproduce {step}: {error}") from None


def name_of(step: object) -> str:
    """Such as timm.ResizeKeepRatio or torchvision.v2.Resize."""
    package, *path = type(step).__module__.split(".")
    return ".".join([package, *{"v2"} & set(path), type(step).__name__])


class Pipeline:
    """Follows what an image is after each step. `readers` are by `name_of`.

    A resize, a crop and greyscale wait in the fields. If more follows that the fields cannot say,
    those join the steps of `augment`.
    """

    def __init__(
        self, readers: Mapping[str, Reader], make: Callable[..., Any], is_tensor: bool
    ) -> None:
        self._readers, self._make, self.is_tensor = readers, make, is_tensor
        self._fields: dict[str, Any] = {"dtype": "uint8"}
        self._steps: list[Step] = []
        self._erasings: list[dict[str, Any]] = []

    def read(self, step: Any) -> None:
        name = name_of(step)
        if name.partition(".")[0] == "transformers":
            raise InvalidArgumentError(f"{name} is no pipeline; give it to warmpix.torch.Processor")
        if name in ("torchvision.Compose", "torchvision.v2.Compose", "torch.Sequential"):
            for member in getattr(step, "transforms", step):
                self.read(member)
            return
        if name not in self._readers and (wrapped := wrapped_by(step)) is not None:
            return self.read(wrapped)
        if not self.is_tensor and converts_to_rgb(step):
            return self.rgb()
        with naming(getattr(step, "__qualname__", name)):
            if name not in self._readers:
                raise Unsupported(
                    "it is none of the steps that docs/models.md and docs/augmentation.md list"
                )
            self._readers[name](self, step)
            self.transform()  # so that a bad value is laid at this step's door

    def fields(self) -> dict[str, Any]:
        drawn = {"augment": self._steps, "erase": self._erasings}
        return self._fields | drawn | {"layout": "NCHW" if self.is_tensor else "NHWC"}

    def transform(self) -> Any:
        return self._make(**self.fields())

    @property
    def _dtype(self) -> str:
        return str(self._fields["dtype"])

    @property
    def has_bytes(self) -> bool:
        return self._dtype == "uint8"

    def _end_fields(self) -> None:
        fields, steps = self._fields, self._steps
        grey: list[Step] = [{"step": "saturation", "amount": 0}]
        if fields.get("grey") == "before_resize":
            steps += grey
        if "filter" in fields:
            names = {"size": "resize", "rule": "resize_rule"} | {n: n for n in _RESIZING}
            sizing = {ours: fields.pop(name) for ours, name in names.items() if name in fields}
            size = check_size("resize", sizing.pop("size", None))
            steps.append(
                {"step": "resize", "size": size, "filters": [fields.pop("filter")], **sizing}
            )
        if "crop" in fields:
            cut = self._make(crop=fields.pop("crop"), fill=fields.pop("fill"))
            steps.append({"step": "crop", "size": cut.crop, "fill": cut.fill, "centre": True})
        if fields.pop("grey", None) == "after_resize":
            steps += grey

    def _check_not_erased(self) -> None:
        if self._erasings:
            raise Unsupported("it follows an erasing; put it before that")

    def add(self, step: Step, takes: Literal["pil", "bytes", "anything"] = "pil") -> None:
        """Appends a step. `takes` says on which inputs it gives the library's result."""
        self._check_not_erased()
        if takes == "pil" and self.is_tensor:
            raise Unsupported(
                "it is given a tensor, and only its result on PIL images is known; "
                "put it before ToImage or ToTensor"
            )
        if takes == "bytes" and not self.has_bytes:
            raise Unsupported("it is given floats; put it before the conversion to float")
        self._end_fields()
        self._steps.append(step)

    def choose(self, options: Iterable[Iterable[Any]], **fields: Any) -> None:
        """Appends a choice among options, each of which is some of the library's steps."""
        self._end_fields()
        outer, before, lists = self._steps, self.transform(), []
        for members in options:
            self._steps = []
            for member in members:
                self.read(member)
            self._end_fields()
            lists.append(self._steps)
            self._steps = outer
            if self.transform() != before:
                raise Unsupported("it holds a step that converts or erases; put that after it")
        self.add({"step": "choose", "options": lists, **fields}, "anything")

    def resize_box(
        self,
        size: Any,
        filters: list[Any],
        on_tensors: Callable[[str], str],
        scale: Any,
        ratio: Any,
    ) -> None:
        names = [filter_name(filter, "pillow") for filter in filters]
        (arithmetic,) = set(map(on_tensors, names)) if self.is_tensor else {"pillow"}
        box = {"size": check_size("size", size), "scale": scale, "ratio": ratio}
        self.add({"step": "resize", **box, "filters": names, "arithmetic": arithmetic}, "bytes")

    def erase(self, value: Iterable[float], is_noise: bool, **fields: Any) -> None:
        if not self.is_tensor:
            raise Unsupported("it is given a PIL image, and needs a tensor")
        if is_noise and self.has_bytes:
            raise Unsupported("it would write noise into bytes; put it after the conversion")
        values = list(value) if self.has_bytes else rounded(list(value), self._dtype).tolist()
        self._erasings.append({"value": values, "deviation": [float(is_noise)], **fields})

    def resize(self, filter: Any, on_tensors: Callable[[str], str], **sizing: Any) -> None:
        """Appends a resize. `on_tensors` gives a filter's arithmetic on a tensor of bytes."""
        if not self.has_bytes:
            raise Unsupported("it resizes floats; put it before the conversion to float")
        self._check_not_erased()
        if self._fields.keys() & {"filter", "crop"}:
            self._end_fields()
        filter = filter_name(filter, "pillow")
        arithmetic = on_tensors(filter) if self.is_tensor else "pillow"
        self._fields |= {"filter": filter, "arithmetic": arithmetic, **sizing}
        if "grey" in self._fields:
            self._fields["grey"] = "before_resize"

    def crop(self, size: Any, fill: Any = 0) -> None:
        self._check_not_erased()
        if "crop" in self._fields or (fill and "grey" in self._fields):
            self._end_fields()
        if "mean" in self._fields or (fill and not self.has_bytes):
            raise Unsupported("it would pad converted values; put it before the conversion")
        self._fields |= {"crop": size, "fill": fill}

    def grey(self, channels: int) -> None:
        self._check_not_erased()
        if self.is_tensor:
            raise Unsupported("it is given a tensor, and only its result on PIL images is known")
        self._fields.setdefault("grey", "after_resize")
        self._fields["channels"] = "L" if channels == 1 else "RGB"

    def rgb(self) -> None:
        if "mean" in self._fields and self._fields.get("channels") == "L":
            raise Unsupported("it follows the normalising of one channel")
        self._fields["channels"] = "RGB"

    def _levels(self, precision: str, dtype: str) -> NDArray[Any]:
        """What bytes become before normalising, if worked out in one type and then converted."""
        (levels,) = normalised_levels(self._fields["scaling"], None, None, 1, precision)
        return rounded(levels, dtype)

    def _work_in(self, precision: str) -> bool:
        """Has the values so far worked out in that type, if they stay the same. Tells if so."""
        fields, dtype = self._fields, self._dtype
        if fields["precision"] != precision and "mean" not in fields:
            levels = self._levels(fields["precision"], dtype)
            if np.array_equal(levels, self._levels(precision, dtype)):
                fields["precision"] = precision
        return bool(fields["precision"] == precision)

    def convert(self, dtype: Any, scaling: Scaling) -> None:
        """Appends a conversion to `dtype`. `scaling` is what it does to bytes."""
        before, after = self._dtype, dtype_name(dtype)
        if not self.is_tensor:
            raise Unsupported("it is given a PIL image, and needs a tensor")
        if before == after:
            return
        if after not in get_args(Float):
            raise Unsupported(f"it converts {before} to {after}")
        if self.has_bytes:
            self._fields |= {"scaling": scaling, "precision": after}
            for erasing in self._erasings:
                erasing["value"] = self._levels(after, after)[list(map(int, erasing["value"]))]
        elif not self._work_in(before):
            raise Unsupported(f"it converts to {after} what was converted to {before} already")
        for erasing in self._erasings:
            erasing["value"] = rounded(erasing["value"], after).tolist()
        self._fields["dtype"] = after
        if after != "float64":
            self._work_in("float32")  # the default, so that equal results have equal Transforms

    def normalise(self, mean: Any, std: Any) -> None:
        dtype = self._dtype
        if self.has_bytes:
            raise Unsupported("it is given uint8, and needs floats")
        if "mean" in self._fields:
            raise Unsupported("it follows another normalising")
        if not self._work_in(dtype):
            raise Unsupported(
                f"it is given {dtype} that was scaled as {self._fields['precision']}; "
                "put it before that conversion"
            )
        self._fields |= {"mean": mean, "std": std}
        checked: Any = self.transform()
        for erasing in self._erasings:
            value, deviation = erasing["value"], erasing["deviation"]
            erasing["value"] = normalised(value, checked.mean, checked.std, dtype).tolist()
            erasing["deviation"] = (deviation / rounded(checked.std, dtype)).tolist()
