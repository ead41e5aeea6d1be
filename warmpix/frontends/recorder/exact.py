"""Which of torch's ops a device may replay: those that give the CPU's bits there."""

import functools
from typing import Any, NamedTuple

import torch

# Ops on single values. Those that a maths library approximates are not here: the CPU's result for
# those even depends on where a value lies.
_ARITHMETIC = {
    *("add", "sub", "rsub", "mul", "div", "reciprocal"),
    *("neg", "abs", "round", "floor", "ceil", "trunc"),
}
_CHOOSING = {
    *("_to_copy", "clone", "eq", "ne", "lt", "le", "gt", "ge", "where", "masked_fill"),
    *("clamp", "clamp_min", "clamp_max", "minimum", "maximum", "logical_not", "logical_and"),
    *("logical_or", "bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor"),
}
_ONLY_ON_TABLES = {"floor_divide", "remainder", "bitwise_left_shift", "bitwise_right_shift"}
_MOVING = {
    *("copy", "fill", "zero", "cat", "stack", "flip", "roll", "rot90", "repeat", "amin", "amax"),
    *("constant_pad_nd", "reflection_pad2d", "replication_pad2d"),
    *("index", "index_put", "index_select"),
}
_SMALL_RESULT = 128  # its height and width together, for torch's resizes
_WHOLE = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_FULL = {*_WHOLE, torch.float32, torch.float64}
DTYPES = {*_FULL, torch.float16, torch.bfloat16}
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_OWN_KERNELS = "CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"


class Traits(NamedTuple):
    name: str  # without the underscore of one that writes in place
    is_view: bool
    reshapes: bool  # its tensor, in place
    target: int | str | None  # the argument that it writes to
    on_values: bool  # whether it treats each value alone
    # Whether it only calls other ops. It is then seen in inference mode alone, and its other traits
    # do not hold: `reshape` is called a view, and may copy.
    is_composite: bool


@functools.cache
def traits_of(op: Any) -> Traits:
    schema = op._schema
    space, _, name = schema.name.partition("::")
    name = name.removesuffix("_") if space == "aten" else schema.name
    written = [
        argument.name if argument.kwarg_only else at
        for at, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    is_view = space == "aten" and (op.is_view or name == "_unsafe_view")
    reshapes = torch.Tag.inplace_view in op.tags and name not in ("set", "resize", "resize_as")
    on_values = name in _ARITHMETIC | _CHOOSING | _ONLY_ON_TABLES
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    is_composite = space == "aten" and has_kernel(COMPOSITE.name)
    is_composite = is_composite and not any(map(has_kernel, _OWN_KERNELS))
    return Traits(name, is_view, reshapes, written[0] if written else None, on_values, is_composite)


@functools.cache
def _fuses() -> bool:
    """Tells whether the CPU adds a product with one rounding, as CUDA does, in all its loops."""
    first = torch.arange(67, dtype=torch.float32, device="cpu")
    second, alpha = first / 7, 0.5870000123977661
    exact = first.double() + alpha * second.double()
    return bool(torch.equal(torch.add(first, second, alpha=alpha), exact.float()))


def has_one_result(kwargs: dict[str, Any]) -> bool:
    """Tells whether an op on single values gives the same for a value wherever that lies."""
    return kwargs.get("alpha", 1) == 1 or _fuses()


def _are_within(indices: Any, length: int, least: int) -> bool:
    is_real = type(indices) is torch.Tensor and indices.dtype == torch.int64 and indices.numel()
    return bool(is_real and least <= indices.min() and indices.max() < length)


def is_exact(name: str, args: Any, kwargs: dict[str, Any], tensors: list[Any]) -> bool:
    """An index must be known to be good, since a bad one would end the process's use of CUDA."""
    if name in _ARITHMETIC:
        if kwargs.get("alpha", 1) != 1 and not isinstance(args[1], torch.Tensor):
            return False  # CUDA's compiler is free to round a product of two numbers first
        is_plain = kwargs.keys() <= {"alpha", "out"} and has_one_result(kwargs)
        return is_plain and all(tensor.dtype in _FULL for tensor in tensors)
    if name == "index":
        pairs = zip(args[1], args[0].shape, strict=False)
        return all(one is None or _are_within(one, length, -length) for one, length in pairs)
    if name == "index_select":
        return _are_within(args[2], args[0].shape[args[1]], 0)
    if name == "index_put":  # of one value, under a mask
        _, (mask, *others), value, *adds = args
        is_mask = mask is not None and mask.dtype == torch.bool and not others
        fits = is_mask and mask.shape == args[0].shape[: mask.dim()]
        return bool(fits and value.dim() == 0 and not any(adds))
    return name in _CHOOSING or name in _MOVING


def with_true_division(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Makes a tensor of a divisor that is a number. CUDA would multiply by its reciprocal."""
    dividend, divisor = args
    if isinstance(divisor, torch.Tensor) or not isinstance(dividend, torch.Tensor):
        return args
    dtype = dividend.dtype if dividend.is_floating_point() else torch.get_default_dtype()
    return dividend, torch.scalar_tensor(divisor, dtype=dtype, device="cpu")


def nearest_places(
    op: Any, shape: Any, strides: Any, dtype: Any, size: Any, down: Any = None, across: Any = None
) -> tuple[Any, Any]:
    """Lists the rows and the columns that a nearest resize takes on the CPU.

    It has two loops, which round differently. One is for small results and for four or more
    channels that lie together, so the lines that are resized here are made to take the same.
    """
    is_together = tuple(strides[1:]) == (1, shape[1] * shape[3], shape[1])
    channels = 4 if is_together and shape[1] > 3 else 1
    dtype, taken = torch.promote_types(dtype, torch.float32), []
    for axis in range(2):
        sides, small = [1, 1], [min(side, _SMALL_RESULT) for side in size]
        sides[axis], small[axis] = shape[2 + axis], size[axis]
        places = torch.arange(sides[axis], dtype=dtype, device="cpu").repeat_interleave(channels)
        made = op(places.view(1, *sides, channels).permute(0, 3, 1, 2), small, down, across)
        taken.append(made[0, 0].select(1 - axis, 0).long())
    return taken[0], taken[1]


def nearest_by_index(op: Any, tensor: Any, *args: Any) -> Any:
    """Resizes by taking the rows and columns that the CPU's op takes."""
    rows, columns = nearest_places(op, tensor.shape, tensor.stride(), tensor.dtype, *args)
    return tensor.index_select(2, rows).index_select(3, columns)
