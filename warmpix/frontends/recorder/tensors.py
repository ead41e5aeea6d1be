"""Lazy tensors. They say that they are on the CPU, and record the ops that torch dispatches."""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from warmpix.core.signals import is_from_handler
from warmpix.frontends.recorder import exact, stacks
from warmpix.frontends.recorder.nodes import Node, image_of
from warmpix.frontends.recorder.scope import on_host, replaces, thread
from warmpix.frontends.recorder.stacks import Ints, Levels, Made, Seen, Stack
from warmpix.frontends.recorder.tape import Call, Cell, Ref, Storage, mapped, play

Form = tuple[Ints, Ints, int]  # shape, strides and offset

_ATEN, _CPU = torch.ops.aten, torch.device("cpu")
_LONGEST_LOOKUP = 1024
_FILLS = {"empty": 0, "zeros": 0, "ones": 1}
_ON_ONE_STACK: dict[str, Callable[..., Made | None]] = {
    "flip": stacks.flipped,
    "constant_pad_nd": stacks.padded,
    "_upsample_bilinear2d_aa": functools.partial(stacks.resized, "bilinear"),
    "_upsample_bicubic2d_aa": functools.partial(stacks.resized, "bicubic"),
    "_upsample_lanczos2d_aa": functools.partial(stacks.resized, "lanczos"),
    "upsample_nearest2d": functools.partial(stacks.nearest, _ATEN.upsample_nearest2d),
    "_upsample_nearest_exact2d": functools.partial(stacks.nearest, _ATEN._upsample_nearest_exact2d),
}


class _LikeItsPlainClass(type(torch.Tensor)):  # type: ignore[misc]
    """Makes a class equal to the one that it stands for: torchvision looks options up by type."""

    def __eq__(cls, other: object) -> bool:
        return cls.plain_class is getattr(other, "plain_class", other)

    def __hash__(cls) -> int:
        return hash(cls.plain_class)


class LazyTensor(torch.Tensor, metaclass=_LikeItsPlainClass):  # type: ignore[misc]
    """Its `memory` and `form` are set as it is made, unless a real tensor was given its class."""

    plain_class: Any = torch.Tensor
    as_array: Callable[["LazyTensor", Any], Any]  # a lazy one, if a frame's call may have that
    __torch_function__ = torch._C._disabled_torch_function_impl

    @functools.cached_property
    def memory(self) -> Storage:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunctionSubclass():
            own = torch.Tensor.untyped_storage(self)
            storage = _holding(torch.empty(0, dtype=self.dtype, device=self.device).set_(own))
        storage.is_exposed = True
        return storage

    @functools.cached_property
    def form(self) -> Form:
        return _form_of(self)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(op, args, kwargs or {})

    def real_view(self, cause: str, exposes: bool = True) -> Any:
        """Gives a real tensor on its memory. Unless it `exposes` that, nothing may keep it."""
        storage = self.memory
        play(storage.users(), cause)
        if exposes:
            storage.written_by(None)
            storage.is_exposed = True
        return self.ref().real()

    def like_it(self, real: Any) -> Any:
        """Gives a real tensor its class and attributes."""
        return with_class(real, self.plain_class, attributes_of(self))

    def ref(self) -> Ref:
        shape, strides, offset = self.form
        return Ref(self.memory.cell, shape, strides, offset, self.memory.writer)

    def seen(self) -> Seen | None:
        stack = self.memory.stack
        return stack and stacks.seen(stack, *self.form)

    def as_subclass(self, cls: Any) -> Any:
        kind = getattr(cls, "plain_class", cls)
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return self.real_view(kind.__name__).as_subclass(kind)
        return lazy(self.memory, self.form, _lazy_class(kind))

    def numpy(self, *, force: bool = False) -> Any:
        if (array := LazyTensor.as_array(self, sys._getframe(1))) is not None:
            return array
        return self.real_view("Tensor.numpy").numpy(force=force)

    def new(self, *args: Any, **kwargs: Any) -> Any:
        shape = args[0] if len(args) == 1 and isinstance(args[0], torch.Size) else args
        if shape and not kwargs and all(type(length) is int for length in shape):
            return self.new_empty(shape)
        return torch.empty(0, dtype=self.dtype, device=_CPU).new(*args, **kwargs)

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, other: Any) -> None:
        if isinstance(other, LazyTensor):
            _rebind(self, other.memory, other.form)
        else:
            _rebind(self, storage := _holding(other), _form_of(other))
            storage.is_exposed = True

    def __copy__(self) -> Any:
        return self.like_it(self.detach())

    def __deepcopy__(self, memo: Any) -> Any:
        return self.like_it(self.clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.like_it(self.real_view("pickle", False)).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self.like_it(self.real_view("repr", False)))


