"""Lazy arrays, on the way from an image to a tensor or back. Each stands on a lazy tensor."""

import operator
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from warmpix.frontends.recorder import images, tensors
from warmpix.frontends.recorder.escapes import stays_within
from warmpix.frontends.recorder.nodes import CHANNELS, Node, image_of, of_bytes, snapshot
from warmpix.frontends.recorder.pictures import fits
from warmpix.frontends.recorder.scope import caller, replaces, thread
from warmpix.frontends.recorder.stacks import CHANNEL, COLUMN, ROW
from warmpix.frontends.recorder.tape import Ref, Storage, mapped, play
from warmpix.frontends.recorder.tensors import LazyTensor

_NAMES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
_DTYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES}
_MAKE_IMAGES = ("fromarray", "_Image_fromarray")  # Pillow's, and torchvision's own
_FORWARDS, _BACKWARDS = slice(None), slice(None, None, -1)
_WORTH_UPLOADING = 1 << 14  # pixels of an image that comes from no file


class _ByNumpy(NamedTuple):
    """A method of arrays, as an op on tensors."""

    name: str

    def __call__(self, tensor: Any, *args: Any) -> Any:
        with np.errstate(all="ignore"):  # a table has levels that the image may lack
            arrays = [one.numpy() if isinstance(one, torch.Tensor) else one for one in args]
            return torch.from_numpy(getattr(tensor.numpy(), self.name)(*arrays))


def _real(value: Any, cause: str) -> Any:
    def real(array: LazyArray) -> Any:
        return np.flip(array.tensor.real_view(cause).numpy(), array.reversed)

    return mapped(value, LazyArray, real)


