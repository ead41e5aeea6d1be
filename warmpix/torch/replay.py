"""Makes a recording's tensors on the device, and checks the first against the real libraries."""

import functools
import pickle
import warnings
from typing import Any, Self

import torch

from warmpix.core.images import bytes_of
from warmpix.engine.plans import PlanTask
from warmpix.engine.runtime import Runtime
from warmpix.frontends.recorder import nodes
from warmpix.frontends.recorder.lowering import Operand, Program
from warmpix.frontends.recorder.scope import on_host
from warmpix.frontends.recorder.tape import laid_out, mapped, op_named, play
from warmpix.frontends.recorder.tensors import with_class
from warmpix.pipeline.plan import FILE
from warmpix.sources.files import files_between
from warmpix.sources.table import Unchanging
from warmpix.torch.containers import replaced
from warmpix.torch.outputs import SideStreams
from warmpix.torch.recording import CHECKED, UNCHECKED, Recorder, Recording, Slot

_op_named = functools.cache(op_named)


def _pixels_of(file: Any) -> bytes:
    with on_host():
        return nodes.bytes_of(nodes.decoded(file))


def _have_same_bits(first: Any, second: Any) -> bool:
    """Any NaN equals any other."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return bool(
        torch.equal(first, second) or ((first == second) | (first.isnan() & second.isnan())).all()
    )


class Replay:
    """`task`, and then `finish`, may run on any thread. They queue work on the side stream."""

    def __init__(self, recording: Recording, side: SideStreams) -> None:
        assert recording.program is not None
        self._recording, self._side = recording, side
        self._program: Program = recording.program
        self._registers: dict[int, Any] = {}
        self._tensors: list[Any] = []

    @property
    def decoded_bytes(self) -> int:
        rows = self._program.plan.rows
        sizes = dict(zip(rows[:, FILE].tolist(), bytes_of(rows).tolist(), strict=True))
        return int(sum(sizes.values()) - sizes.get(-1, 0))

    def task(self) -> PlanTask:
        assert self._recording.segment is not None
        whole, bounds = self._recording.segment.map(read_only=True).data, self._program.bounds
        files = Unchanging(files_between(whole, bounds))
        opener = functools.partial(self._open_memory, whole[: bounds[0]])
        return PlanTask(self._program.plan, files, self._side.stream, opener, _pixels_of)

    def _open_memory(self, data: memoryview, runtime: Runtime) -> tuple[int, list[int]]:
        side, outputs = self._side, self._program.outputs
        with side.current():
            self._data = torch.empty(len(data), dtype=torch.uint8, device=side.device)
            for number, numel, dtype, *_ in outputs:
                self._registers[number] = self._data.new_empty(numel, dtype=dtype)
        if data:
            runtime.transfers.upload(self._data.data_ptr(), len(data), [0], [data], side.stream)
        return self._data.data_ptr(), [self._registers[one.number].data_ptr() for one in outputs]

    def finish(self, _: None = None) -> Self:
        """Runs the tail. A register is given up after its last use."""
        program, registers, side = self._program, self._registers, self._side
        given = {register.number: register for register in program.given}

        def tensor_of(operand: Operand) -> Any:
            if (number := operand.register) not in registers:
                _, numel, dtype, offset, fill = given[number]
                if offset is None:
                    registers[number] = self._data.new_full((numel,), fill, dtype=dtype)
                else:  # a copy, as views count from the start of their memory
                    registers[number] = (
                        self._data[offset:][: numel * dtype.itemsize].view(dtype).clone()
                    )
            return registers[number].as_strided(*operand[1:])

        with side.current(), torch.no_grad():
            for op, args, kwargs, made, spent in program.tail:
                kwargs = kwargs and mapped(kwargs, Operand, tensor_of)
                result = _op_named(op)(*mapped(args, Operand, tensor_of), **kwargs)
                if made:
                    registers[made.register] = laid_out(result, made.shape, made.strides)
                for number in spent:
                    del registers[number]
            self._tensors = list(map(tensor_of, program.results))
            self._written = side.stream.record()
        registers.clear()
        del self._data
        return self

    def _by_libraries(self) -> list[Any]:
        assert self._recording.calls is not None
        calls, results = pickle.loads(self._recording.calls)
        play(calls)
        return [result.real() for result in results]

    def batch(self, recorder: Recorder) -> Any:
        """Blocks until the tensors are finished, and gives the batch. They are valid on any
        stream for as long as the replay lives."""
        side, tensors = self._side, self._tensors
        side.wait(self._written)
        if self._recording.calls and recorder.state != CHECKED:
            expected = self._by_libraries()
            is_first = recorder.state == UNCHECKED
            if is_first and all(map(_have_same_bits, expected, [one.cpu() for one in tensors])):
                recorder.trust()
            else:
                if is_first:
                    warnings.warn(
                        "the device's first batch differs from what Pillow and torch make, so "
                        "the images are left to them. Please report this",
                        RuntimeWarning,
                        stacklevel=2,
                    )
                    recorder.stop()
                tensors = [side.copied(functools.partial(one.to, side.device)) for one in expected]
                self._tensors = tensors
        tensors = list(map(side.handed_over, tensors))
        return replaced(
            self._recording.batch,
            Slot,
            lambda slot: with_class(tensors[slot.number], slot.kind, slot.attributes),
        )
