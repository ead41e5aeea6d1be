"""Turns lazy tensors into a program for the device: a plan for their pictures, and a tail of
torch's ops for the rest."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from warmpix.core.images import MODES
from warmpix.device.base import aligned
from warmpix.frontends.recorder import exact
from warmpix.frontends.recorder.pictures import Picture
from warmpix.frontends.recorder.stacks import Table, plain_table
from warmpix.frontends.recorder.tape import Call, Ref, mapped
from warmpix.ops import geometry
from warmpix.ops.convert import Conversion
from warmpix.ops.op import PADDINGS, PixelOp
from warmpix.pipeline import plan
from warmpix.pipeline.plan import DATA, OUTPUTS, RESIZES, SCRATCH, SPACE, Plan

_MODES = {1: MODES.index("L"), 2: MODES.index("LA"), 3: MODES.index("RGB"), 4: MODES.index("RGBA")}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_EDGE, _ZEROS = PADDINGS.index("edge"), (0,) * 8
# A row's turns: after each resize, its flips and crops come first, and the crop before the next
# comes last. So they lie beside the resize in the table, and are fused with it.
_PHASE = 1 << 12


class Operand(NamedTuple):
    """A tensor in the tail, as a view of a register."""

    register: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Instruction(NamedTuple):
    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    made: Operand | None
    spent: list[int]  # the registers that nothing needs after it


class Register(NamedTuple):
    """Memory that the tail begins with: an output of the plan, or data, or else full of `fill`."""

    number: int
    numel: int
    dtype: Any
    offset: int | None = None  # in the data
    fill: Any = None


class Program(NamedTuple):
    """Its data is followed by its files. Each of those ends at one of `bounds`."""

    plan: Plan
    outputs: list[Register]
    given: list[Register]
    tail: list[Instruction]
    results: list[Operand]
    bounds: list[int]


class _Data:
    """The bytes that go to the device beside the files."""

    def __init__(self) -> None:
        self.parts: list[Any] = []
        self.size = 0
        self._offsets: dict[Any, int] = {}

    def add(self, data: Any) -> int:
        key = data if isinstance(data, bytes) and len(data) <= 1024 else id(data)
        if key not in self._offsets:
            self._offsets[key], padding = self.size, -len(data) % 16
            self.parts += data, bytes(padding)
            self.size += len(data) + padding
        return self._offsets[key]


class _Planner:
    """Cuts pictures into rows. One that several need, or that an op reads, is kept in scratch."""

    def __init__(self, data: _Data, wanted: list[Picture]) -> None:
        self._data, self._scratch = data, 0
        self._rows: list[tuple[int, ...]] = []
        self._steps: list[tuple[float, ...]] = []
        self._conversions: dict[tuple[Table, bool], int] = {}
        self.files: dict[Picture, int] = {}
        self._kept: dict[Picture, tuple[int, int]] = {}  # its place, and the level that may read it
        self._shared = set[Picture]()
        seen, coming = set[Picture](), wanted[:]
        while coming:
            if (picture := coming.pop()) in seen:
                self._shared.add(picture)
            elif type(picture.source) is Picture:
                seen.add(picture)
                coming += picture.source, *[one for one in picture.inputs if type(one) is Picture]

    def _place(self, picture: Picture) -> tuple[int, int]:
        if picture.op == "pixels":
            return DATA * SPACE + self._data.add(picture.source), 1
        if picture not in self._kept:
            place = SCRATCH * SPACE + self._scratch
            self._scratch += aligned(picture.size[0] * picture.size[1] * picture.channels)
            level = self._add_row(picture, place, plain_table(picture.channels), False, True)
            self._kept[picture] = place, level + 1
        return self._kept[picture]

    def add(self, picture: Picture, target: int, table: Table, planar: bool) -> None:
        self._add_row(picture, target, table, planar, False)

    def _add_row(self, last: Picture, target: int, table: Table, planar: bool, keeps: bool) -> int:
        """Returns the row's level. Those of level 0 read nothing but a file and data."""
        chain, first = list[Picture](), last
        while type(first.source) is Picture and (
            first not in self._shared or (keeps and not chain)
        ):
            chain.append(first)
            first = first.source
        chain.reverse()
        inputs, level = [], 0
        for picture in chain:
            places = [0, 0]
            for at, one in enumerate(picture.inputs):
                if isinstance(one, Picture):
                    places[at], needed = self._place(one)
                    level = max(level, needed)
                elif one is not None:
                    places[at] = DATA * SPACE + self._data.add(one)
            inputs.append(places)
        file, source, size = -1, 0, first.size
        if first.op == "file" and not level:
            file = self.files.setdefault(first, len(self.files))
        elif first.op == "colour":
            source, size, level = DATA * SPACE + self._data.add(first.source), (1, 1), level or 1
            chain.insert(0, Picture(geometry.crop, None, first.size, first.channels, (0, 0), _EDGE))
            inputs.insert(0, [0, 0])
        else:
            source, needed = self._place(first)
            level = max(level, needed)
        self._steps += _steps_of(len(self._rows), chain, inputs)
        conversion = self._conversions.setdefault((table, planar), len(self._conversions))
        self._rows.append((source, *size, _MODES[first.channels], file, level, target, conversion))
        return level

    def finish(self) -> Plan:
        steps = np.array(self._steps, np.float64).reshape(-1, plan.VALUES.stop)
        steps = steps[np.lexsort(steps[:, [plan.ROW, plan.KIND, plan.TURN]].T)]
        rows = np.array(self._rows, np.int64).reshape(-1, plan.CONVERSION + 1)
        return Plan(rows, steps, [_conversion(*one) for one in self._conversions], self._scratch)


