"""Decides for each op that torch dispatches on lazy tensors whether it is recorded, and how."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from warmpix.core.signals import is_from_handler
from warmpix.frontends.recorder import exact, stacks
from warmpix.frontends.recorder.canvases import made_like
from warmpix.frontends.recorder.scope import on_host, replaces, thread
from warmpix.frontends.recorder.stacks import Ints, Made, Seen
from warmpix.frontends.recorder.tape import mapped
from warmpix.frontends.recorder.tensors import (
    CPU,
    Form,
    LazyTensor,
    by_table,
    form_of,
    holding,
    lazy,
    rebind,
    record,
)

_ATEN = torch.ops.aten
_LONGEST_LOOKUP = 1024
_ON_ONE_STACK: dict[str, Callable[..., Made | None]] = {
    "flip": stacks.flipped,
    "constant_pad_nd": stacks.padded,
    "_upsample_bilinear2d_aa": functools.partial(stacks.resized, "bilinear"),
    "_upsample_bicubic2d_aa": functools.partial(stacks.resized, "bicubic"),
    "_upsample_lanczos2d_aa": functools.partial(stacks.resized, "lanczos"),
    "upsample_nearest2d": functools.partial(stacks.nearest, _ATEN.upsample_nearest2d),
    "_upsample_nearest_exact2d": functools.partial(stacks.nearest, _ATEN._upsample_nearest_exact2d),
}


def _meta(form: Form, dtype: Any) -> Any:
    shape, strides, offset = form
    return _endless(dtype).as_strided(shape, strides, offset)


@functools.cache
def _endless(dtype: Any) -> Any:
    with torch.inference_mode(False):
        return torch.empty(1 << 48, dtype=dtype, device="meta")


def _looked_up(indices: Any, values: list[Any], dtype: Any) -> Any:
    return torch.tensor(values, dtype=dtype, device=CPU)[indices]


def _lookup(table: Any, indices: list[Any]) -> LazyTensor | None:
    """Records `table[image]`, unless the table lacks a level that the image could have."""
    image = indices[0]
    if type(table) is not torch.Tensor or table.dim() != 1 or len(table) > _LONGEST_LOOKUP:
        return None
    if len(indices) > 1 or image.dtype not in (torch.int32, torch.int64) or table.requires_grad:
        return None
    if not (table.is_cpu and image.is_contiguous()):
        return None
    return by_table(_looked_up, (image, table.tolist(), table.dtype), {}, False)


def _channels_picked(tensor: Any, indices: list[Any], shape: Ints) -> Made | None:
    """Keeps `image[[2, 1, 0]]` a stack. It is contiguous, where torch may put channels in rows."""
    *others, picks = indices
    seen = tensor.seen() if all(one is None for one in others) and picks.dim() == 1 else None
    if not seen or seen.axes[len(others)] != stacks.CHANNEL or not 1 < len(picks) <= 4:
        return None
    stack = seen.stack.picked(tuple((picks % tensor.shape[len(others)]).tolist()))
    return stacks.as_new(stack, seen.axes, shape, tuple(range(len(shape))))


def _as_stack(name: str, args: Any, kwargs: Any) -> Made | None:
    first = args[0]
    if name in _ON_ONE_STACK and isinstance(first, LazyTensor) and not kwargs:
        return (seen := first.seen()) and _ON_ONE_STACK[name](seen, *first.form[:2], *args[1:])
    if name != "stack" or kwargs or any(args[1:]):
        return None
    views = [one.seen() if isinstance(one, LazyTensor) else None for one in first]
    if None in views or len({(one.form[0], one.memory.cell.dtype) for one in first}) > 1:
        return None
    return stacks.stacked(cast(list[Seen], views), first[0].form[0])


def _described(value: Any, by_value: bool) -> Any:
    if isinstance(value, LazyTensor):
        return value.form[:2], value.memory.cell.dtype
    if isinstance(value, torch.Tensor):
        return form_of(value)[:2], value.dtype
    if isinstance(value, list | tuple):
        return tuple([_described(member, by_value) for member in value])
    return type(value), value if by_value or not isinstance(value, float) else None


def _one_value_like(tensor: Any) -> Any:
    return torch.ones((1,) * tensor.dim(), dtype=tensor.dtype, device=CPU)


_MOST_RESULTS = 4096
_results: dict[Any, Any] = {}


def _result_of(op: Any, args: Any, kwargs: Any, traits: exact.Traits) -> Any:
    """Works out an op's result as a meta tensor, or None where the CPU must be asked."""
    described = _described((args, tuple(kwargs.items())), not traits.on_values)
    if (key := (op, described, torch.get_default_dtype())) not in _results:
        if len(_results) >= _MOST_RESULTS:
            _results.clear()
        twins = mapped((args, kwargs), torch.Tensor, lambda one: _meta(form_of(one), one.dtype))
        try:
            with on_host():
                if traits.on_values or traits.name == "fill":  # meta takes any type and number
                    single = mapped(twins, torch.Tensor, _one_value_like)
                    op(*single[0], **single[1])
                _results[key] = op(*twins[0], **twins[1])
        except Exception as error:  # torch raises many kinds, and so will the CPU
            if is_from_handler(error):
                raise
            _results[key] = None
    return _results[key]


