"""Turns an engine's batches into tensors of torch's own.

torch allocates them on the side stream that writes them, so the writes follow any earlier use of
the memory without a wait for the model's stream. They are handed over only once they are written,
since a prefetcher such as apex's or timm's reads them on a stream that nobody is told of.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import numpy as np
import torch

from warmpix.api.outputs import Allocator
from warmpix.api.tensors import Batch, Tensor
from warmpix.core.interrupts import Deferred
from warmpix.device import Device, Fence, Stream
from warmpix.device.base import ALIGNMENT, Ints, View
from warmpix.device.dtypes import name_of


class SideStreams(Allocator):
    """The streams on which loaders make tensors. Any thread may use them.

    The engine writes on `stream`. Copies that the caller waits for have another, which is idle.
    As the `out` of a call on `stream`, it has the batch written straight into a tensor.
    """

    def __init__(self, backend: Device) -> None:
        self._backend, self.device = backend, torch.device(backend.name)
        # Not torch's: they come from a pool, so one of them could also be capturing a graph.
        with Deferred(), backend.active():
            self.stream, self._for_copies = map(backend.lasting_stream, ("batches", "copies"))

    @contextmanager
    def _current(self, stream: Stream) -> Iterator[None]:
        """Makes `stream` torch's current one. Another thread may capture a graph meanwhile."""
        with Deferred(), self._backend.active():
            if self.device.type != "cuda":
                yield
                return
            with cast(Any, self._backend).context.current_in_torch():
                # By hand, since `torch.cuda.stream` looks for the current device several times.
                former = torch.cuda.current_stream(self.device.index)
                torch.cuda.set_stream(torch.cuda.ExternalStream(stream.ptr))
                try:
                    yield
                finally:
                    torch.cuda.set_stream(former)

    def current(self) -> AbstractContextManager[None]:
        """Has torch allocate and work on `stream`."""
        return self._current(self.stream)

    def empty(self, like: View) -> Any:
        """Allocates a tensor of that shape, type and layout, valid on `stream`."""
        shape, size = like.shape, like.dtype.itemsize
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        if like.channels_last:
            strides = [stride // size for stride in like.strides() or ()]
        dtype = getattr(torch, name_of(like.dtype))
        with self._current(self.stream):
            return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def allocate(self, like: View) -> View:
        tensor = self.empty(like)
        return like._replace(address=tensor.data_ptr(), owner=tensor)

    def outputs(self, batches: list[Batch]) -> list["Output"]:
        """Takes over batches that were made on `stream`."""
        with Deferred(), self._backend.active():
            made = list(map(self._tensors_of, batches))
            written = self.stream.record()
        return [Output(self, written, *own) for own in zip(made, batches, strict=True)]

    def _tensors_of(self, batch: Batch) -> Any:
        if batch.transform.ragged:  # slices would share one lifetime, and most not be aligned
            return list(map(self._copy_of, batch.split()))
        if not isinstance(tensor := batch.holder, torch.Tensor):
            return self._copy_of(batch)
        return tensor if tensor.shape[0] == batch.shape[0] else tensor[: batch.shape[0]]

    def _copy_of(self, part: Tensor) -> Any:
        tensor = self.empty(part._view(part._live()))
        if part.nbytes:
            self._backend.copy(tensor.data_ptr(), part._address, part.nbytes, self.stream)
        return tensor

    def wait(self, written: Fence) -> None:
        with Deferred(), self._backend.active():
            if not written.done():
                written.synchronize()  # guard: handed-over-written

    def copied(self, copy: Callable[[], Any]) -> Any:
        """Runs `copy`, which reads finished tensors, and blocks until its result is finished."""
        with self._current(self._for_copies):
            tensor = copy()
            self.wait(self._for_copies.record())
        return self.handed_over(tensor)

    def handed_over(self, tensor: Any) -> Any:
        """Tells torch that the current stream uses the tensor, as if it was allocated there."""
        if self.device.type == "cuda":
            current = torch.cuda.current_stream(self.device.index)
            if torch.cuda.get_allocator_backend() == "pluggable":  # such as RMM; it cannot be told
                tensor = tensor.clone()
                current.synchronize()
            else:
                tensor.record_stream(current)
        return tensor


class Output:
    """One view of a request. `made` has no row for the sources in `errors`.

    Its methods block until the images are written, and give tensors that are valid on any stream.
    It keeps their memory from being reused for as long as it lives.
    """

    def __init__(self, side: SideStreams, written: Fence, made: Any, batch: Batch) -> None:
        self._side, self._made, self._written = side, made, written
        self.results, self.errors = batch.lazy_results(), batch.errors
        self._given: set[int] = set()  # places that tensors have been handed out for
        self._tensors: list[Any] = []

    def _places(self, rows: Ints) -> Ints:
        return rows - np.searchsorted(sorted(self.errors), rows) if self.errors else rows

    def copied(self, copy: Callable[[], Any]) -> Any:
        """The tensor that `copy` makes of these images, and perhaps of other finished ones."""
        self._side.wait(self._written)
        return self._kept(self._side.copied(copy))

    def _kept(self, tensor: Any) -> Any:
        self._tensors.append(tensor)
        return tensor

    def _own(self, tensor: Any, places: Sequence[int]) -> Any:
        """Copies an image that is not aligned, or that the batch has twice."""
        shared = not self._given.isdisjoint(places)
        self._given.update(places)
        if shared or tensor.storage_offset() * tensor.itemsize % ALIGNMENT:
            return self.copied(tensor.clone)
        self._side.wait(self._written)
        return self._kept(self._side.handed_over(tensor))

    def image(self, row: int) -> Any:
        place = int(self._places(np.array(row)))
        return self._own(self._made[place], [place])

    def stack(self, rows: Ints | None = None) -> Any:
        """Stacks these sources' images, or all that have no error. A whole batch is not copied."""
        made = self._made
        if rows is None and not isinstance(made, list):
            return self._own(made, range(made.shape[0]))
        at = np.arange(len(made)) if rows is None else self._places(rows)
        if isinstance(made, list):
            return self.copied(lambda: torch.stack([made[place] for place in at.tolist()]))
        if np.array_equal(at, np.arange(len(made))):
            return self._own(made, range(len(made)))
        # By slices, since an index would have to be uploaded.
        runs = np.split(at, np.flatnonzero(np.diff(at) != 1) + 1)
        return self.copied(lambda: torch.cat([made[run[0] : run[-1] + 1] for run in runs]))