def _steps_of(row: int, chain: list[Picture], inputs: list[list[int]]) -> Iterator[tuple[Any, ...]]:
    turn = 0
    for at, (picture, places) in enumerate(zip(chain, inputs, strict=True)):
        op, last_turn = picture.op, turn // _PHASE * _PHASE + _PHASE - 1
        if not isinstance(op, PixelOp):
            turn = last_turn
        elif op is geometry.crop and at + 1 < len(chain) and type(chain[at + 1].op) is str:
            turn = last_turn - 1
        elif op is not geometry.crop:
            turn = max(turn, last_turn - _PHASE + (2 if op is geometry.flip else 3))
        kind = op.kind if isinstance(op, PixelOp) else RESIZES[op]
        described = row, turn, kind, picture.variant, _MODES[picture.channels], picture.fill
        yield (*described, *picture.size, *places, *(picture.values + _ZEROS)[:8])
        turn += 1


def _conversion(table: Table, planar: bool) -> Conversion:
    values = table.values.contiguous().view(_BITS[table.values.itemsize]).numpy()
    values = values.view(f"u{values.itemsize}")
    return Conversion(values, np.zeros(len(values), values.dtype), len(values), planar)


def _refs_in(call: Call) -> list[Ref]:
    refs: list[Ref] = []
    mapped((call.args, call.kwargs), Ref, refs.append)
    return refs


def _is_in_tail(call: Call | None) -> bool:
    return call is not None and call.stack is None and not call.is_done


def _tail_of(results: list[Ref]) -> list[Call]:
    """Lists in order the calls that results need, back to pictures and to real values."""
    found: dict[int, Call] = {}
    coming: list[Any] = [ref.writer for ref in results]
    while coming:
        if _is_in_tail(call := coming.pop()) and call.serial not in found:
            found[call.serial] = call
            coming += [ref.writer for ref in _refs_in(call)]
    return [found[serial] for serial in sorted(found)]


class _Registers:
    """Gives each content of a cell a register. A write in place keeps that of its tensor."""

    def __init__(self, data: _Data) -> None:
        self._data, self._count = data, 0
        self.numbers: dict[Any, int] = {}  # by the call that wrote it, or else by the cell
        self.stacks: list[tuple[Register, Any]] = []
        self.given: list[Register] = []
        self.turn = 0  # in the tail
        self.last_uses: dict[int, int] = {}

    def new(self, key: Any) -> int:
        self.numbers[key], self._count = self._count, self._count + 1
        return self._count - 1

    def operand(self, ref: Ref) -> Operand:
        cell, writer = ref.cell, ref.writer
        key = writer if writer and (writer.stack or not writer.is_done) else cell
        if key not in self.numbers:
            register = Register(self.new(key), cell.numel, cell.dtype)
            if writer and writer.stack:
                self.stacks.append((register, writer.stack))
            elif cell.values is None:
                self.given.append(register._replace(fill=cell.fill))
            else:
                flat = cell.values.detach().as_strided((cell.numel,), (1,), 0).view(torch.uint8)
                self.given.append(register._replace(offset=self._data.add(flat.numpy().data)))
        self.last_uses[self.numbers[key]] = self.turn
        return Operand(self.numbers[key], *ref[1:4])


def lowered(results: list[Ref]) -> tuple[Program, list[Any]]:
    """Makes the program of these tensors. Also returns the parts of its data, and its files."""
    data, tail = _Data(), []
    registers = _Registers(data)
    for registers.turn, call in enumerate(_tail_of(results)):
        args, kwargs = mapped((call.args, call.kwargs), Ref, registers.operand)
        made = call.made and Operand(registers.new(call), *call.made[1:4])
        if made is None:
            target: Any = exact.traits_of(call.op).target
            registers.numbers[call] = (kwargs if type(target) is str else args)[target].register
        tail.append(Instruction(str(call.op), args, kwargs, made, []))
    operands = list(map(registers.operand, results))
    kept = {operand.register for operand in operands}
    for number, turn in registers.last_uses.items():
        if number not in kept:
            tail[turn].spent.append(number)
    planner = _Planner(data, [one for _, stack in registers.stacks for one in stack.pictures])
    for space, (register, stack) in enumerate(registers.stacks, OUTPUTS):
        each = register.numel // len(stack.pictures) * register.dtype.itemsize
        for at, (picture, table) in enumerate(zip(stack.pictures, stack.tables, strict=True)):
            planner.add(picture, space * SPACE + at * each, table, stack.planar)
    files = [picture.source for picture in planner.files]
    bounds = np.cumsum([data.size, *map(len, files)]).tolist()
    outputs = [register for register, _ in registers.stacks]
    program = Program(planner.finish(), outputs, registers.given, tail, operands, bounds)
    return program, [*data.parts, *files]
