"""Records the costliest steps of transformers' processors as one call each.

The host replays those by the processors' own methods, so the first batch's check covers them.
"""

import functools
import sys
from types import ModuleType
from typing import Any, NamedTuple

import torch

from warmpix.frontends.recorder import pictures, stacks, tensors
from warmpix.frontends.recorder.arrays import LazyArray
from warmpix.frontends.recorder.escapes import stays_within
from warmpix.frontends.recorder.pictures import Picture
from warmpix.frontends.recorder.scope import caller, on_host, replace, replaces, thread
from warmpix.frontends.recorder.stacks import COLUMN, ROW, Made, Stack, Table
from warmpix.frontends.recorder.tensors import LazyTensor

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


# Tiles. A processor's own methods resize an image. What it then does to each tile is skipped.


class _NotTiles(Exception):
    """The processor's own code must go on from its images."""


def _picture_of(image: Any) -> Picture:
    seen = image.seen() if type(image) is LazyTensor else None
    if not (seen and _is_rgb(seen) and list(seen.stack.tables) == [stacks.plain_table(3)]):
        raise _NotTiles
    return seen.stack.pictures[0]


class _PixelValues(NamedTuple):
    """A processor's `_preprocess`, as an op on its images."""

    processor: Any
    args: tuple[Any, ...]
    settings: dict[str, Any]

    def __call__(self, images: Any) -> Any:
        return self.processor._preprocess(images, *self.args, **self.settings)["pixel_values"]

    def recorded(self, images: Any, first: Any, tiles: list[list[Picture]]) -> Any:
        """Normalises each sample's tiles as it does `first`, and pads their number with zeros."""
        _picture_of(first)
        done = self.processor.rescale_and_normalize(first, *map(self.settings.get, _NORMALISING))
        if not (type(done) is LazyTensor and (seen := done.seen()) and done.dtype == torch.float32):
            raise _NotTiles
        most, size = max(map(len, tiles)), _picture_size(tiles)
        blank, zeros = pictures.of_colour(size, (0, 0, 0)), _zeros()
        own, tables = list[Picture](), list[Table]()
        for some in tiles:
            own += some + [blank] * (most - len(some))
            tables += [seen.stack.tables[0]] * len(some) + [zeros] * (most - len(some))
        shape = len(tiles), most, 3, *size
        made = Made(Stack(own, tables, True), shape, stacks.dense_strides(shape, range(5)))
        return tensors.record(self, (images,), {}, made)


def _picture_size(tiles: list[list[Picture]]) -> pictures.Size:
    if len(sizes := {tile.size for some in tiles for tile in some}) != 1:
        raise _NotTiles
    return sizes.pop()


@functools.cache
def _zeros() -> Table:
    return Table(torch.zeros(3, 256, dtype=torch.float32, device="cpu"))


def _tiling(make: Any) -> Any:
    """Makes a replacement of `_preprocess`, for its own class, padded tensors and float32."""

    def preprocess(real: Any, processor: Any, images: Any, *args: Any, **settings: Any) -> Any:
        is_own = (
            "_preprocess" in vars(kind := type(processor)) and kind.__module__ == real.__module__
        )
        is_own = is_own and not any(map(callable, vars(processor).values()))
        is_usual = settings.get("do_pad") and settings.get("return_tensors") == "pt"
        if is_own and is_usual and torch.get_default_dtype() == torch.float32:
            try:
                return make(_PixelValues(processor, args, settings), images)
            except _NotTiles:
                pass
        return real(processor, images, *args, **settings)

    return preprocess


def _features(data: dict[str, Any]) -> Any:
    return sys.modules[_BACKENDS].BatchFeature(data, tensor_type="pt")


def _idefics3_tiles(processor: Any, settings: Any, image: Any) -> tuple[list[Picture], int, int]:
    """Gives an image's tiles and then its overview, and the rows and columns of the tiles."""
    side, filter = settings["max_image_size"]["longest_edge"], settings["resample"]
    _picture_of(image)
    if settings["do_resize"]:
        image = processor.resize(image, settings["size"], resample=filter)
    whole = _picture_of(image := processor.resize_for_vision_encoder(image, side, resample=filter))
    if max(whole.size) <= side:
        return [whole], 0, 0
    tops, lefts = (range(0, length, side) for length in whole.size)
    tiles = [pictures.cropped(whole, top, left, (side, side)) for top in tops for left in lefts]
    square = sys.modules[_BACKENDS].SizeDict(height=side, width=side)
    overview = _picture_of(processor.resize(image, square, resample=filter))
    return [*tiles, overview], len(tops), len(lefts)


@functools.lru_cache(8)
def _mask_dtype(kind: type) -> Any:
    """Finds the type of its mask, which differs between releases."""
    with on_host():
        sizes = {"size": {"longest_edge": 8}, "max_image_size": {"longest_edge": 8}, "resample": 2}
        image = torch.zeros(3, 8, 8, dtype=torch.uint8)
        return kind(**sizes)(image, return_tensors="pt")["pixel_attention_mask"].dtype


@replaces(_IDEFICS3, "_preprocess")
@replaces(_SMOLVLM, "_preprocess")
@_tiling
def _idefics3(call: _PixelValues, images: list[list[Any]]) -> Any:
    processor, args, settings = call
    if args or not (settings["do_image_splitting"] and any(images)):
        raise _NotTiles
    split = [[_idefics3_tiles(processor, settings, image) for image in some] for some in images]
    tiles = [[tile for own, _, _ in some for tile in own] for some in split]
    pixels = call.recorded(images, next(filter(None, images))[0], tiles)
    counts = torch.tensor(list(map(len, tiles)), device="cpu")[:, None, None, None]
    places = torch.arange(pixels.shape[1], device="cpu")[:, None, None]
    are_tiles = (places < counts).to(_mask_dtype(processor.__class__))
    repeats = [1, 1, *pixels.shape[3:]]
    like = torch.empty(pixels.shape[:2] + pixels.shape[3:], dtype=are_tiles.dtype, device="meta")
    mask = tensors.record(torch.ops.aten.repeat.default, (are_tiles, repeats), {}, like)
    features = _features({"pixel_values": pixels, "pixel_attention_mask": mask})
    if settings["return_row_col_info"]:
        features["rows"] = [[rows for _, rows, _ in some] for some in split]
        features["cols"] = [[columns for _, _, columns in some] for some in split]
    return features


@replaces(_ONEVISION, "_preprocess")
@_tiling
def _onevision(call: _PixelValues, images: list[Any]) -> Any:
    processor, args, settings = call
    counts, size = [1] * len(images), settings["size"]
    if args != (counts,) or settings["do_center_crop"] or settings["crop_size"]:
        raise _NotTiles
    if not size.height or size.height != size.width:
        raise _NotTiles
    given = settings["image_grid_pinpoints"], (size.height,) * 2, size.height, settings["resample"]
    tiles = [list(map(_picture_of, processor._get_image_patches(one, *given))) for one in images]
    sizes = [image.shape[-2:] for image in images]
    pixels = call.recorded(images, images[0], tiles)
    return _features({"pixel_values": pixels, "image_sizes": sizes, "batch_num_images": counts})
