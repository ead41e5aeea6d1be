"""Decodes, transforms and fetches the images of concurrent requests together.

No timer collects them. What arrives in one turn of the event loop is handed over as one, and the
next batch takes all that is waiting. So a lone request starts at once, and batches form under load.
"""

import asyncio
import contextlib
import functools
import queue
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from warmpix.api.interrupts import stopping_when
from warmpix.api.keys import Options
from warmpix.engine.answers import Outcome, Want
from warmpix.engine.engine import Engine
from warmpix.errors import detached
from warmpix.service.metrics import BATCH_SIZES, STAGES
from warmpix.sources.kinds import Source
from warmpix.sources.table import Unchanging

# Batches run one at a time: two would be half the size, and take the GIL from the event loop twice
# as often. The second worker is there to pass a batch that has become slow.
_WORKERS = 2
_SLOW_SECONDS = 0.03
# A request of more images is a batch by itself, on a thread of its own. Then no hit waits for it,
# and it can be given up, which a batch can only be as a whole.
_MOST_SHARED = 8

UNBOUNDED = 1 << 20  # threads that are started on need; max_requests_in_flight bounds that


class _Job:
    """Only the event loop changes it, but for `started`."""

    def __init__(self, sources: Sequence[Source], options: Options, want: Want) -> None:
        self.sources, self.options, self.want = sources, options, want
        self.future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.outcomes: dict[int, Outcome] = {}
        self.started = self.arrived = time.perf_counter()


def _on_loop(jobs: list[_Job], function: Callable[..., None], *args: object) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        jobs[0].future.get_loop().call_soon_threadsafe(function, *args)


def _settle(places: list[tuple[_Job, int]], outcomes: dict[int, Outcome]) -> None:
    while outcomes:
        place, outcome = outcomes.popitem()
        job, index = places[place]
        if not job.future.done():
            job.outcomes[index] = outcome
            if len(job.outcomes) == len(job.sources):
                job.future.set_result(None)


def _fail(jobs: list[_Job], error: Exception) -> None:
    for job in jobs:
        if not job.future.done():
            job.future.set_exception(detached(error))


class Batcher:
    """For the requests of one event loop."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._arrivals: list[_Job] = []
        self._waiting: queue.SimpleQueue[list[_Job] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._next_in_line = threading.Lock()
        self._turn, self._turn_is_slow_at = threading.Lock(), 0.0
        self._counts = Counter(batches=0, batched_images=0)
        self._waiters = ThreadPoolExecutor(UNBOUNDED, "waiter")  # for what would hold a worker up
        self._closing = False
        self._workers = [
            threading.Thread(target=self._work, name="batcher", daemon=True)
            for _ in range(_WORKERS)
        ]
        for worker in self._workers:
            worker.start()

    async def submit(
        self, sources: Sequence[Source], options: Options, want: Want
    ) -> list[Outcome]:
        if not sources:
            return []
        job = _Job(sources, options, want)
        try:
            if len(sources) > _MOST_SHARED:
                self._waiters.submit(self._run, [job], options)
            else:
                if not self._arrivals:
                    job.future.get_loop().call_soon(self._hand_over)
                self._arrivals.append(job)
            await job.future
            STAGES["queue"].observe(job.started - job.arrived)
            STAGES["decode"].observe(time.perf_counter() - job.started)
            return [job.outcomes[index] for index in range(len(sources))]
        finally:  # the job may outlive this call, beside a slow one in its batch
            job.future.cancel()
            job.outcomes.clear()

    def _hand_over(self) -> None:
        self._waiting.put(self._arrivals)
        self._arrivals = []

    def stats(self) -> dict[str, Any]:
        return dict(self._counts)

    def _work(self) -> None:
        going = True
        while going:
            with self._next_in_line:  # or the other worker could go ahead with later jobs
                first = self._waiting.get()
                patience = max(self._turn_is_slow_at - time.monotonic(), 0)
                if in_turn := self._turn.acquire(timeout=patience):
                    self._turn_is_slow_at = time.monotonic() + _SLOW_SECONDS
            going = self._run_waiting_jobs([first])
            del first  # it holds the uploads
            if in_turn:
                self._turn.release()
        self._waiting.put(None)  # for the next worker

    def _run_waiting_jobs(self, turns: list[list[_Job] | None]) -> bool:
        with contextlib.suppress(queue.Empty):
            while True:
                turns.append(self._waiting.get_nowait())
        alike: defaultdict[Options, list[_Job]] = defaultdict(list)
        for jobs in turns:
            for job in jobs or ():
                if not job.future.cancelled():
                    alike[job.options].append(job)
        for options, batch in alike.items():
            self._run(batch, options)
        return None not in turns

    def _run(self, jobs: list[_Job], options: Options) -> None:
        now = time.perf_counter()
        places = [(job, index) for job in jobs for index in range(len(job.sources))]
        for job in jobs:
            job.started = now
        BATCH_SIZES.observe(len(places))
        with self._lock:
            self._counts.update(batches=1, batched_images=len(places))

        sources = Unchanging([job.sources[index] for job, index in places])
        wants = [job.want for job, _ in places]
        report = functools.partial(_on_loop, jobs, _settle, places)
        self._attempt(
            jobs, functools.partial(self._engine._submit, sources, options, wants, report)
        )

    def _attempt(self, jobs: list[_Job], step: Callable[[], Callable[[], None] | None]) -> None:
        """No cycle may refer to the jobs, or their memory would wait for the garbage collector."""
        try:
            with stopping_when(lambda: self._closing or all(job.future.done() for job in jobs)):
                rest = step()
        except Exception as error:
            _on_loop(jobs, _fail, jobs, detached(error))
            return
        if rest is not None:
            with contextlib.suppress(RuntimeError):  # it is queued, though no thread started
                self._waiters.submit(self._attempt, jobs, rest)

    def close(self) -> None:
        """Gives up what is still running."""
        self._closing = True
        self._waiting.put(None)
        for worker in self._workers:
            worker.join()
        self._waiters.shutdown()
