"""Lazy tensors. They say that they are on the CPU, and have a tape in place of values."""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch

from warmpix.frontends.recorder import exact, stacks
from warmpix.frontends.recorder.nodes import Node, image_of
from warmpix.frontends.recorder.stacks import Ints, Levels, Made, Seen, Stack
from warmpix.frontends.recorder.tape import Call, Cell, Ref, Storage, mapped, play

Form = tuple[Ints, Ints, int]  # shape, strides and offset

CPU = torch.device("cpu")


class _LikeItsPlainClass(type(torch.Tensor)):  # type: ignore[misc]
    """Makes a class equal to the one that it stands for: torchvision looks options up by type."""

    def __eq__(cls, other: object) -> bool:
        return cls.plain_class is getattr(other, "plain_class", other)

    def __hash__(cls) -> int:
        return hash(cls.plain_class)


class LazyTensor(torch.Tensor, metaclass=_LikeItsPlainClass):  # type: ignore[misc]
    """Its `memory` and `form` are set as it is made, unless a real tensor was given its class.

    dispatch.py gives it its `__torch_dispatch__`, and arrays.py its `as_array`.
    """

    plain_class: Any = torch.Tensor
    as_array: Callable[["LazyTensor", Any], Any]  # a lazy one, if a frame's call may have that
    __torch_function__ = torch._C._disabled_torch_function_impl

    @functools.cached_property
    def memory(self) -> Storage:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunctionSubclass():
            own = torch.Tensor.untyped_storage(self)
            storage = holding(torch.empty(0, dtype=self.dtype, device=self.device).set_(own))
        storage.is_exposed = True
        return storage

    @functools.cached_property
    def form(self) -> Form:
        return form_of(self)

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
        return torch.empty(0, dtype=self.dtype, device=CPU).new(*args, **kwargs)

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, other: Any) -> None:
        if isinstance(other, LazyTensor):
            rebind(self, other.memory, other.form)
        else:
            rebind(self, storage := holding(other), form_of(other))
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
        kind, shape, strides, offset, None, storage.cell.dtype, torch.strided, CPU
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # or an extension would read address zero
    tensor.memory, tensor.form = storage, form
    return tensor


def form_of(tensor: Any) -> Form:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def holding(real: Any, is_image: bool = True) -> Storage:
    numel = real.untyped_storage().nbytes() // real.element_size()
    return Storage(Cell(numel, real.dtype, real), is_image)


def rebind(tensor: LazyTensor, storage: Storage, form: Form) -> None:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunctionSubclass():
        torch._C.TensorBase.data.__set__(tensor, lazy(storage, form))
    tensor.memory, tensor.form = storage, form


def _pixels_of(node: Node) -> Any:
    return torch.from_numpy(np.atleast_3d(np.array(image_of(node.pixels()))))


def of_node(node: Node) -> LazyTensor:
    """Copies an image into a tensor that has NumPy's shape for it."""
    picture = node.picture
    shape = (*picture.size, picture.channels)
    stack = Stack([picture], [stacks.plain_table(picture.channels)], False)
    storage = record(_pixels_of, (node,), {}, Made(stack, shape, contiguous(shape))).memory
    dimensions = 2 + (picture.channels > 1)
    return lazy(storage, (shape[:dimensions], contiguous(shape)[:dimensions], 0))


@functools.lru_cache(256)
def contiguous(shape: Ints) -> Ints:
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
        return Ref(Cell(copy.numel(), copy.dtype, copy), *form_of(copy))

    args = mapped(args, torch.Tensor, referred)
    kwargs = mapped(kwargs, torch.Tensor, referred) if kwargs else kwargs
    before = [storage.writer for storage in touched if storage.writer]
    if target is not None:
        before += target.memory.users()
        call, result = Call(op, args, kwargs, before, None, made), target
        target.memory.is_image = True
    else:
        is_stack = type(made) is Made
        shape, strides = made[1:] if is_stack else form_of(made)[:2]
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


def repeated_as_channels(plane: LazyTensor, count: int) -> LazyTensor | None:
    """Stacks copies of one channel along a last dimension."""
    if not (seen := plane.seen()) or seen.axes != (stacks.ROW, stacks.COLUMN) or count > 4:
        return None
    shape, stack = (*plane.form[0], count), seen.stack.picked((0,) * count)
    made = Made(stack._replace(planar=False), shape, contiguous(shape))
    return cast(LazyTensor, record(torch.ops.aten.stack.default, ([plane] * count, 2), {}, made))