def _on_real_memory(name: str) -> Callable[..., Any]:
    def method(self: LazyTensor, *args: Any, **kwargs: Any) -> Any:
        result = getattr(real := self.real_view(f"Tensor.{name}"), name)(*args, **kwargs)
        return self if result is real else result

    return method


for _name in ("tolist", "data_ptr", "untyped_storage", "__dlpack__", "apply_", "map_"):
    setattr(LazyTensor, _name, _on_real_memory(_name))


@functools.cache
def _lazy_class(kind: Any) -> Any:
    """Makes a class whose tensors are lazy, and otherwise behave as `kind`, such as a tv_tensor."""
    if kind is torch.Tensor:
        return LazyTensor
    made: Any = _LikeItsPlainClass(kind.__name__, (kind, LazyTensor), {"plain_class": kind})
    # Not among its members, where torch would disable the default one, which keeps the class.
    made.__torch_function__ = inspect.getattr_static(kind, "__torch_function__")
    return made


def attributes_of(tensor: LazyTensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in ("memory", "form")}


def with_class(tensor: Any, kind: type, attributes: dict[str, Any]) -> Any:
    tensor = tensor if kind is torch.Tensor else tensor.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def lazy(storage: Storage, form: Form, kind: Any = LazyTensor) -> LazyTensor:
    """Makes a tensor on that memory. It is never an inference tensor, which torch would not take
    as the view of an ordinary one."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return lazy(storage, form, kind)
    shape, strides, offset = form
    tensor: LazyTensor = torch.Tensor._make_wrapper_subclass(
        kind, shape, strides, offset, None, storage.cell.dtype, torch.strided, _CPU
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # or an extension would read address zero
    tensor.memory, tensor.form = storage, form
    return tensor


def _form_of(tensor: Any) -> Form:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _holding(real: Any, is_image: bool = True) -> Storage:
    numel = real.untyped_storage().nbytes() // real.element_size()
    return Storage(Cell(numel, real.dtype, real), is_image)


def _rebind(tensor: LazyTensor, storage: Storage, form: Form) -> None:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunctionSubclass():
        torch._C.TensorBase.data.__set__(tensor, lazy(storage, form))
    tensor.memory, tensor.form = storage, form


def _meta(form: Form, dtype: Any) -> Any:
    shape, strides, offset = form
    return _endless(dtype).as_strided(shape, strides, offset)


@functools.cache
def _endless(dtype: Any) -> Any:
    with torch.inference_mode(False):
        return torch.empty(1 << 48, dtype=dtype, device="meta")


def _pixels_of(node: Node) -> Any:
    return torch.from_numpy(np.atleast_3d(np.array(image_of(node.pixels()))))


def of_node(node: Node) -> LazyTensor:
    """Copies an image into a tensor that has NumPy's shape for it."""
    picture = node.picture
    shape = (*picture.size, picture.channels)
    stack = Stack([picture], [stacks.plain_table(picture.channels)], False)
    storage = record(_pixels_of, (node,), {}, Made(stack, shape, _contiguous(shape))).memory
    dimensions = 2 + (picture.channels > 1)
    return lazy(storage, (shape[:dimensions], _contiguous(shape)[:dimensions], 0))


