"""Records the costliest steps of transformers' processors as one call each.

The host replays those by the processors' own methods, so the first batch's check covers them.
"""

import functools
import itertools
import operator
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from warmpix.frontends.reading import Unsupported
from warmpix.frontends.recorder import pictures, stacks, tensors
from warmpix.frontends.recorder.arrays import LazyArray
from warmpix.frontends.recorder.escapes import stays_within
from warmpix.frontends.recorder.pictures import Picture
from warmpix.frontends.recorder.scope import caller, on_host, replace, replaces, thread
from warmpix.frontends.recorder.stacks import COLUMN, ROW, Made, Stack, Table
from warmpix.frontends.recorder.tensors import LazyTensor
from warmpix.frontends.tiling import TileLayout, Tiling
from warmpix.frontends.transformers import tiling_of

_BACKENDS = "transformers.image_processing_backends"
_IDEFICS3, _SMOLVLM, _ONEVISION = (
    f"transformers.models.{name}.image_processing_{name}:{kind}ImageProcessor"
    for name, kind in [
        ("idefics3", "Idefics3"),
        ("smolvlm", "SmolVLM"),
        ("llava_onevision", "LlavaOnevision"),
    ]
)
_FUNCTIONAL, _FILTERS = "torchvision.transforms.v2.functional", ("bilinear", "bicubic", "lanczos")
_NORMALISING = "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"


def _reads_only_the_shape(function: Any) -> bool | None:
    name = getattr(function, "__module__", ""), getattr(function, "__name__", "")
    return False if name == ("transformers.image_utils", "get_image_size") else None


@replaces("transformers.image_utils", "to_numpy")
def _to_numpy(real: Any, obj: Any) -> Any:
    """LLaVA's processors call `get_image_size(to_numpy_array(pixels))`."""
    frame = caller()
    is_measured = frame.f_code.co_name == "to_numpy_array" and type(obj) is LazyTensor
    if is_measured and stays_within(frame.f_back, _reads_only_the_shape, frame.f_code):
        return LazyArray(obj)
    return real(obj)


def _normalised(images: Any, *settings: Any) -> Any:
    with on_host():
        backend = object.__new__(sys.modules[_BACKENDS].TorchvisionBackend)
        return backend.rescale_and_normalize(images, *settings)


@replaces(f"{_BACKENDS}:TorchvisionBackend", "rescale_and_normalize")
def _rescale_and_normalize(real: Any, processor: Any, *args: Any, **kwargs: Any) -> Any:
    made = None
    if len(args) == 6 and type(args[0]) is LazyTensor and args[3]:
        names = "normalize", "_fuse_mean_std_and_rescale_factor"
        homes = {getattr(getattr(processor, name, None), "__module__", "") for name in names}
        is_plain = homes == {_BACKENDS} and {tuple, float}.issuperset(map(type, args[4:]))
        if is_plain and _is_rgb(args[0].seen()):
            made = tensors.by_table(_normalised, args, {}, False)
    return real(processor, *args, **kwargs) if made is None else made


def _resized(image: Any, size: Any, interpolation: Any) -> Any:
    with on_host():
        return sys.modules[_FUNCTIONAL].resize(image, size, interpolation, antialias=True)


