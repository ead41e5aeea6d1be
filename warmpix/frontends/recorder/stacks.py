"""Stacks: tensors that hold nothing but pictures, each through a table of 256 values a channel.

An op on single values changes only the table, and is run on that by torch or NumPy themselves. So
it gives the CPU's bits, and costs the device nothing. Crops, flips and resizes change the pictures.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from warmpix.core.signals import is_from_handler
from warmpix.frontends.recorder import exact, pictures, probes
from warmpix.frontends.recorder.pictures import Picture
from warmpix.frontends.recorder.tape import laid_out
from warmpix.ops import geometry

IMAGE, CHANNEL, ROW, COLUMN = range(4)  # the axes
_ORDERS = {True: (IMAGE, CHANNEL, ROW, COLUMN), False: (IMAGE, ROW, COLUMN, CHANNEL)}

Ints = tuple[int, ...]


class Table:
    """What each level of each channel stands for. Tables are shared, and compared by identity."""

    def __init__(self, values: Any) -> None:
        self.values = values

    @functools.cached_property
    def rows(self) -> list[bytes]:
        return [row.tobytes() for row in self.values.contiguous().view(torch.uint8).numpy()]

    @functools.cached_property
    def has_finite_floats(self) -> bool:
        return self.values.dtype == torch.float32 and bool(self.values.isfinite().all())

    def levels_of(self, values: Sequence[Any]) -> list[int]:
        """Finds a level for each channel that stands for its value, and keeps all through float32.
        Raises a ValueError if there is none."""
        return [row.index(value) for row, value in zip(self._floats, values, strict=True)]

    @functools.cached_property
    def _floats(self) -> list[list[float]]:
        floats = self.values.float()
        return floats.tolist() if torch.equal(floats.to(self.values.dtype), self.values) else []


@functools.cache
def plain_table(channels: int) -> Table:
    return Table(torch.arange(256, device="cpu").to(torch.uint8).repeat(channels, 1))


@functools.lru_cache(256)
def _picked(table: Table, picks: Ints) -> Table:
    is_plain = table is plain_table(len(table.values))
    return plain_table(len(picks)) if is_plain else Table(table.values[list(picks)])


class Stack(NamedTuple):
    """Pictures of one size, one after another: planar, or with each pixel's channels together.

    A resize of "values" comes after its table, so nothing more can be done to such a stack.
    """

    pictures: Sequence[Picture]
    tables: Sequence[Table]
    planar: bool

    def changed(self, change: Callable[[Picture], Picture]) -> "Stack":
        return Stack(list(map(change, self.pictures)), self.tables, self.planar)

    def picked(self, picks: Ints) -> "Stack":
        """Takes these channels."""
        own = [pictures.looked_up(picture, picks) for picture in self.pictures]
        return Stack(own, [_picked(table, picks) for table in self.tables], self.planar)

    def baked(self) -> "Stack":
        """Moves tables of bytes into the pictures."""
        picks = range(self.pictures[0].channels)
        plain = plain_table(len(picks))
        own = [
            picture if table is plain else pictures.looked_up(picture, picks, table.rows)
            for picture, table in zip(self.pictures, self.tables, strict=True)
        ]
        return Stack(own, [plain] * len(own), self.planar)


class Seen(NamedTuple):
    """What a view shows of a stack. `axes` has the axis of each dimension that is longer than 1."""

    stack: Stack
    axes: tuple[int | None, ...]
    is_whole: bool


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> Ints:
    """Gives strides under which the dimensions lie in that order, the outermost first."""
    strides, step = [0] * len(shape), 1
    for dimension in reversed(order):
        strides[dimension], step = step, step * max(shape[dimension], 1)
    return tuple(strides)


@functools.lru_cache(1024)
def _locate(sides: Ints, planar: bool, shape: Ints, strides: Ints, offset: int) -> Any:
    """Finds a view's axes, and its start and length on each, if it is a box of the stack."""
    steps = dense_strides(sides, _ORDERS[planar])
    unused = {steps[axis]: axis for axis in range(4) if sides[axis] > 1}
    starts = [offset // step % side for step, side in zip(steps, sides, strict=True)]
    lengths, axes = [1] * 4, []
    for length, stride in zip(shape, strides, strict=True):
        axes.append(axis := None if length == 1 else unused.pop(stride, -1))
        if axis is not None:
            if axis < 0 or not 0 < length <= sides[axis] - starts[axis]:
                return None
            lengths[axis] = length
    return tuple(axes), starts, tuple(lengths)


def _expanded(one: Seen | None, shape: Ints, at: int) -> Seen | None:
    """Repeats a view of one channel along a dimension, as a grey image is made to have three."""
    if one is None or CHANNEL in one.axes or shape[at] > 4:
        return None
    axes = *one.axes[:at], CHANNEL, *one.axes[at + 1 :]
    return Seen(one.stack.picked((0,) * shape[at]), axes, False)


def seen(stack: Stack, shape: Ints, strides: Ints, offset: int) -> Seen | None:
    if (first := stack.pictures[0]).op == "values":
        return None
    for at in range(len(shape)) if 0 in strides else ():
        if not strides[at] and shape[at] > 1:
            one = seen(stack, (*shape[:at], 1, *shape[at + 1 :]), strides, offset)
            return _expanded(one, shape, at)
    sides = len(stack.pictures), first.channels, *first.size
    if (place := _locate(sides, stack.planar, shape, strides, offset)) is None:
        return None
    axes, (image, channel, top, left), lengths = place
    if lengths == sides:
        return Seen(stack, axes, True)
    some = slice(image, image + lengths[IMAGE])
    own = [pictures.cropped(one, top, left, lengths[ROW:]) for one in stack.pictures[some]]
    stack = Stack(own, stack.tables[some], stack.planar)
    if lengths[CHANNEL] < first.channels:
        stack = stack.picked(tuple(range(channel, channel + lengths[CHANNEL])))
    return Seen(stack, axes, False)


@functools.lru_cache(1024)
def _layout(axes: Any, shape: Ints, order: Ints) -> tuple[bool, Ints] | None:
    """Tells whether a new tensor with its dimensions in that order is planar, and its strides.
    None if it is no stack."""
    lying = [axes[dimension] for dimension in order if axes[dimension] is not None]
    for planar, usual in _ORDERS.items():
        if lying == [axis for axis in usual if axis in lying]:
            return planar, dense_strides(shape, order)
    return None


@functools.lru_cache(1024)
def order_of(shape: Ints, strides: Ints, memory_format: Any = None) -> Ints:
    """Orders the dimensions of a copy, the outermost first."""
    dimensions = range(len(shape))
    if memory_format == torch.contiguous_format:
        return tuple(dimensions)
    if memory_format == torch.channels_last:
        return 0, 2, 3, 1
    moved = filter(strides.__getitem__, dimensions)  # one that is expanded keeps its place
    order = iter(sorted(moved, key=lambda at: (-strides[at], shape[at] == 1)))
    return tuple([next(order) if strides[at] else at for at in dimensions])


def suggested_order(shape: Ints, strides: Ints) -> Ints:
    """Orders the result of an op that keeps its input channels-last if that looks so to torch."""
    if len(shape) == 4 and (least := strides[1]):
        for dimension in (1, 3, 2, 0):
            if strides[dimension] < least or (dimension == 0 and least == strides[1]):
                break
            least = strides[dimension] * shape[dimension]
        else:
            return 0, 2, 3, 1
    return tuple(range(len(shape)))


class Levels(NamedTuple):
    """Stands for a lazy operand of an op on single values, by its place among those."""

    number: int


def _constant(value: Any, axes: Any, channels: int) -> Any:
    """Describes an operand by its value, for a cache. Raises if it differs from pixel to pixel."""
    if not hasattr(value, "tolist"):
        return repr(value)
    if len(shape := tuple(value.shape)) > len(axes):
        raise LookupError
    for length, axis in zip(shape[::-1], axes[::-1], strict=False):
        if length != 1 and (axis != CHANNEL or length != channels):
            raise LookupError
    return value.dtype, shape, repr(value.tolist())


_MOST_TABLES = 4096
_tables: dict[Any, Table] = {}


def by_table(op: Any, args: list[Any], kwargs: Any, operands: list[Seen]) -> list[Table] | None:
    """Runs an op on the tables of operands that all show the same pictures, if it can be."""
    stack, axes, _ = operands[0]
    channels = stack.pictures[0].channels
    for other in operands[1:]:
        own = other.stack.pictures
        if other.axes != axes or len(own) != len(stack.pictures):
            return None
        if not all(map(pictures.are_same, own, stack.pictures)):
            return None
    if COLUMN not in axes:
        return None
    try:
        given = [_constant(value, axes, channels) for value in (*args, *kwargs.values())]
    except LookupError:
        return None
    made = []
    for tables in zip(*[operand.stack.tables for operand in operands], strict=True):
        key = op, axes, tables, torch.get_default_dtype(), *kwargs, *given
        if (table := _tables.get(key)) is None:
            if len(_tables) >= _MOST_TABLES:
                _tables.clear()
            try:
                table = _tables[key] = _run_on_tables(op, args, kwargs, axes, tables)
            except (RuntimeError, IndexError) as error:  # perhaps at a level that the image lacks
                if is_from_handler(error):
                    raise
                return None
        made.append(table)
    return made


def _run_on_tables(op: Any, args: Any, kwargs: Any, axes: Any, tables: Any) -> Table:
    channels = len(tables[0].values)
    shape = tuple({CHANNEL: channels, COLUMN: 256}.get(axis, 1) for axis in axes)
    strides = tuple({CHANNEL: 256, COLUMN: 1}.get(axis, 256 * channels) for axis in axes)
    levels = [table.values.clone().as_strided(shape, strides) for table in tables]
    result = op(*[levels[one.number] if type(one) is Levels else one for one in args], **kwargs)
    values = laid_out(result, shape, strides).as_strided((channels, 256), (256, 1))
    plain = plain_table(channels)
    is_plain = values.dtype == torch.uint8 and torch.equal(values, plain.values)
    return plain if is_plain else Table(values)


class Made(NamedTuple):
    """A new tensor that is a stack."""

    stack: Stack
    shape: Ints
    strides: Ints


def as_new(stack: Stack, axes: Any, shape: Ints, order: Ints) -> Made | None:
    """Lays a stack out as a new tensor with its dimensions in that order, if it stays a stack."""
    found = _layout(axes, shape, order)
    return found and Made(Stack(stack.pictures, stack.tables, found[0]), shape, found[1])


def flipped(seen: Seen, shape: Ints, strides: Ints, dimensions: Sequence[int]) -> Made | None:
    stack, axes = seen.stack, [seen.axes[dimension] for dimension in dimensions]
    for axis in filter(None, axes):
        if axis == CHANNEL:
            stack = stack.picked(tuple(reversed(range(stack.pictures[0].channels))))
        else:
            stack = stack.changed(functools.partial(pictures.flipped, axis=axis - ROW))
    return None if IMAGE in axes else as_new(stack, seen.axes, shape, order_of(shape, strides))


def _holds_planes(seen: Seen) -> bool:
    """Tells whether a view is of bytes, and ends in rows and columns."""
    return seen.axes[-2:] == (ROW, COLUMN) and seen.stack.tables[0].values.dtype == torch.uint8


def padded(seen: Seen, shape: Ints, strides: Ints, sides: Ints, value: Any = 0) -> Made | None:
    if len(sides) != 4 or not (_holds_planes(seen) and value in range(256)):
        return None
    left, right, top, bottom = sides
    size = top + shape[-2] + bottom, left + shape[-1] + right
    if min(sides) < 0 or not pictures.fits(*size):
        return None
    fill = pictures.packed((int(value),) * 4)
    stack = seen.stack.baked().changed(lambda one: pictures.cropped(one, -top, -left, size, fill))
    return as_new(stack, seen.axes, (*shape[:-2], *size), suggested_order(shape, strides))


def may_resize(picture: Picture, size: Ints) -> bool:
    """torch's antialiased resize has faults of its own at a width of one."""
    return min(size) > 1 and pictures.fits(max(size[0], picture.size[0]), size[1])


def resized(
    filter: str, seen: Seen, shape: Ints, strides: Ints, size: Any, *options: Any
) -> Made | None:
    """Does torch's antialiased resize of bytes or of float32."""
    stack, first, size = seen.stack, seen.stack.pictures[0], tuple(size)
    if any(options) or len(shape) != 4 or seen.axes[2:] != (ROW, COLUMN):
        return None
    if not (first.channels % 2 and may_resize(first, size)):
        return None
    if _holds_planes(seen):
        stack = stack.baked().changed(lambda one: pictures.resized(one, "torch", size, filter))
    elif all(table.has_finite_floats for table in stack.tables) and probes.resizes_floats(filter):
        stack = stack.changed(lambda one: pictures.resized(one, "values", size, filter))
    else:
        return None
    return as_new(stack, seen.axes, (*shape[:2], *size), suggested_order(shape, strides))


def nearest(
    op: Any, seen: Seen, shape: Ints, strides: Ints, size: Any, *scales: Any
) -> Made | None:
    if len(shape) != 4 or seen.axes[2:] != (ROW, COLUMN):
        return None
    if min(size := tuple(size)) < 2 or not pictures.fits(*size):
        return None
    dtype = seen.stack.tables[0].values.dtype
    taken = exact.nearest_places(op, shape, strides, dtype, size, *scales)
    inputs = tuple(places.int().numpy().tobytes() for places in taken)
    stack = seen.stack.changed(lambda one: one.then(geometry.take, size=size, inputs=inputs))
    return as_new(stack, seen.axes, (*shape[:2], *size), suggested_order(shape, strides))


def stacked(views: list[Seen], shape: Ints) -> Made | None:
    """Stacks views of one shape and type along a new first dimension."""
    axes = views[0].axes
    if any(view.axes != axes for view in views):
        return None
    own = [picture for view in views for picture in view.stack.pictures]
    tables = [table for view in views for table in view.stack.tables]
    shape = (len(views), *shape)
    return as_new(Stack(own, tables, True), (None, *axes), shape, tuple(range(len(shape))))
