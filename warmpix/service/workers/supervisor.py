"""The engine's process under `--workers`: it starts, replaces and stops them."""

import asyncio
import logging
import os
import pickle
import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import uvloop
from prometheus_client import Metric

from warmpix.core.processes import python_command
from warmpix.core.segments import Segment
from warmpix.errors import NotReadyError
from warmpix.service.load import Load
from warmpix.service.local.store import LocalStore
from warmpix.service.metrics import collect_own, families_of, summed
from warmpix.service.server.deadline import STOP_SIGNALS, Deadline
from warmpix.service.workers.arena import Arena
from warmpix.service.workers.calls import CallTarget, EngineChannel
from warmpix.service.workers.liveness import until_frozen
from warmpix.service.workers.rows import RowChannel
from warmpix.service.workers.worker import Descriptors, Orders
from warmpix.settings import ServiceSettings

_PROGRAM = "from warmpix.service.workers.worker import main\nmain()"
# These take memory only as far as they have been used, and then keep it: fresh pages are slow.
_UPLOAD_BYTES = 64 << 20  # each worker's arena
_LARGE_ANSWER_BYTES = 512 << 20  # behind the page-locked front of the answers' arena
_RETRY_SECONDS = 1  # after a worker that never got ready
_REPORT_PATIENCE = 1  # seconds that a scrape waits for a worker
_EXIT_SECONDS = 1  # that a worker has after the drain

log = logging.getLogger("warmpix")


def _families_in(report: bytes | None) -> list[Metric]:
    """A report's metrics, without `process_*`, which cannot be added to the engine's."""
    families: list[Metric] = pickle.loads(report) if report else []
    return [family for family in families if not family.name.startswith("process_")]


