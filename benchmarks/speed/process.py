"""Starts a contender's process, sends it requests, and ends it."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class ContenderError(Exception):
    pass


class AbsentError(ContenderError):
    """A peer, or torch, is not installed."""


class Process:
    def __init__(self, timeout, *start_arguments):
        self._timeout = timeout
        self._connection, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.speed.worker", str(theirs.fileno())],
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._thread = ThreadPoolExecutor(1)
        self._ended = None  # why no more requests can be answered
        self.broken = False  # a CUDA error outlasts the work that met it
        self.started = self.ask("start", *start_arguments)

    def ask(self, request, *arguments):
        """A future for the answer. Requests run in order, each within the timeout."""
        return self._thread.submit(self._exchange, request, arguments)

    def _exchange(self, request, arguments):
        if self._ended:
            raise self._ended
        try:
            self._connection.send((self._timeout, request, arguments))
            if not self._connection.poll(self._timeout):
                raise self._end(f"`{request}` took more than {self._timeout:g} s")
            outcome, answer = self._connection.recv()
        except (EOFError, OSError):
            raise self._end(f"its process died in `{request}`") from None
        if outcome == "done":
            return answer
        self.broken |= outcome == "broken"
        error = (AbsentError if outcome == "absent" else ContenderError)(answer)
        if request == "start":
            self._ended = error
        raise error

    def _end(self, reason):
        self._kill()
        self._ended, self.broken = ContenderError(reason), True
        return self._ended

    def _kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)

    def stop(self):
        self._kill()
        self._thread.shutdown(cancel_futures=True)
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(self._timeout)