def _recorded(op: Any, args: Any, kwargs: Any, traits: exact.Traits, tensors: list[Any]) -> Any:
    """Records an op that a device can replay. Returns None for any other."""
    name, target = traits.name, None
    if traits.target is not None:
        target = kwargs[traits.target] if isinstance(traits.target, str) else args[traits.target]
        if not isinstance(target, LazyTensor) or target.memory.is_exposed:
            return None
    if name == "_to_copy":
        if kwargs.get("pin_memory") or (kwargs.get("device") or CPU).type != "cpu":
            return None
        kwargs = {key: kwargs[key] for key in ("dtype", "memory_format") if kwargs.get(key)}
    is_tabular = traits.on_values and "out" not in kwargs and exact.has_one_result(kwargs)
    if is_tabular and (result := by_table(op, args, kwargs, target is not None)) is not None:
        return result
    if name == "index" and not kwargs and (result := _lookup(*args)) is not None:
        return result
    if made := _as_stack(name, args, kwargs):
        return record(op, args, kwargs, made)
    if name in ("upsample_nearest2d", "_upsample_nearest_exact2d") and not kwargs:
        return exact.nearest_by_index(op, *args)
    if not all(one.dtype in exact.DTYPES and one.is_cpu and one.numel() for one in tensors):
        return None
    if not exact.is_exact(name, args, kwargs, tensors):
        return None
    if name == "div":
        op, args = (
            getattr(op.overloadpacket, "out" if kwargs else "Tensor"),
            exact.with_true_division(args),
        )
    if target is not None:
        sharing = [one for one in tensors if getattr(one, "memory", None) is target.memory]
        if 0 in target.form[1] or any(one.form != target.form for one in sharing):
            return None  # places may overlap, and a device has another order
        if name == "copy" and len(sharing) == 2:  # as `batch[row] += image` ends
            return target
    result = _result_of(op, args, kwargs, traits)
    if not isinstance(result, torch.Tensor) or result.dtype not in exact.DTYPES:
        return None
    if target is not None:
        return record(op, args, kwargs, None, target) if result.shape == target.shape else None
    if name == "index" and (made := _channels_picked(args[0], args[1], tuple(result.shape))):
        return record(op, args, kwargs, made)
    return record(op, args, kwargs, result) if result.numel() and result.dim() else None


def _view(op: Any, args: Any, kwargs: Any, traits: exact.Traits) -> Any:
    tensor = args[0]
    storage = tensor.memory
    result = op(_meta(tensor.form, storage.cell.dtype), *args[1:], **kwargs)
    if traits.reshapes:
        rebind(tensor, storage, form_of(result))
        return tensor
    parts = [result] if isinstance(result, torch.Tensor) else result
    # torch reads a single value without a dispatch, as for `torch.tensor([pixel, pixel])`.
    if any(part.dtype != storage.cell.dtype or not part.dim() for part in parts):
        return op(tensor.real_view(f"torch.{traits.name}"), *args[1:], **kwargs)
    return mapped(result, torch.Tensor, lambda part: lazy(storage, form_of(part)))


def _by_host(op: Any, args: Any, kwargs: Any, traits: exact.Traits, lazies: list[Any]) -> Any:
    """Runs an op on real values. A result that looks like an image will still go to the device."""
    cause, reals = f"torch.{traits.name}", {}
    for tensor in lazies:
        reals[id(tensor)] = tensor.real_view(cause, exposes=traits.name in ("set", "resize"))
    given = mapped((args, kwargs), LazyTensor, lambda tensor: reals[id(tensor)])
    with on_host():
        result = op(*given[0], **given[1])
    has_images = any(tensor.memory.is_image for tensor in lazies)
    if traits.target is not None:
        for tensor in lazies:
            tensor.memory.written_by(None)
            tensor.memory.is_image |= has_images
            if (form := form_of(real := reals[id(tensor)])) != tensor.form or traits.name == "set":
                rebind(tensor, storage := holding(real), form)
                storage.is_exposed = True
    owners = {id(reals[id(tensor)]): tensor for tensor in lazies}

    def wrapped(real: Any) -> Any:
        if id(real) in owners:
            return owners[id(real)]
        is_own = traits.target is None and type(real) is torch.Tensor and real.is_cpu
        is_image = real.dim() > 2 or any(real.shape == one.form[0] != () for one in lazies)
        if not (thread.session and has_images and is_own and is_image and real.numel()):
            return real
        is_usual = real.dtype in exact.DTYPES and real.layout == torch.strided
        return lazy(holding(real), form_of(real)) if is_usual else real

    return mapped(result, torch.Tensor, wrapped)


def _dispatch(kind: type, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    traits, kwargs = exact.traits_of(op), kwargs or {}
    if traits.is_composite:
        return op._op_dk(exact.COMPOSITE, *args, **kwargs)
    if (traits.is_view or traits.reshapes) and isinstance(args[0], LazyTensor):
        return _view(op, args, kwargs, traits)
    name = traits.name
    if (name.startswith("new_") or name.endswith("_like")) and traits.target is None:
        return made_like(op, args, kwargs, name)
    tensors: list[Any] = []
    mapped((args, kwargs), torch.Tensor, tensors.append)
    lazies = [one for one in tensors if isinstance(one, LazyTensor)]
    storages = [one.memory for one in lazies]
    is_worth_it = any(storage.is_lazy for storage in storages) or (
        any(storage.cell.values is None for storage in storages)  # a canvas
        and any(storage.is_image for storage in storages)
    )
    if thread.session and is_worth_it:
        result = _recorded(op, args, kwargs, traits, tensors)
        if result is not None:
            return result
    return _by_host(op, args, kwargs, traits, lazies)


LazyTensor.__torch_dispatch__ = classmethod(_dispatch)


@replaces(default_collate_fn_map, torch.Tensor)
def _collate(real: Any, batch: Any, **more: Any) -> Any:
    """In a worker, torch would stack into shared memory, which is contiguous."""
    if not any(isinstance(one, LazyTensor) for one in batch):
        return real(batch, **more)
    return torch.stack(batch).contiguous() if get_worker_info() else torch.stack(batch)