class _Supervisor:
    def __init__(
        self,
        store: LocalStore,
        settings: ServiceSettings,
        count: int,
        listener: socket.socket,
        answers: Arena,
    ) -> None:
        self._store, self._settings, self._listener = store, settings, listener
        self._count, self._answers = count, answers
        self._load_table = Segment.new("warmpix-load", Load.table_bytes(count + 1))
        self._load = Load.of(store.settings, settings, self._load_table.map().data, count)
        overrides = {"stats": self._stats, "metrics": self._metrics}
        self._backend = CallTarget(store, self._load, answers, overrides)
        self._processes: dict[int, subprocess.Popen[bytes]] = {}  # by worker index
        self._ready: dict[int, EngineChannel] = {}
        self._retired: list[Metric] = []  # of workers that have ended, so that no counter falls
        self._restarts = 0
        self._stopping, self._changed = asyncio.Event(), asyncio.Event()
        self._failure = ""  # of the last worker that never got ready

    def _counts(self) -> dict[str, int]:
        return {"workers_up": len(self._ready), "worker_restarts": self._restarts}

    async def _stats(self) -> dict[str, Any]:
        return await self._store.stats() | self._counts()

    async def _metrics(self) -> list[Metric]:
        asked = list(self._ready.values())
        for channel in asked:
            channel.reported.clear()
            channel.send("report")
        with suppress(TimeoutError):  # a frozen worker's last report will do
            async with asyncio.timeout(_REPORT_PATIENCE):
                for channel in asked:
                    await channel.reported.wait()
        theirs = [family for one in self._ready.values() for family in _families_in(one.report)]
        own = summed([*collect_own(), *self._retired, *theirs])
        return await self._store.metrics(own + families_of(self._load.stats() | self._counts()))

    async def _start(self, index: int) -> EngineChannel:
        """Starts a worker, in a session of its own: a terminal's Ctrl-C must come through us."""
        with ExitStack() as theirs, ExitStack() as ours:
            pairs = []
            for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET) * 2:
                own, other = socket.socketpair(type=kind)
                pairs.append((ours.enter_context(own), theirs.enter_context(other).fileno()))
            (line, side, rows, rows_side), their_ends = zip(*pairs, strict=True)
            uploads = theirs.enter_context(Segment.new("warmpix-uploads", _UPLOAD_BYTES))
            channel = EngineChannel(side, mapped := uploads.map(), self._backend)
            sockets = self._listener.fileno(), *their_ends
            segments = self._load_table, self._answers.segment, uploads
            given = Descriptors(*sockets, *(segment.descriptor for segment in segments))
            process = self._processes[index] = subprocess.Popen(
                python_command("worker", _PROGRAM),
                stdin=subprocess.PIPE,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                pass_fds=given,
                start_new_session=True,
            )
            assert process.stdin is not None
            with suppress(BrokenPipeError), process.stdin:
                pickle.dump(
                    Orders(self._store.settings, self._settings, index, given), process.stdin
                )
            await channel.open(line)
            RowChannel(rows, rows_side, mapped, self._backend)  # the pacer keeps it until it ends
            ours.pop_all()
        return channel

    async def _kill_if_frozen(self, index: int, channel: EngineChannel) -> None:
        process, timeout = self._processes[index], self._settings.worker_timeout
        await until_frozen(process.pid, lambda: channel.reports, timeout)
        process.kill()
        log.warning(
            "worker %d (pid %d) was frozen for longer than worker_timeout, %g seconds; killed it",
            *(index, process.pid, timeout),
        )

    async def _run_one(self, index: int) -> bool:
        """Runs a worker until it has ended and all that it held is free. Tells if it got ready."""
        channel = await self._start(index)
        watching = asyncio.create_task(self._kill_if_frozen(index, channel))
        await channel.reported.wait()
        if channel.report:
            self._ready[index] = channel
            self._changed.set()
        await channel.lost.wait()
        self._ready.pop(index, None)
        self._retired = summed([*self._retired, *_families_in(channel.report)])
        process = self._processes[index]
        while process.poll() is None:  # a thread to wait on might not be had
            await asyncio.sleep(0.01)
        watching.cancel()
        self._load.vacate(index)
        if not self._stopping.is_set():
            code = process.returncode
            cause = f"signal {-code}" if code < 0 else f"status {code}"
            self._failure = f"worker {index} (pid {process.pid}) ended with {cause}"
        return bool(channel.report)

    async def _keep_filled(self, index: int, started: asyncio.Event) -> None:
        while not self._stopping.is_set():
            try:
                was_ready = await self._run_one(index)
            except OSError as error:
                was_ready, self._failure = False, f"worker {index} could not be started: {error}"
            if not started.is_set():
                self._stop(signal.SIGTERM)
            elif not self._stopping.is_set():
                log.warning("%s; starting another", self._failure)
                self._restarts += 1
                with suppress(TimeoutError):
                    await asyncio.wait_for(
                        self._stopping.wait(), 0 if was_ready else _RETRY_SECONDS
                    )

    def _signal_all(self, number: int) -> None:
        for process in self._processes.values():
            process.send_signal(number)

    def _stop(self, number: int) -> None:
        """Starts the drain. As for uvicorn itself, a second SIGINT ends it."""
        self._signal_all(number if self._stopping.is_set() else signal.SIGTERM)
        self._stopping.set()
        self._changed.set()
        self._listener.close()

    async def run(self, on_ready: Callable[[], None], deadline: Deadline) -> None:
        loop, started, count = asyncio.get_running_loop(), asyncio.Event(), self._count

        def on_signal(number: int, frame: object) -> None:
            deadline.start_drain()  # here, as the loop may be blocked
            with suppress(RuntimeError):  # it has closed
                loop.call_soon_threadsafe(self._stop, number)

        for number in STOP_SIGNALS:
            signal.signal(number, on_signal)
        keepers = [asyncio.create_task(self._keep_filled(index, started)) for index in range(count)]
        while len(self._ready) < count and not self._stopping.is_set():
            await self._changed.wait()
            self._changed.clear()
        if not self._stopping.is_set():
            started.set()
            pids = ", ".join(str(process.pid) for process in self._processes.values())
            log.info("%d workers, with the pids %s", count, pids)
            on_ready()
        await self._stopping.wait()
        await asyncio.wait(keepers, timeout=self._settings.drain_timeout + _EXIT_SECONDS)
        self._signal_all(signal.SIGKILL)
        await asyncio.gather(*keepers)
        if self._failure and not started.is_set():
            raise NotReadyError(self._failure)
        deadline.end_drain()


def supervise(
    store: LocalStore,
    settings: ServiceSettings,
    count: int,
    listener: socket.socket,
    on_ready: Callable[[], None],
    deadline: Deadline,
) -> None:
    """Serves through `count` workers until SIGINT or SIGTERM, and drains them. Closes `store`."""
    with ExitStack() as scope, ExitStack() as first:
        first.callback(store.close)  # which may still be writing answers
        front = store.settings.pinned_budget // 4
        try:
            answers = Arena(Segment.new("warmpix-answers", front + _LARGE_ANSWER_BYTES), front)
        except OSError as error:
            raise NotReadyError(
                f"cannot make the workers' shared memory ({error.strerror}); "
                "see `ulimit -f`, or use --workers 0"
            ) from error
        scope.enter_context(store.engine.backend.page_locked(answers.front))
        supervisor = _Supervisor(store, settings, count, listener, answers)
        uvloop.run(supervisor.run(on_ready, deadline))
