"""torchvision's steps on tensors, each recorded as one op on a picture.

The ops that such a step dispatches are many, and some have no exact twin on a device. So its
function is replaced, in both of torchvision's APIs. What is not recorded here goes on to the real
function, whose ops may yet be.
"""

import functools
import importlib
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from warmpix.frontends.recorder import pictures, probes, stacks
from warmpix.frontends.recorder.pictures import Picture
from warmpix.frontends.recorder.scope import caller, on_host, replaces
from warmpix.frontends.recorder.stacks import COLUMN, ROW, Made, Stack
from warmpix.frontends.recorder.tensors import LazyTensor, record
from warmpix.ops import colour, tensors
from warmpix.ops.op import PixelOp

_V1, _V2 = map(tensors.APIS.index, ("v1", "v2"))
_OLD, _NEW = "torchvision.transforms._functional_tensor", "torchvision.transforms.v2"
_GEOMETRY = f"{_NEW}.functional._geometry"
_WARP = "_apply_grid_transform"
_GRIDS = (_OLD, "_gen_affine_grid"), (_GEOMETRY, "_affine_grid")  # by API
_FEWEST_WARPED = 128  # pixels, below which torch multiplies the grid's matrices by another loop
_WIDEST_BLUR = 63  # which the probes' image must allow


class Grid(NamedTuple):
    """Stands for an affine grid, which takes longer to make than all else that is recorded."""

    matrix: tuple[float, ...]
    w: int
    h: int
    ow: int
    oh: int

    def real(self, api: int) -> Any:
        with on_host():
            theta = torch.tensor(self.matrix, dtype=torch.float32, device="cpu").view(1, 2, 3)
            return _function(*_GRIDS[api])(theta, *self[1:])