@functools.lru_cache(256)
def _contiguous(shape: Ints) -> Ints:
    return stacks.dense_strides(shape, range(len(shape)))


def record(op: Any, args: Any, kwargs: Any, made: Any, target: LazyTensor | None = None) -> Any:
    """Puts a call on the tape. `made` is a Made, a meta tensor, or a `target`'s new stack."""
    touched: list[Storage] = []

    def referred(tensor: Any) -> Ref:
        if isinstance(tensor, LazyTensor):
            if not (storage := tensor.memory).is_exposed:
                touched.append(storage)
                return tensor.ref()
            tensor = tensor.real_view("")
        copy = tensor.detach().as_subclass(torch.Tensor).clone()
        return Ref(Cell(copy.numel(), copy.dtype, copy), *_form_of(copy))

    args = mapped(args, torch.Tensor, referred)
    kwargs = mapped(kwargs, torch.Tensor, referred) if kwargs else kwargs
    before = [storage.writer for storage in touched if storage.writer]
    if target is not None:
        before += target.memory.users()
        call, result = Call(op, args, kwargs, before, None, made), target
        target.memory.is_image = True
    else:
        is_stack = type(made) is Made
        shape, strides = made[1:] if is_stack else _form_of(made)[:2]
        cell = Cell(math.prod(shape), (made.stack.tables[0].values if is_stack else made).dtype)
        stack = made.stack if is_stack else None
        call = Call(op, args, kwargs, before, Ref(cell, shape, strides, 0), stack)
        result = lazy(Storage(cell, True), (shape, strides, 0))
    for storage in touched:
        storage.read_by(call)
    result.memory.written_by(call)
    return result


def by_table(op: Any, args: Any, kwargs: Any, writes: bool) -> LazyTensor | None:
    """Records an op on single values as a change of tables, if it is one."""
    operands: list[Any] = []
    given, first = list(args), None
    for at, one in enumerate(args):
        if isinstance(one, LazyTensor):
            first = one if first is None else first
            given[at] = Levels(len(operands))
            operands.append(one.seen())
    if first is None or None in operands or (writes and first is not args[0]):
        return None
    (stack, axes, is_whole), (shape, strides, _) = operands[0], first.form
    if writes and not is_whole:
        return None
    if (tables := stacks.by_table(op, given, kwargs, operands)) is None:
        return None
    if tables[0].values.dtype not in exact.DTYPES:
        return None
    stack = Stack(stack.pictures, tables, stack.planar)
    if writes:
        return cast(LazyTensor, record(op, args, kwargs, stack, first))
    order = stacks.order_of(shape, strides, kwargs.get("memory_format"))
    made = stacks.as_new(stack, axes, shape, order)
    return made and record(op, args, kwargs, made)


def _looked_up(indices: Any, values: list[Any], dtype: Any) -> Any:
    return torch.tensor(values, dtype=dtype, device=_CPU)[indices]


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


def repeated_as_channels(plane: LazyTensor, count: int) -> LazyTensor | None:
    """Stacks copies of one channel along a last dimension."""
    if not (seen := plane.seen()) or seen.axes != (stacks.ROW, stacks.COLUMN) or count > 4:
        return None
    shape, stack = (*plane.form[0], count), seen.stack.picked((0,) * count)
    made = Made(stack._replace(planar=False), shape, _contiguous(shape))
    return cast(LazyTensor, record(torch.ops.aten.stack.default, ([plane] * count, 2), {}, made))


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
        return _form_of(value)[:2], value.dtype
    if isinstance(value, list | tuple):
        return tuple([_described(member, by_value) for member in value])
    return type(value), value if by_value or not isinstance(value, float) else None


def _one_value_like(tensor: Any) -> Any:
    return torch.ones((1,) * tensor.dim(), dtype=tensor.dtype, device=_CPU)


