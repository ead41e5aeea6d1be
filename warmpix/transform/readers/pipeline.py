"""A pipeline's steps, gathered one by one into the fields of a Transform."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from warmpix.errors import InvalidArgumentError
from warmpix.transform.checks import dtype_name, filter_name
from warmpix.transform.spec import Transform
from warmpix.transform.values import Scaling

Reader: TypeAlias = Callable[["Pipeline", Any], None]

_FLOATS = "float32", "float16", "bfloat16"


class Unsupported(Exception):
    """Says why a step cannot be reproduced."""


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
    """Follows what an image is after each step. `readers` are by `name_of`."""

    def __init__(self, readers: Mapping[str, Reader], is_tensor: bool) -> None:
        self._readers, self.is_tensor = readers, is_tensor
        self._fields: dict[str, Any] = {"dtype": "uint8"}

    def read(self, step: Any) -> None:
        name = name_of(step)
        if name.partition(".")[0] == "transformers":
            raise InvalidArgumentError(f"{name} is no pipeline; give it to warmpix.torch.Processor")
        if name in ("torchvision.Compose", "torchvision.v2.Compose", "torch.Sequential"):
            for member in getattr(step, "transforms", step):
                self.read(member)
            return
        with naming(getattr(step, "__qualname__", name)):
            if name not in self._readers:
                raise Unsupported("it is none of the steps that docs/models.md lists")
            self._readers[name](self, step)
            self.transform()  # so that a bad value is laid at this step's door

    def transform(self) -> Transform:
        return Transform(**self._fields, layout="NCHW" if self.is_tensor else "NHWC")

    @property
    def has_bytes(self) -> bool:
        return bool(self._fields["dtype"] == "uint8")

    def resize(self, filter: Any, on_tensors: Callable[[str], str], **sizing: Any) -> None:
        """`on_tensors` gives the library's arithmetic for a filter, on a tensor of bytes."""
        if not self.has_bytes:
            raise Unsupported("it resizes floats; put it before the conversion to float")
        if self._fields.keys() & {"filter", "crop"}:
            raise Unsupported("it follows a crop or another resize")
        filter = filter_name(filter, "pillow")
        arithmetic = on_tensors(filter) if self.is_tensor else "pillow"
        self._fields |= {"filter": filter, "arithmetic": arithmetic, **sizing}
        if "grey" in self._fields:
            self._fields["grey"] = "before_resize"

    def crop(self, size: Any, fill: Any = 0) -> None:
        if "crop" in self._fields:
            raise Unsupported("it follows another crop")
        if "mean" in self._fields or (fill and not self.has_bytes):
            raise Unsupported("it would pad converted values; put it before the conversion")
        if fill and "grey" in self._fields:
            raise Unsupported("it pads a grey image with a fill")
        self._fields |= {"crop": size, "fill": fill}

    def grey(self, channels: int) -> None:
        if self.is_tensor:
            raise Unsupported("it is given a tensor, and only its result on PIL images is known")
        self._fields.setdefault("grey", "after_resize")
        self._fields["channels"] = "L" if channels == 1 else "RGB"

    def rgb(self) -> None:
        if "mean" in self._fields and self._fields.get("channels") == "L":
            raise Unsupported("it follows the normalising of one channel")
        self._fields["channels"] = "RGB"

    def convert(self, dtype: Any, scaling: Scaling) -> None:
        """`scaling` is what the step does to bytes."""
        before, after = self._fields["dtype"], dtype_name(dtype)
        if not self.is_tensor:
            raise Unsupported("it is given a PIL image, and needs a tensor")
        if before != after and (before not in ("uint8", "float32") or after not in _FLOATS):
            raise Unsupported(f"it converts {before} to {after}")
        if before == "uint8" and after != "uint8":
            self._fields["scaling"] = scaling
        self._fields["dtype"] = after

    def normalise(self, mean: Any, std: Any) -> None:
        if self._fields["dtype"] != "float32":
            raise Unsupported(f"it is given {self._fields['dtype']}, and only float32 is known")
        if "mean" in self._fields:
            raise Unsupported("it follows another normalising")
        self._fields |= {"mean": mean, "std": std}
