"""Records torchvision's most used functions as one call each, which is several times quicker.

Their tables come from the functions themselves, and the host replays those too.
"""

import functools
import importlib
from typing import Any, NamedTuple

import torch
from PIL import Image

from warmpix.frontends.recorder import images, pictures, tensors
from warmpix.frontends.recorder.nodes import CHANNELS, Node, image_of
from warmpix.frontends.recorder.scope import on_host, replaces, thread
from warmpix.frontends.recorder.stacks import Made, Stack, Table, plain_table
from warmpix.ops import colour

_FUNCTIONAL = "torchvision.transforms.functional"
_ON_PILLOW = "torchvision.transforms._functional_pil"
_SECOND = "torchvision.transforms.v2"
_ENHANCERS = ("brightness", "contrast", "saturation", "sharpness")


class _Function(NamedTuple):
    """A function by its name, which pickles while that is replaced."""

    module: str
    name: str

    def __call__(self, first: Any, *more: Any) -> Any:
        given = image_of(first.pixels()) if type(first) is Node else first
        with on_host():
            return getattr(importlib.import_module(self.module), self.name)(given, *more)


_TO_TENSOR, _NORMALIZE = _Function(_FUNCTIONAL, "to_tensor"), _Function(_FUNCTIONAL, "normalize")


def _node_of(image: Any, *modes: str) -> Node | None:
    is_usual = isinstance(image, Image.Image) and image.mode in modes
    return images.node_of(image) if is_usual and thread.session.has_images else None  # type: ignore[union-attr]


@functools.cache
def _unit_table(channels: int, default_dtype: Any) -> Table:
    with on_host():
        levels = Image.frombytes("L", (256, 1), pictures.SAME_LEVELS)
    return Table(_TO_TENSOR(levels)[0].repeat(channels, 1))


@replaces(_FUNCTIONAL, "to_tensor")
def _to_tensor(real: Any, pic: Any) -> Any:
    if (node := _node_of(pic, "RGB", "L")) is None:
        return real(pic)
    channels, (height, width) = node.picture.channels, node.picture.size
    stack = Stack([node.picture], [_unit_table(channels, torch.get_default_dtype())], True)
    made = Made(stack, (channels, height, width), (height * width, width, 1))
    return tensors.record(_TO_TENSOR, (node,), {}, made)


@replaces(_FUNCTIONAL, "pil_to_tensor")
@replaces(f"{_SECOND}.functional", "pil_to_tensor")
@replaces(f"{_SECOND}.functional._type_conversion", "pil_to_tensor")
def _pil_to_tensor(real: Any, pic: Any) -> Any:
    if (node := _node_of(pic, *CHANNELS)) is None:
        return real(pic)
    channels, (height, width) = node.picture.channels, node.picture.size
    stack = Stack([node.picture], [plain_table(channels)], False)
    made = Made(stack, (channels, height, width), (1, width * channels, channels))
    return tensors.record(_Function(_FUNCTIONAL, "pil_to_tensor"), (node,), {}, made)


@replaces(_FUNCTIONAL, "normalize")
def _normalize(real: Any, tensor: Any, mean: Any, std: Any, inplace: bool = False) -> Any:
    made = None
    if type(tensor) is tensors.LazyTensor and tensor.form[0][:-2] in ((1,), (3,)):
        given = [one.tolist() if type(one) is torch.Tensor else one for one in (mean, std)]
        if all(_are_numbers(one, tensor.form[0][0]) for one in given):
            made = tensors.by_table(_NORMALIZE, (tensor, *map(tuple, given), inplace), {}, inplace)
    return real(tensor, mean, std, inplace) if made is None else made


def _are_numbers(values: Any, count: int) -> bool:
    is_list = type(values) in (list, tuple) and len(values) in (1, count)
    return is_list and {int, float}.issuperset(map(type, values))


def _adjusted(core: Any, name: str, factor: float) -> Any:
    return _Function(_ON_PILLOW, name)(image_of(core), factor).im


@replaces(_ON_PILLOW, *[f"adjust_{name}" for name in (*_ENHANCERS, "hue")])
def _adjust(real: Any, img: Any, *more: Any, **named: Any) -> Any:
    name = real.__name__.removeprefix("adjust_")
    factor: Any = more[0] if len(more) == 1 else None
    is_plain = type(factor) is float and abs(factor) <= (0.5 if name == "hue" else 1000)
    if not is_plain or (node := _node_of(img, "RGB")) is None or node.depth >= images.DEEPEST:
        return real(img, *more, **named)
    value = int(factor * 255) % 256 if name == "hue" else factor
    picture = node.picture.then(getattr(colour, name), value)
    core = images.Core(Node("RGB", picture, _adjusted, node, real.__name__, factor))
    return img._new(core) if name in ("saturation", "sharpness") else image_of(core)  # for `info`
