"""This process's end of a Pillow worker. child.py has the other, and their messages."""

import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from warmpix.codecs.limits import Limits
from warmpix.codecs.pillow.launcher import own_launcher
from warmpix.core.segments import Segment, send_segment
from warmpix.errors import (
    ClosedError,
    CorruptImageError,
    ResourceError,
    TooLargeError,
    as_resource_error,
    without_traceback,
)
from warmpix.sources.keys import Options

LONGEST_MESSAGE = 1 << 16
KEPT_SEGMENTS = 2  # of a worker, which fills one while the other is uploaded
LARGEST_KEPT_SEGMENT = 32 << 20
ALPHA_DROPPED, HIGH_BYTE_ONLY = "alpha_dropped", "high_byte_only"  # two of the losses

_HEAD_BYTES = 1 << 20  # of a file that is copied with the GIL held
_CHECKS = 16  # of a silent process's CPU time, in each timeout
_LEAST_PATIENCE = 1  # seconds; on a busy host, a sound process may stand still for less


class PillowJob(NamedTuple):
    size: int  # of the file, which is in the segment
    options: Options | None = None  # None asks only for a JPEG's orientation
    limits: Limits | None = None
    unasked_pixels: int = 0  # that may be decoded without asking


class Decoded(NamedTuple):
    shape: tuple[int, int, int]
    pixels: memoryview
    losses: tuple[str, ...]
    original: tuple[int, int]  # the height and width before `store_size`
    mode: str = "RGB"


class Worker:
    """A Pillow process, started on first use and again if it is lost. For one thread at a time."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._patience = timeout, max(timeout, _LEAST_PATIENCE)
        self._socket: socket.socket | None = None
        self._cleanup = ExitStack()
        self._killing = threading.Lock()
        self.pid = 0
        self._retired = False
        self._segments: list[tuple[Segment, memoryview]] = []  # each with its start, mapped

    @contextmanager
    def segment_with(self, data: bytes) -> Iterator[Segment]:
        """Lends a segment that carries a file to the process, and then its pixels back.

        The scope may last while another thread has the worker.
        """
        try:
            segment, head = self._segments.pop()
        except IndexError:
            segment, head = Segment.new("warmpix-pillow"), memoryview(bytearray())
        try:
            if len(data) <= len(head):  # with no system call, after which it would wait for the GIL
                head[: len(data)] = data
            else:
                segment.write([data])
            yield segment
        finally:
            size = segment.size
            if size > LARGEST_KEPT_SEGMENT or len(self._segments) >= KEPT_SEGMENTS:
                segment.close()
            else:
                if len(head) < min(size, _HEAD_BYTES):
                    with suppress(OSError):
                        head = segment.map().data[:_HEAD_BYTES]
                self._segments.append((segment, head))

    def ask(
        self, job: PillowJob, segment: Segment, admit: Callable[[int], None]
    ) -> tuple[Any, ...]:
        """Runs a job, and blocks until its answer. Bad input raises a SourceError.

        `admit` is given a large image's pixels before their memory is taken, and may block.
        """
        try:
            self._send(job, segment)
            while isinstance(answer := self._receive(), int):
                admit(answer)
                self._send(None, segment)
        except BaseException:
            self.close()
            raise
        if isinstance(answer, Exception):
            raise without_traceback(answer)  # or a cycle through this frame would keep the file
        return tuple(answer)

    def _send(self, job: PillowJob | None, segment: Segment) -> None:
        """Sends a job, starting the process if need be. None lets the last job go on."""
        message = pickle.dumps(job), segment if job else None
        if self._socket is not None:
            with suppress(ConnectionError):
                send_segment(self._socket, *message)
                return
        if job:  # there is no process yet, or it has died while idle
            self.close()
            send_segment(self._start(), *message)

    def _cpu_seconds(self) -> float:
        """The CPU time that the process has used, or zero once it is gone."""
        try:
            return time.clock_gettime(~self.pid << 3 | 2)  # the id that clock_getcpuclockid gives
        except OSError:
            return 0

    def _await_message(self) -> bytes:
        """Blocks until the process answers, has worked for the timeout, or stands still.

        Time is counted in checks, so that a pause of this process too counts for nothing.
        """
        assert self._socket is not None
        start = last = self._cpu_seconds()
        checks = moved = 0
        while True:
            with suppress(TimeoutError):
                return self._socket.recv(LONGEST_MESSAGE)
            checks += 1
            if (now := self._cpu_seconds()) != last:
                last, moved = now, checks
            # Threads may use up the CPU time sooner than the clock's.
            if now - start >= self._timeout and checks >= _CHECKS:
                raise TooLargeError(
                    f"decoding takes longer than pillow_timeout, {self._timeout:g} seconds"
                )
            if (checks - moved) / _CHECKS * self._timeout >= self._patience:
                raise ResourceError(
                    f"a process of Pillow's stood still for {self._patience:g} seconds; "
                    "check whether something stops or freezes processes"
                )

    def _receive(self) -> Any:
        try:
            message = self._await_message()
        except ConnectionError:
            message = b""
        if message:
            return pickle.loads(message)
        if self._crash_log.size:  # a killed worker leaves it empty
            raise CorruptImageError("Pillow crashed on the file")
        raise ResourceError(
            "a process of Pillow's was killed, most likely for want of memory; "
            "lower max_pixels_in_flight, or give it more memory"
        )

    def _start(self) -> socket.socket:
        try:
            with suppress(TimeoutError, EOFError, ConnectionError):  # a lost launcher is replaced
                return self._fork()
            return self._fork()
        except (OSError, EOFError) as error:
            raise as_resource_error(error) or ResourceError(
                f"no process could be started for Pillow with {sys.executable!r} ({error!r}); "
                "check the limits on processes and memory, and the standard error"
            ) from None

    def _fork(self) -> socket.socket:
        self._check_not_retired()
        with ExitStack() as cleanup:
            self._crash_log = cleanup.enter_context(Segment.new("warmpix-crash"))
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            cleanup.enter_context(ours)
            with theirs:
                launcher = own_launcher()
                launcher.request_worker([theirs.fileno(), self._crash_log.descriptor])
            with launcher.answering(self._patience) as seconds:
                ours.settimeout(seconds)
                self.pid = pickle.loads(ours.recv(LONGEST_MESSAGE))
            ours.settimeout(self._timeout / _CHECKS)
            with self._killing:
                self._check_not_retired()  # or `retire` would have missed this process
                self._socket, self._cleanup = ours, cleanup.pop_all()
            return ours

    def _check_not_retired(self) -> None:
        if self._retired:
            raise ClosedError("the engine is closed")

    def retire(self) -> None:
        """Fails the job in progress, and all later ones. Any thread may call this."""
        self._retired = True
        self.kill()

    def kill(self) -> None:
        """Ends the process, whatever it is doing. Any thread may call this."""
        with self._killing:
            if self._socket is not None:
                hang_up = select.poll()
                hang_up.register(self._socket, 0)
                if not hang_up.poll(0):  # else it has ended, and its id may be another's
                    with suppress(ProcessLookupError):
                        os.kill(self.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        with self._killing:
            self._socket = None
            self._cleanup.close()
        with suppress(IndexError):
            while True:
                self._segments.pop()[0].close()
