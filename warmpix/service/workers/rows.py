"""Serves the workers' requests for one image each, on the batcher's thread and with no event loop.

That thread reads the rows from the workers' sockets, and writes their answers back.
"""

import logging
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from warmpix.api.results import Result
from warmpix.api.store import HostArray, Want
from warmpix.api.tensors import Lease, Tensor
from warmpix.device.base import Bytes
from warmpix.device.dtypes import name_of
from warmpix.engine.answers import Outcome, Room
from warmpix.errors import WarmpixError, as_resource_error
from warmpix.service.load import Ticket
from warmpix.service.local.batcher import Batch, Row
from warmpix.service.local.store import error_of
from warmpix.service.workers import packed
from warmpix.service.workers.arena import SegmentSlice
from warmpix.service.workers.calls import CallTarget, Reply
from warmpix.service.workers.channel import Channel, Loan
from warmpix.sources.keys import Key, Options

_READ_BYTES = 64 << 10

log = logging.getLogger("warmpix")

# A request's number, its packed answer or its error, and the memory of its array.
_Answer = tuple[int, Any, SegmentSlice | None]


class RowChannel(Channel):
    """The engine's end of a worker's channel for rows. Any thread may answer."""

    def __init__(
        self, line: socket.socket, side: socket.socket, uploads: Bytes, target: CallTarget
    ) -> None:
        super().__init__(side, uploads)
        self._line, self.target, self._pacer = line, target, target.store.pacer
        self._lock = threading.RLock()
        self._rows: list[Row] = []
        self._steps: bytes | None = None  # the latest row's
        self._asked: tuple[Options, Want]  # and those unpacked
        self._unsent = bytearray()  # what the socket had no room for
        # For each, the arguments of `Reply.delivery`, or the call that finishes it.
        self.waiting: dict[int, tuple[Any, ...] | Future[None]] = {}
        line.setblocking(False)
        self._pacer.watch(line, self._read)

    def _read(self) -> list[Row]:
        with self._lock:
            try:
                if self._unsent:
                    self._write(b"")
                if not (data := self._line.recv(_READ_BYTES)):
                    raise ConnectionResetError
                self.data_received(data)
            except BlockingIOError:
                pass
            except ConnectionError:  # the worker has ended
                self._close()
            except Exception:
                log.exception("cannot read a worker's requests, so it is to end")
                self._close()
            rows, self._rows = self._rows, []
        return rows

    def _close(self) -> None:
        for number in list(self.waiting):
            self.on_cancel(number)
        self._pacer.forget(self._line)
        self._line.close()
        self.connection_lost(None)

    def on_row(
        self, number: int, steps: bytes, source: Any, loan: Loan | None, key: bytes, sharing: Any
    ) -> None:
        """Takes a request, whose source is as `pack_sources` has left it."""
        self.waiting[number] = sharing
        if loan:
            try:
                source = self.borrow(*loan)[:source]
            except OSError as error:
                self.answer([(number, packed.pack_error(error), None)], 0)
                return
        elif type(source) is str:
            source = Key(source)
        if steps is not self._steps:  # within one pickle, they mostly are one object
            self._steps, self._asked = steps, packed.unpack_steps(steps)
        self._rows.append((_WorkersBatch, *self._asked, source, key, self, number))

    def on_cancel(self, number: int) -> None:
        if isinstance(finishing := self.waiting.pop(number, None), Future):
            finishing.cancel()

    def answer(self, answers: list[_Answer], started: float) -> None:
        """Sends the answers that are still waited for, as one message."""
        with self._lock:
            sent = []
            for number, answer, shared in answers:
                if self.waiting.pop(number, None) is not None:
                    try:
                        sent.append((number, answer, shared and self.lend(shared)))
                    except (OSError, WarmpixError) as error:
                        sent.append((number, packed.pack_error(error), None))
            if sent:
                self._write(self.frame([("on_answers", sent, started)]))

    def _write(self, data: bytes) -> None:
        unsent, was_behind = self._unsent, bool(self._unsent)
        unsent += data
        with suppress(OSError):  # it is full, or `_read` will find it broken
            del unsent[: self._line.send(unsent)]
        if bool(unsent) != was_behind:
            self._pacer.watch_for_room(self._line, not was_behind)

    def finish(
        self, number: int, result: Result, image: Tensor, want: Want, started: float
    ) -> None:
        """Has another thread transform or deliver an image that its batch has left undone."""

        def run(sharing: tuple[Any, ...]) -> None:
            reply = Reply(self.target)
            answer: _Answer
            try:
                delivery = reply.delivery(*sharing)
                if not (isinstance(image, Lease) and want.transform):
                    delivery.admit(image.nbytes)  # as its batch no longer counts it
                made = self.target.store.finish(result, image, want.transform, delivery)
                answer = number, packed.pack_answer(made), reply.shared
            except Exception as error:
                answer = number, packed.pack_error(error), None
            finally:
                reply.ticket.end()
            self.answer([answer], started)

        with self._lock:
            if isinstance(sharing := self.waiting.get(number), tuple):
                self.waiting[number] = self.target.store.threads.submit(run, sharing)


class _WorkersBatch(Batch):
    """Rows of any workers. Its answers count as in flight until they are sent, and then there."""

    def __init__(self, rows: list[Row]) -> None:
        super().__init__(rows)
        self._target: CallTarget = self.callers[0].target
        self._tickets: list[Ticket] = []
        self._placed: dict[int, SegmentSlice] = {}

    def admit_row(self, row: int, size: int) -> None:
        self._tickets.append(ticket := Ticket(self._target.load))
        ticket.take_answer(size)

    def admit(self, sizes: dict[int, int]) -> dict[int, WarmpixError]:
        """Admits them as one, unless the service is so full that some might be refused."""
        total = sum(sizes.values())
        if self._target.load.has_ample_room(total) and not super().admit({0: total}):
            return {}
        return super().admit(sizes)

    def place(self, sizes: dict[int, int]) -> list[Room | WarmpixError]:
        take, rooms = self._target.answers.take, list[Room | WarmpixError]()
        for row, size in sizes.items():
            try:
                shared = self._placed[row] = take(size)
                rooms.append((shared.memory, shared.address))
            except OSError as error:
                if (trouble := as_resource_error(error)) is None:
                    raise
                rooms.append(trouble)
        return rooms

    def _end_chunk(self) -> dict[int, SegmentSlice]:
        while self._tickets:
            self._tickets.pop().end()
        placed, self._placed = self._placed, {}
        return placed

    def report(self, outcomes: dict[int, Outcome]) -> None:
        placed, answers = self._end_chunk(), dict[RowChannel, list[_Answer]]()
        for row, (result, made) in outcomes.items():
            channel, number = self.callers[row], self.numbers[row]
            answer: Any
            if result.error is not None:
                answer = packed.pack_error(error_of(result))
            elif made is None or isinstance(made, HostArray):
                described = made and (made.shape, name_of(made.dtype))
                answer = [(str(result.key), *result[1:])], described, None
            else:
                try:
                    channel.finish(number, result, made, self.wants[row], self.started)
                    continue
                except RuntimeError as error:  # no thread is to be had
                    answer = packed.pack_error(error)
            answers.setdefault(channel, []).append((number, answer, placed.get(row)))
        for channel, own in answers.items():
            channel.answer(own, self.started)

    def fail(self, error: Exception) -> None:
        self._end_chunk()
        error = packed.pack_error(error)
        for channel, number in zip(self.callers, self.numbers, strict=True):
            if not isinstance(channel.waiting.get(number), Future):
                channel.answer([(number, error, None)], self.started)