def _resize(real: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands for the backend's call, on bytes that torchvision does not resize through floats."""
    is_its = len(args) == 2 and kwargs.keys() == {"interpolation", "antialias"}
    if not (is_its and thread.session and kwargs["antialias"] and type(args[0]) is LazyTensor):
        return real(*args, **kwargs)
    image: Any = args[0]
    size: Any = tuple(map(int, args[1]))
    mode = kwargs["interpolation"]
    (shape, strides, _), seen = image.form, image.seen()
    is_native = vars(sys.modules[f"{_FUNCTIONAL}._geometry"]).get("_do_native_uint8_resize_on_cpu")
    is_usual = _is_rgb(seen) and image.dtype == torch.uint8 and len(size) == 2 and len(shape) < 5
    if not (is_usual and getattr(mode, "value", "") in _FILTERS and is_native and is_native(mode)):
        return real(*args, **kwargs)
    if size == shape[-2:] or not stacks.may_resize(seen.stack.pictures[0], size):
        return real(*args, **kwargs)
    stack = seen.stack.baked().changed(lambda one: pictures.resized(one, "torch", size, mode.value))
    *images, channel, row, column = range(len(shape))
    order = (row, column, channel) if strides[channel] == 1 else (channel, row, column)
    made = stacks.as_new(stack, seen.axes, (*shape[:-2], *size), (*images, *order))
    if made is None:
        return real(*args, **kwargs)
    return tensors.record(_resized, (image, list(size), mode), {}, made)


def _with_our_resize(functional: ModuleType) -> ModuleType:
    """torchvision's own module must stay, as its steps look kernels up by its functions."""
    other = ModuleType(functional.__name__)
    vars(other)["__getattr__"] = functools.partial(getattr, functional)
    vars(other)["resize"] = lambda *args, **kwargs: _resize(functional.resize, *args, **kwargs)
    return other


replace(_BACKENDS, "tvF", _with_our_resize)


def _is_rgb(seen: Any) -> bool:
    is_planes = seen is not None and seen.axes[-3:] == (stacks.CHANNEL, ROW, COLUMN)
    return is_planes and seen.stack.pictures[0].channels == 3


# Tiles. The processor resizes images to its Tiling's sizes. What it does to each tile is skipped.


def _picture_of(image: Any) -> Picture:
    seen = image.seen() if type(image) is LazyTensor else None
    if not (seen and _is_rgb(seen) and list(seen.stack.tables) == [stacks.plain_table(3)]):
        raise Unsupported("it is no picture of RGB bytes")
    return seen.stack.pictures[0]


@functools.cache
def _zeros() -> Table:
    return Table(torch.zeros(3, 256, dtype=torch.float32, device="cpu"))


def _repeated(tensor: Any, repeats: list[int]) -> Any:
    shape = list(map(operator.mul, tensor.shape, repeats))
    like = torch.empty(shape, dtype=tensor.dtype, device="meta")
    return tensors.record(torch.ops.aten.repeat.default, (tensor, repeats), {}, like)


class _PixelValues(NamedTuple):
    """A processor's `_preprocess`, as an op on its images."""

    processor: Any
    args: tuple[Any, ...]
    settings: dict[str, Any]

    def __call__(self, images: Any) -> Any:
        return self.processor._preprocess(images, *self.args, **self.settings)["pixel_values"]

    def features(self, images: list[Any]) -> Any:
        """Records the call. LLaVA's has its samples' lengths as an argument, and a flat list."""
        tiling = tiling_of(self.processor, self.settings)
        flat = images if self.args else [image for some in images for image in some]
        lengths = tiling.lengths(self.args[0] if self.args else list(map(len, images)), len(flat))
        if not (flat and lengths):
            raise Unsupported("it does not tile these samples")
        layout = TileLayout(tiling, np.array([_picture_of(one).size for one in flat]), lengths)
        done = self.processor.rescale_and_normalize(flat[0], *map(self.settings.get, _NORMALISING))
        if not (type(done) is LazyTensor and (seen := done.seen()) and done.dtype == torch.float32):
            raise Unsupported("it does not normalise by a table, to float32")
        shape, blank = layout.shape, pictures.of_colour(layout.shape[3:], (0, 0, 0))
        own, tables = [blank] * shape[0] * shape[1], [_zeros()] * shape[0] * shape[1]
        for place, tile in self._tiles(tiling, layout, flat):
            own[place], tables[place] = tile, seen.stack.tables[0]
        made = Made(Stack(own, tables, True), shape, stacks.dense_strides(shape, range(5)))
        pixels = tensors.record(self, (images,), {}, made)
        extras = tiling.extras(layout, functools.partial(torch.tensor, device="cpu"), _repeated)
        return sys.modules[_BACKENDS].BatchFeature({"pixel_values": pixels, **extras})

    def _tiles(
        self, tiling: Tiling, layout: TileLayout, images: list[Any]
    ) -> Iterator[tuple[int, Picture]]:
        """Gives each tile and each overview, with its place."""
        grids, side = layout.grids, tiling.side
        steps = zip(*(sizes.tolist() for sizes in grids.sizes[1:]), strict=True)
        columns = grids.canvases, grids.corners, layout.starts, layout.overviews, grids.has_overview
        rows = zip(images, steps, *(column.tolist() for column in columns), strict=True)
        for image, sizes, (height, width), (top, left), start, overview, has_overview in rows:
            resized = functools.reduce(self._resized, sizes, image)
            canvas = pictures.cropped(_picture_of(resized), -top, -left, (height, width))
            corners = itertools.product(range(0, height, side), range(0, width, side))
            for place, corner in enumerate(corners, start):
                yield place, pictures.cropped(canvas, *corner, (side, side))
            if has_overview:
                whole = image if tiling.leads_with_source else resized
                yield overview, _picture_of(self._resized(whole, [side, side]))

    def _resized(self, image: Any, size: list[int]) -> Any:
        exact = sys.modules[_BACKENDS].SizeDict(height=size[0], width=size[1])
        return self.processor.resize(image, exact, resample=self.settings["resample"])


@replaces(_IDEFICS3, "_preprocess")
@replaces(_SMOLVLM, "_preprocess")
@replaces(_ONEVISION, "_preprocess")
def _preprocess(real: Any, processor: Any, images: Any, *args: Any, **settings: Any) -> Any:
    """Stands for the method of the processor's own class, if it is to give tensors."""
    is_own = "_preprocess" in vars(kind := type(processor)) and kind.__module__ == real.__module__
    is_own = is_own and not any(map(callable, vars(processor).values()))
    if is_own and settings.get("return_tensors") == "pt":
        with suppress(Unsupported):
            return _PixelValues(processor, args, settings).features(images)
    return real(processor, images, *args, **settings)