def _function(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _by_torchvision(api: int, name: str, *args: Any, **kwargs: Any) -> Any:
    """Runs a step on a real tensor."""
    given = [one.real(api) if type(one) is Grid else one for one in args]
    if api == _V1 or name == _WARP:
        return _function(_GRIDS[api][0], name)(*given, **kwargs)
    return _function(f"{_NEW}.functional", f"{name}_image")(*given, **kwargs)


# A step takes a picture, the API, and torchvision's arguments. It gives the new picture, and
# arguments of the same kind to probe with, or else None.
Stepped = tuple[Picture, tuple[Any, ...]] | None


def _is_number(value: Any, least: float, most: float) -> bool:
    return isinstance(value, int | float) and least <= value <= most


def _blend(op: PixelOp, keyword: str, picture: Picture, api: int, *args: Any, **named: Any) -> Any:
    (ratio,) = (*args, named.pop(keyword)) if keyword in named else args
    if op is tensors.tensor_contrast and math.prod(picture.size) > tensors.MOST_CONTRASTED:
        return None
    if named or not _is_number(ratio, 0, 1e9):
        return None
    return picture.then(op, ratio, variant=api), (1.6,)


def _hue(picture: Picture, api: int, hue_factor: Any) -> Stepped:
    if picture.channels != 3 or not _is_number(hue_factor, -0.5, 0.5):
        return None
    return picture.then(tensors.tensor_hue, hue_factor, variant=api), (-0.2,)


def _grey(picture: Picture, api: int) -> Stepped:
    return Picture(tensors.tensor_saturation, picture, picture.size, 1, (0,), api), ()


def _autocontrast(picture: Picture, api: int) -> Stepped:
    return picture.then(tensors.tensor_autocontrast, variant=api), ()


def _equalize(picture: Picture, api: int) -> Stepped:
    return picture.then(colour.equalize), ()


def _resize(picture: Picture, api: int, size: Any, interpolation: str, antialias: Any) -> Stepped:
    """v1's, which goes through floats."""
    size = tuple(size)
    if antialias is not True or list(map(type, size)) != [int, int]:
        return None
    if not (stacks.may_resize(picture, size) and probes.resizes_floats(interpolation)):
        return None
    made = pictures.resized(picture, "torch_float", size, interpolation)
    return made, ((19, 23), interpolation, True)


def _blur(picture: Picture, api: int, kernel_size: Any, sigma: Any) -> Stepped:
    """torch convolves a single channel in other ways, by its size."""
    across, down = size = (kernel_size,) * 2 if type(kernel_size) is int else tuple(kernel_size)
    sigmas = [sigma] * 2 if isinstance(sigma, int | float) else list(sigma)
    sides = zip((down, across), picture.size, strict=True)
    if not all(type(own) is int and own % 2 and 0 < own < 2 * side for own, side in sides):
        return None
    if len(sigmas) != 2 or not all(_is_number(one, 1e-9, 1e9) for one in sigmas):
        return None
    if picture.channels != 3 or max(size) > _WIDEST_BLUR or not probes.convolves(down, across):
        return None
    weigh = _function((_OLD, f"{_NEW}.functional._misc")[api], "_get_gaussian_kernel2d")
    with on_host():
        weights = weigh(size, sigmas, torch.float32, torch.device("cpu")).numpy().tobytes()
    return picture.then(tensors.tensor_blur, down, across, inputs=(weights,)), (size, (1.1, 1.7))


def _warp(picture: Picture, api: int, grid: Grid, mode: str, fill: Any) -> Stepped:
    size, levels = (grid.oh, grid.ow), _fill_of(fill, picture.channels)
    if mode not in ("nearest", "bilinear") or any(level not in range(256) for level in levels):
        return None
    if not (pictures.fits(*size) and math.prod(size) >= _FEWEST_WARPED):
        return None
    if (grid.h, grid.w) != picture.size or not all(abs(value) < 1e9 for value in grid.matrix):
        return None
    if (is_fused := probes.warps(_function(*_GRIDS[api]))) is None:
        return None
    way = "at_nearest" if mode == "nearest" else "between" + "_with_fill" * (fill is not None)
    values = tensors.warp_values(grid.matrix, picture.size, way, is_fused)
    packed = pictures.packed(list(map(int, levels)))
    made = picture.then(tensors.tensor_warp, *values, size=size, variant=api, fill=packed)
    example = Grid(probes.MATRIX, *probes.SIZE[::-1], 31, 29)
    return made, (example, mode, None if fill is None else (99.0,))


def _fill_of(fill: Any, channels: int) -> list[Any]:
    """Lists a warp's fill for each channel. torchvision has checked its length."""
    values = list(fill) if isinstance(fill, list | tuple) else [0 if fill is None else fill]
    return values * (channels // len(values))


_STEPS: dict[str, Callable[..., Stepped]] = {
    **{
        f"adjust_{name}": functools.partial(
            _blend, getattr(tensors, f"tensor_{name}"), f"{name}_factor"
        )
        for name in ("brightness", "contrast", "saturation", "sharpness")
    },
    "adjust_hue": _hue,
    "autocontrast": _autocontrast,
    "equalize": _equalize,
    "gaussian_blur": _blur,
    "rgb_to_grayscale": _grey,
    "resize": _resize,
    _WARP: _warp,
}


@functools.lru_cache(256)
def _probed(api: int, name: str, example: Any, layout: probes.Layout, threads: int) -> Any:
    """Gives the order of the dimensions of a step's result, if it has our bytes."""
    step = _STEPS[name](Picture("pixels", None, probes.SIZE, layout.channels), api, *example)
    return step and probes.order_if_same(
        step[0], lambda image: _by_torchvision(api, name, image, *example), layout
    )


def _stack_of(image: Any) -> Stack | None:
    """Finds the one picture that a tensor shows, if it has one or three channels."""
    if not isinstance(image, LazyTensor) or len(shape := image.form[0]) != 3:
        return None
    if shape[0] not in (1, 3) or min(shape[1:]) < 3 or image.requires_grad:
        return None
    if not (seen := image.seen()) or seen.axes[1:] != (ROW, COLUMN) or len(seen.stack.pictures) > 1:
        return None
    return seen.stack


def _recorded(api: int, name: str, image: Any, args: Any, kwargs: Any) -> Any:
    if torch.get_default_dtype() != torch.float32 or torch.is_autocast_enabled("cpu"):
        return None
    if (stack := _stack_of(image)) is None:
        return None
    given, stepped = args, None
    with suppress(TypeError, ValueError, ZeroDivisionError):  # bad arguments are torchvision's
        if image.memory.cell.dtype == torch.uint8:
            stack = stack.baked()
        elif name == _WARP and args[1] == "nearest":  # which only moves pixels
            given = *args[:2], stack.tables[0].levels_of(_fill_of(args[2], image.form[0][0]))
        else:
            return None
        stepped = _STEPS[name](stack.pictures[0], api, *given, **kwargs)
    if stepped is None:
        return None
    picture, example = stepped
    layout = probes.layout_of(*image.form[:2])
    if not (order := _probed(api, name, example, layout, torch.get_num_threads())):
        return None
    shape, table = (picture.channels, *picture.size), stack.tables[0]
    if picture.channels == 1 < image.form[0][0]:
        table = stacks.plain_table(1)
    made = Made(Stack([picture], [table], order[0] == 0), shape, stacks.dense_strides(shape, order))
    return record(_by_torchvision, (api, name, image, *args), kwargs, made)


def _step(api: int, name: str, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands for a step's function. Only v2's wrapper of one keeps a tensor's class for certain."""
    image, made = args[0] if args else None, None
    if isinstance(image, LazyTensor) and (
        image.plain_class is torch.Tensor or hasattr(real, "__wrapped__")
    ):
        if name == "rgb_to_grayscale":
            made = _greyed(api, image, *args[1:], **kwargs)
        else:
            made = _recorded(api, name, image, args[1:], kwargs)
    if made is None:
        return real(*[one.real(api) if type(one) is Grid else one for one in args], **kwargs)
    return made if type(image) is LazyTensor else made.as_subclass(type(image))


def _greyed(api: int, image: Any, num_output_channels: Any = 1) -> Any:
    if num_output_channels not in (1, 3) or image.form[0][:1] != (3,):
        return None
    made = _recorded(api, "rgb_to_grayscale", image, (), {})
    return made if made is None or num_output_channels == 1 else made.expand(image.form[0])


def _kernel(real: Any, functional: Any, kind: Any, **more: Any) -> Any:
    """Stands for v2's look-up of a function for a class of tensors."""
    kernel = real(functional, kind, **more)
    if not (issubclass(kind, LazyTensor) and kernel.__module__.startswith(_NEW)):
        return kernel
    name = kernel.__name__.removesuffix("_image")
    is_step = name in _STEPS and name != "resize"
    return functools.partial(_step, _V2, name, kernel) if is_step else kernel


def _grid(real: Any, theta: Any, *sides: Any, **named: Any) -> Any:
    """Puts a grid off, if that goes straight on to the function that applies it."""
    frame = caller()
    is_applied = frame.f_globals is real.__globals__ and _WARP in frame.f_code.co_names
    if not (is_applied and type(theta) is torch.Tensor and theta.dtype == torch.float32):
        return real(theta, *sides, **named)
    if not theta.is_cpu or theta.requires_grad:
        return real(theta, *sides, **named)
    return Grid(tuple(theta.view(6).tolist()), *sides, **named)


def _applied(api: int, real: Any, image: Any, grid: Any, mode: str, fill: Any) -> Any:
    if type(grid) is not Grid:
        return real(image, grid, mode, fill)
    return _step(api, _WARP, real, image, grid, mode, fill)


for _api, (_module, _name) in enumerate(_GRIDS):
    replaces(_module, _name)(_grid)
    replaces(_module, _WARP)(functools.partial(_applied, _api))
for _name in _STEPS.keys() - {_WARP}:
    replaces(_OLD, _name)(functools.partial(_step, _V1, _name))
for _module in "_transform", "functional._color", "functional._misc":
    replaces(f"{_NEW}.{_module}", "_get_kernel")(_kernel)
