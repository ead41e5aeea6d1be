"""Decodes concurrent requests together.

There is no timer. A free worker takes whatever is waiting, so a lone request starts at once, and
batches form by themselves while the workers are busy.
"""

import asyncio
import contextlib
import queue
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from warmpix.engine.engine import Engine
from warmpix.engine.notifying import Outcome, Want
from warmpix.keys import Options
from warmpix.sources import Source

_WORKERS = 2  # one prepares a batch while the other waits for the GPU


class _Job:
    def __init__(self, sources: Sequence[Source], options: Options, want: Want) -> None:
        self.sources, self.options, self.want = sources, options, want
        self._loop = asyncio.get_running_loop()
        self.future: asyncio.Future[None] = self._loop.create_future()
        self.outcomes: dict[int, Outcome] = {}

    def report(self, index: int, outcome: Outcome) -> None:
        self.outcomes[index] = outcome
        if len(self.outcomes) == len(self.sources):
            self.finish(None)

    def finish(self, error: Exception | None) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._resolve, error)

    def _resolve(self, error: Exception | None) -> None:
        if self.future.done():
            return
        if error is None:
            self.future.set_result(None)
        else:
            self.future.set_exception(error)


class Batcher:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._counts = Counter(batches=0, batched_images=0)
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
        self._jobs.put(job)
        await job.future
        return [job.outcomes.pop(index) for index in range(len(sources))]

    def stats(self) -> dict[str, Any]:
        return dict(self._counts)

    def _work(self) -> None:
        while self._run_waiting_jobs():
            pass
        self._jobs.put(None)  # for the next worker

    def _run_waiting_jobs(self) -> bool:
        jobs = [self._jobs.get()]
        with contextlib.suppress(queue.Empty):
            while True:
                jobs.append(self._jobs.get_nowait())
        alike: defaultdict[Options, list[_Job]] = defaultdict(list)
        for job in jobs:
            if job is not None:
                alike[job.options].append(job)
        for options, batch in alike.items():
            self._run(batch, options)
        return None not in jobs

    def _run(self, jobs: list[_Job], options: Options) -> None:
        places = [(job, index) for job in jobs for index in range(len(job.sources))]
        with self._lock:
            self._counts.update(batches=1, batched_images=len(places))

        def report(place: int, outcome: Outcome) -> None:
            job, index = places[place]
            job.report(index, outcome)

        sources = [job.sources[index] for job, index in places]
        try:
            self._engine._submit(sources, options, [job.want for job, _ in places], report)
        except Exception as error:
            for job in jobs:
                job.finish(error)

    def close(self) -> None:
        self._jobs.put(None)
        for worker in self._workers:
            worker.join()
