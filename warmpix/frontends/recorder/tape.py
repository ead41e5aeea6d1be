"""The tape: what has been done to lazy tensors' memory, in the order in which it was done.

Views and writes in place mean what they do in torch, since calls are replayed in that order. A call
follows those that wrote what it reads, and those that read what it overwrites. So only what is
needed is replayed, and a call lives only as long as something that needs it.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from warmpix.frontends.recorder.scope import on_host, thread

_PLAIN = int, float, bool
_OLDEST = 4  # a call's age, beyond which the host catches up
_READERS_PER_SWEEP = 64
_serials = itertools.count()


class Cell:
    """Memory, with the values that the calls replayed so far have left in it.

    It has none before the call that makes it. One that no call makes is full of `fill` until then.
    """

    __slots__ = ("dtype", "fill", "numel", "values")

    def __init__(self, numel: int, dtype: Any, values: Any = None, fill: Any = 0) -> None:
        self.numel, self.dtype, self.values, self.fill = numel, dtype, values, fill


class Ref(NamedTuple):
    """A tensor in a call, and the call that wrote to its memory last."""

    cell: Cell
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    writer: "Call | None" = None

    def real(self) -> Any:
        if (cell := self.cell).values is None:
            cell.values = torch.full((cell.numel,), cell.fill, dtype=cell.dtype, device="cpu")
        return cell.values.as_strided(self.shape, self.strides, self.offset)


def mapped(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Changes each `kind` in an op's arguments or results."""
    if type(value) is tuple or type(value) is list:
        return type(value)(
            [one if type(one) in _PLAIN else mapped(one, kind, change) for one in value]
        )
    if type(value) is dict:
        return {name: mapped(member, kind, change) for name, member in value.items()}
    return change(value) if isinstance(value, kind) else value


def op_named(name: str) -> Any:
    """Finds an op of torch's by a name such as aten.add.Tensor."""
    space, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, space), packet), overload)


def laid_out(tensor: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """Gives a new tensor the strides that were promised for it."""
    is_as_promised = tensor.stride() == strides or all(
        length < 2 or own == promised
        for length, own, promised in zip(shape, tensor.stride(), strides, strict=True)
    )
    if is_as_promised and not tensor.storage_offset():
        return tensor
    return tensor.new_empty_strided(shape, strides).copy_(tensor)


class Call:
    """One op, with Refs for its tensors.

    made: the tensor that it makes, unless it writes to an argument.
    stack: the pictures that the memory which it makes or writes then holds, if that is all.
    age: how many earlier scopes added to the calls that lead to it. A tensor that each batch
    changes, such as a running sum, would otherwise keep all batches.
    """

    __slots__ = (
        *("__weakref__", "age", "args", "before", "is_done", "kwargs"),
        *("made", "op", "scope", "serial", "stack"),
    )

    def __init__(
        self, op: Any, args: Any, kwargs: Any, before: list["Call"], made: Ref | None, stack: Any
    ) -> None:
        self.op, self.args, self.kwargs, self.before = op, args, kwargs, before
        self.made, self.stack, self.serial, self.is_done = made, stack, next(_serials), False
        self.scope, self.age = thread.scopes, 0
        for call in before:
            self.age = max(self.age, 0 if call.is_done else call.age + (call.scope != self.scope))
        if self.age > _OLDEST:
            self.age = 0
            play(before, "a tensor that many batches change")

    def __getstate__(self) -> tuple[Any, ...]:
        """Pickles what `play` needs."""
        op = str(self.op) if isinstance(self.op, torch._ops.OpOverload) else self.op
        return op, self.args, self.kwargs, self.before, self.made, self.serial, self.is_done

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        op, self.args, self.kwargs, self.before, self.made, self.serial, self.is_done = state
        self.op, self.stack = op_named(op) if isinstance(op, str) else op, None

    def _run(self) -> None:
        result = self.op(*mapped(self.args, Ref, Ref.real), **mapped(self.kwargs, Ref, Ref.real))
        if made := self.made:
            made.cell.values = laid_out(result, made.shape, made.strides)
        self.is_done, self.args, self.kwargs, self.before, self.made = True, (), {}, [], None


def pending(lasts: Iterable[Call | None]) -> list[Call]:
    """Lists in order these calls and all that they follow, but for those that are replayed."""
    found: dict[int, Call] = {}
    coming = list(lasts)
    while coming:
        if (call := coming.pop()) and not call.is_done and call.serial not in found:
            found[call.serial] = call
            coming += call.before
    return [found[serial] for serial in sorted(found)]


def play(lasts: Iterable[Call | None], cause: str = "") -> None:
    """Has torch replay on the host all that is pending up to these calls.

    It makes ordinary tensors, and may write to inference tensors, whichever mode the thread is in.
    """
    if not (calls := pending(lasts)[::-1]):
        return
    with on_host(cause), torch.inference_mode(False), torch._C._AutoDispatchBelowADInplaceOrView():
        while calls:
            if not (call := calls.pop()).is_done:  # an image that a call needs may play some
                call._run()


class Storage:
    """The memory that a lazy tensor shares with its views.

    writer: the latest call that wrote to it.
    stack: the pictures that it holds, if that is all.
    is_image: whether it comes from an image, rather than being a canvas that may get one.
    is_exposed: whether real tensors or arrays share it, so that it may change unseen.
    watchers: functions that are given it once, when it has been written to or exposed.
    """

    __slots__ = ("_readers", "cell", "is_exposed", "is_image", "stack", "watchers", "writer")

    def __init__(self, cell: Cell, is_image: bool) -> None:
        self.cell, self.is_image, self.is_exposed = cell, is_image, False
        self._readers: list[weakref.ref[Call]] = []
        self.writer: Call | None = None
        self.stack: Any = None
        self.watchers: tuple[Callable[[Storage], None], ...] = ()

    @property
    def is_lazy(self) -> bool:
        return self.stack is not None or not (self.writer is None or self.writer.is_done)

    def users(self) -> list[Call]:
        """Lists the calls that a write must follow: its writer, and the living readers since."""
        return list(filter(None, [self.writer, *[reader() for reader in self._readers]]))

    def read_by(self, call: Call) -> None:
        self._readers.append(weakref.ref(call))
        if not len(self._readers) % _READERS_PER_SWEEP:
            self._readers = [reader for reader in self._readers if reader()]

    def written_by(self, call: Call | None) -> None:
        """Notes a recorded write, or with None, one that is made on the host."""
        self.writer, self._readers = call, []
        self.stack = call and call.stack
        watchers, self.watchers = self.watchers, ()
        for watcher in watchers:
            watcher(self)