_MOST_RESULTS = 4096
_results: dict[Any, Any] = {}


def _result_of(op: Any, args: Any, kwargs: Any, traits: exact.Traits) -> Any:
    """Works out an op's result as a meta tensor, or None where the CPU must be asked."""
    described = _described((args, tuple(kwargs.items())), not traits.on_values)
    if (key := (op, described, torch.get_default_dtype())) not in _results:
        if len(_results) >= _MOST_RESULTS:
            _results.clear()
        twins = mapped((args, kwargs), torch.Tensor, lambda one: _meta(_form_of(one), one.dtype))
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
        if kwargs.get("pin_memory") or (kwargs.get("device") or _CPU).type != "cpu":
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
    return record(op, args, kwargs, result) if result.numel() and result.dim() else None


def _view(op: Any, args: Any, kwargs: Any, traits: exact.Traits) -> Any:
    tensor = args[0]
    storage = tensor.memory
    result = op(_meta(tensor.form, storage.cell.dtype), *args[1:], **kwargs)
    if traits.reshapes:
        _rebind(tensor, storage, _form_of(result))
        return tensor
    parts = [result] if isinstance(result, torch.Tensor) else result
    # torch reads a single value without a dispatch, as for `torch.tensor([pixel, pixel])`.
    if any(part.dtype != storage.cell.dtype or not part.dim() for part in parts):
        return op(tensor.real_view(f"torch.{traits.name}"), *args[1:], **kwargs)
    return mapped(result, torch.Tensor, lambda part: lazy(storage, _form_of(part)))


def _blank(shape: Ints, strides: Ints, dtype: Any, fill: Any) -> LazyTensor:
    return lazy(Storage(Cell(math.prod(shape), dtype, fill=fill), False), (shape, strides, 0))


def _canvas(shape: Any, fill: Any, kwargs: dict[str, Any]) -> LazyTensor | None:
    """Makes a tensor of one value lazy if images may be copied into it. It costs no memory."""
    if not (thread.session and thread.session.has_images and isinstance(shape, list | tuple)):
        return None
    if len(shape) < 3 or not all(type(length) is int and length > 0 for length in shape):
        return None
    usual = {"device": (None, "cpu", _CPU), "layout": (None, torch.strided), "pin_memory": (False,)}
    if any(key != "dtype" and value not in usual.get(key, ()) for key, value in kwargs.items()):
        return None
    with on_host():
        one = torch.full((), fill, **kwargs)
    is_usual = one.is_cpu and one.dtype in exact.DTYPES
    return (
        _blank(shape := tuple(shape), _contiguous(shape), one.dtype, one.item())
        if is_usual
        else None
    )


def _like(op: Any, args: Any, kwargs: Any, name: str) -> Any:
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
        torch.empty_strided(*tensor.form[:2], dtype=tensor.dtype, device=_CPU), *more, **kwargs
    )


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
            if (form := _form_of(real := reals[id(tensor)])) != tensor.form or traits.name == "set":
                _rebind(tensor, storage := _holding(real), form)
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
        return lazy(_holding(real), _form_of(real)) if is_usual else real

    return mapped(result, torch.Tensor, wrapped)


def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    traits = exact.traits_of(op)
    if traits.is_composite:
        return op._op_dk(exact.COMPOSITE, *args, **kwargs)
    if (traits.is_view or traits.reshapes) and isinstance(args[0], LazyTensor):
        return _view(op, args, kwargs, traits)
    name = traits.name
    if (name.startswith("new_") or name.endswith("_like")) and traits.target is None:
        return _like(op, args, kwargs, name)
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


@replaces(default_collate_fn_map, torch.Tensor)
def _collate(real: Any, batch: Any, **more: Any) -> Any:
    """In a worker, torch would stack into shared memory, which is contiguous."""
    if not any(isinstance(one, LazyTensor) for one in batch):
        return real(batch, **more)
    return torch.stack(batch).contiguous() if get_worker_info() else torch.stack(batch)