class LazyArray:
    """What it does not record, it leaves to a real array on the same memory.

    `reversed` lists the axes on which it runs backwards over its tensor, as torch's views cannot.
    """

    __array_priority__ = 1

    def __init__(self, tensor: LazyTensor, reversed: tuple[int, ...] = ()) -> None:
        self.tensor, self.shape, self.reversed = tensor, tensor.form[0], reversed
        self.ndim, self.dtype = len(self.shape), _DTYPES[tensor.memory.cell.dtype]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    @property
    def size(self) -> int:
        return int(self.tensor.numel())

    def as_tensor(self) -> Any:
        """Gives its values, which are a copy if it is reversed."""
        return self.tensor.flip(self.reversed) if self.reversed else self.tensor

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name == "__array_struct__":
            raise AttributeError(name)
        found = getattr(_real(self, f"ndarray.{name}"), name)
        if not callable(found):
            return found
        return lambda *args, **kwargs: found(*_real(args, name), **_real(kwargs, name))

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """Those that make an image need no data yet: they go on to `frombuffer`."""
        if thread.session and sys._getframe(1).f_code.co_name in _MAKE_IMAGES:
            return {"shape": self.shape, "typestr": self.dtype.str}
        return _real(self, "NumPy").__array_interface__  # type: ignore[no-any-return]

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        cause = f"numpy.{ufunc.__name__}"
        return getattr(ufunc, method)(*_real(args, cause), **_real(kwargs, cause))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.transpose:
            return self.transpose(*args[1:], *kwargs.values())
        axis = function is np.expand_dims and (*args, *kwargs.values())[1]
        if type(axis) is int and not self.reversed:
            return LazyArray(self.tensor.unsqueeze(axis))
        repeats = function is np.dstack and all(one is self for one in args[0]) and len(args[0])
        if (
            repeats
            and (made := tensors.repeated_as_channels(self.as_tensor(), repeats)) is not None
        ):
            return LazyArray(made)
        cause = f"numpy.{function.__name__}"
        return function(*_real(args, cause), **_real(kwargs, cause))

    def __getitem__(self, key: Any) -> Any:
        parts = key if type(key) is tuple else (key,)
        if not self.reversed and (axes := _reversed_by(parts, self.ndim)):
            return LazyArray(self.tensor, axes)
        is_view = not self.reversed and all(map(_is_basic, parts))
        if is_view and (view := self.tensor[key]).dim() > 1 and view.numel():
            return LazyArray(view)
        return _real(self, "ndarray[...]")[_real(key, "ndarray[...]")]

    def transpose(self, *axes: Any) -> Any:
        order = np.empty(range(self.ndim)).transpose(*axes).shape
        return LazyArray(self.tensor.permute(order), tuple(map(order.index, self.reversed)))

    def copy(self, order: str = "C") -> Any:
        if order != "C":
            return _real(self, "ndarray.copy").copy(order)
        return _array(self.as_tensor().clone(memory_format=torch.contiguous_format))

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or np.dtype(dtype) not in _DTYPES.values():
            return _real(self, "ndarray.astype").astype(dtype, *args, **kwargs)
        return self._on_values("astype", np.dtype(dtype))

    def clip(self, min: Any = None, max: Any = None, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return self.__getattr__("clip")(min, max, *args, **kwargs)
        return self._on_values("clip", min, max)

    def _on_values(self, name: str, *args: Any) -> Any:
        given = [_as_operand(one) for one in args]
        writes, made = name.startswith("__i") and name != "__invert__", None
        is_lazy = thread.session and not (writes and self.reversed)
        if is_lazy and not any(one is NotImplemented for one in given):
            made = tensors.by_table(_ByNumpy(name), (self.as_tensor(), *given), {}, writes)
        if made is None:
            return self.__getattr__(name)(*args)
        return self if writes else LazyArray(made)


def _array(tensor: Any) -> Any:
    return LazyArray(tensor) if isinstance(tensor, LazyTensor) else tensor.numpy()


def _is_basic(part: Any) -> bool:
    if type(part) is slice:
        ends = (part.start, part.stop)
        return part.step is None and all(isinstance(end, int | np.integer | None) for end in ends)
    return part is None or part is Ellipsis or type(part) is int


def _reversed_by(parts: tuple[Any, ...], ndim: int) -> tuple[int, ...]:
    """Lists the axes that an index reverses, if it does nothing else."""
    if parts and parts[0] is Ellipsis:
        parts = (_FORWARDS,) * (ndim + 1 - len(parts)) + parts[1:]
    is_plain = all(type(part) is slice and part in (_FORWARDS, _BACKWARDS) for part in parts)
    if not is_plain or len(parts) > ndim:
        return ()
    return tuple(axis for axis, part in enumerate(parts) if part == _BACKWARDS)


def _as_operand(value: Any) -> Any:
    """Gives what a call may keep of an argument, or NotImplemented."""
    if type(value) is LazyArray:
        return value.as_tensor()
    if type(value) in (list, tuple) and all(type(one) in (int, float) for one in value):
        value = np.array(value)
    if type(value) is np.ndarray and value.size <= 4 and value.dtype in _DTYPES.values():
        return torch.from_numpy(value.copy())
    is_number = isinstance(value, int | float | np.integer | np.floating)
    return value if is_number or value is None or isinstance(value, np.dtype) else NotImplemented


def _operator(name: str, is_recorded: bool) -> Callable[..., Any]:
    def method(self: LazyArray, *args: Any) -> Any:
        return self._on_values(name, *args) if is_recorded else self.__getattr__(name)(*args)

    return method


def _in_all_forms(names: str) -> list[str]:
    return [form + name for name in names.split() for form in ("", "r", "i")]


_RECORDED = _in_all_forms("add sub mul truediv floordiv mod and or xor lshift rshift")
_RECORDED += "eq", "ne", "lt", "le", "gt", "ge", "neg", "invert"
_ON_HOST = _in_all_forms("pow matmul")
_ON_HOST += "setitem", "pos", "bool", "iter", "contains", "repr", "str"
for _name in _RECORDED + _ON_HOST:
    setattr(LazyArray, f"__{_name}__", _operator(f"__{_name}__", _name in _RECORDED))


def _judge(function: Any) -> bool | None:
    takers = (torch.from_numpy, torch.as_tensor, torch.tensor, len, isinstance)
    module, name = (getattr(function, part, "") or "" for part in ("__module__", "__name__"))
    if any(function is taker for taker in takers):
        return False
    if name in _MAKE_IMAGES and module.startswith(("PIL.", "torchvision.")):
        return False
    is_numpys = isinstance(function, np.ufunc | type(np.transpose))  # they ask their arguments
    return True if is_numpys or function is np.array or function is np.asarray else None


def _may_be_lazy(frame: FrameType) -> bool:
    return thread.session is not None and stays_within(frame, _judge)


def _of_tensor(tensor: LazyTensor, frame: FrameType) -> LazyArray | None:
    is_usual = tensor.memory.is_lazy and tensor.dtype in _DTYPES and tensor.dim() > 1
    return LazyArray(tensor.as_subclass(torch.Tensor)) if is_usual and _may_be_lazy(frame) else None


LazyTensor.as_array = _of_tensor


def _node_of(image: Image.Image) -> Node | None:
    """An image that has real pixels is copied, so that it too arrives on the device."""
    node = images.node_of(image)
    session: Any = thread.session
    is_worth_it = session.has_images or operator.mul(*image.size) >= _WORTH_UPLOADING
    if session.refusal or not (is_worth_it and image.mode in CHANNELS and fits(*image.size)):
        return None
    session.has_images = True
    return node or snapshot(image.im)


@replaces(np, "array", "asarray")
def _as_array(real: Any, *args: Any, **kwargs: Any) -> Any:
    given = args[0] if args else None
    if isinstance(given, Image.Image) and len(args) < 3 and kwargs.keys() <= {"dtype", "copy"}:
        dtype = np.dtype((*args, kwargs.get("dtype"))[1] or np.uint8)
        if dtype in _DTYPES.values() and _may_be_lazy(caller()) and (node := _node_of(given)):
            array = LazyArray(tensors.of_node(node))
            return array if dtype == np.uint8 else array.astype(dtype)
    if isinstance(given, Image.Image) and type(given._im) is not images.REAL_CORE:
        given.load()
        images.realise(given, f"numpy.{real.__name__}")
    return real(*args, **kwargs)


@replaces(torch, "from_numpy", "as_tensor", "tensor")
def _as_tensor(real: Any, *args: Any, **kwargs: Any) -> Any:
    if args and type(args[0]) is LazyArray and args[0].reversed:  # which torch refuses
        args = _real(args, f"torch.{real.__name__}")
    if args and type(args[0]) is LazyArray:
        tensor = args[0].tensor.as_subclass(torch.Tensor)
        if real.__name__ == "from_numpy":
            return tensor
        if real.__name__ == "tensor":
            tensor = tensor.clone()
        wants_gradient = kwargs.pop("requires_grad", False)
        return torch.as_tensor(tensor, *args[1:], **kwargs).requires_grad_(wants_gradient)
    if args and type(args[0]) in (list, tuple) and LazyArray in map(type, args[0]):
        args = _real(args, f"torch.{real.__name__}")
    return real(*args, **_real(kwargs, "torch") if "data" in kwargs else kwargs)


def _of_copy(mode: str, copy: Ref) -> Any:
    play([copy.writer])
    return of_bytes(mode, copy.shape[1::-1], copy.real().contiguous().numpy())


def _share(image: Image.Image, tensor: LazyTensor) -> None:
    """Has an image show later changes to its array until it is changed itself, as Pillow's does."""
    reference, form, image.readonly = weakref.ref(image), tensor.form, 1

    def map_memory(storage: Storage) -> None:
        if (alive := reference()) is not None and alive.readonly:
            array = tensors.lazy(storage, form).real_view("Image.fromarray").numpy()
            alive.im = Image.frombuffer(alive.mode, alive.size, array, "raw", alive.mode, 0, 1).im

    tensor.memory.watchers += (map_memory,)


@replaces(Image, "frombuffer")
def _from_buffer(real: Any, mode: str, size: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    if type(data) is not LazyArray:
        return real(mode, size, data, *args, **kwargs)
    tensor = data.as_tensor()
    seen = tensor.seen() if data.dtype == np.uint8 and args[:2] == ("raw", mode) else None
    if seen and seen.axes in ((ROW, COLUMN), (ROW, COLUMN, CHANNEL)) and mode != "P":
        (picture,) = seen.stack.baked().pictures
        if picture.channels == CHANNELS.get(mode):
            node = Node(mode, picture, _of_copy, mode, tensor.clone().ref())
            image = image_of(images.Core(node))
            if mode in ("L", "RGBA") and tensor is data.tensor and tensor.is_contiguous():
                _share(image, tensor)
            return image
    array = _real(data, "Image.fromarray")
    return real(mode, size, array if array.flags.c_contiguous else array.tobytes(), *args, **kwargs)
