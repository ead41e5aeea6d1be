"""Canvases: tensors of one value that images may be copied into, as a `collate_fn` does."""

import math
from typing import Any

import torch

from warmpix.frontends.recorder import exact
from warmpix.frontends.recorder.scope import on_host, replaces, thread
from warmpix.frontends.recorder.tape import Cell, Storage
from warmpix.frontends.recorder.tensors import CPU, LazyTensor, contiguous, lazy

_FILLS = {"empty": 0, "zeros": 0, "ones": 1}


def _canvas(shape: Any, fill: Any, kwargs: dict[str, Any]) -> LazyTensor | None:
    """Makes a tensor of one value lazy if images may be copied into it. It costs no memory."""
    if not (thread.session and thread.session.has_images and isinstance(shape, list | tuple)):
        return None
    if len(shape) < 3 or not all(type(length) is int and length > 0 for length in shape):
        return None
    usual = {"device": (None, "cpu", CPU), "layout": (None, torch.strided), "pin_memory": (False,)}
    if any(key != "dtype" and value not in usual.get(key, ()) for key, value in kwargs.items()):
        return None
    with on_host():
        one = torch.full((), fill, **kwargs)
    if not (one.is_cpu and one.dtype in exact.DTYPES):
        return None
    cell = Cell(math.prod(shape := tuple(shape)), one.dtype, fill=one.item())
    return lazy(Storage(cell, False), (shape, contiguous(shape), 0))


def made_like(op: Any, args: Any, kwargs: Any, name: str) -> Any:
    """Makes a tensor that takes only its shape or type from a lazy one."""
    (tensor, *more), kind = args, name.removeprefix("new_").removesuffix("_like")
    if kind in (*_FILLS, "full") and (name.startswith("new_") or tensor.is_contiguous()):
        shape = more[0] if name.startswith("new_") else tensor.form[0]
        options = {"dtype": tensor.dtype} | {key: value for key, value in kwargs.items() if value}
        if options.get("memory_format") == torch.preserve_format:
            del options["memory_format"]
        if (canvas := _canvas(shape, _FILLS.get(kind, more and more[-1]), options)) is not None:
            return canvas
    return op(
        torch.empty_strided(*tensor.form[:2], dtype=tensor.dtype, device=CPU), *more, **kwargs
    )


@replaces(torch, *_FILLS, "full")
def _filled(real: Any, *args: Any, **kwargs: Any) -> Any:
    canvas = None
    if real.__name__ == "full":
        fill = args[1] if len(args) == 2 else None
        canvas = _canvas(args[0], fill, kwargs) if type(fill) in (int, float, bool) else None
    elif len(args) > 2 or (len(args) == 1 and type(args[0]) is not int):
        options = kwargs | {"dtype": kwargs.get("dtype") or torch.get_default_dtype()}
        canvas = _canvas(args if len(args) > 2 else args[0], _FILLS[real.__name__], options)
    return real(*args, **kwargs) if canvas is None else canvas


@replaces(torch.nn.Parameter, "__new__")
def _parameter(real: Any, kind: type, /, data: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A model that a data set builds begins with tensors that look like canvases."""
    data = data.real_view("Parameter") if isinstance(data, LazyTensor) else data
    return real(kind, data, *args, **kwargs)
