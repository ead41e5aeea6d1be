"""A loader's calls of its engine."""

import copy
import dataclasses
import functools
import itertools
import math
import operator
import threading
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from warmpix.api.tensors import Batch
from warmpix.core.finalizers import has_interrupted_package
from warmpix.core.interrupts import CHECK_SECONDS, checkpoint
from warmpix.core.threads import ThreadPool
from warmpix.engine.batch_writer import BatchSpec
from warmpix.engine.task_queue import TaskQueue
from warmpix.engine.tasks import BatchTask
from warmpix.frontends.boxes import RandomBoxes
from warmpix.frontends.items import Items
from warmpix.sources.keys import Options
from warmpix.sources.table import Unchanging
from warmpix.torch.batch_segment import BatchSegment
from warmpix.torch.high_byte import HighByteWarner
from warmpix.torch.jobs import Job, Outputs, Request
from warmpix.torch.outputs import Output, SideStreams
from warmpix.torch.placeholders import ViewTransforms, views_of
from warmpix.torch.recorded_job import RecordedJob
from warmpix.torch.replay import Replay

# A call costs the host much the same for few images as for many, so batches are joined.
_MOST_JOINED_IMAGES = 512
_MOST_THREADS = 4

_Made: TypeAlias = list[tuple[Output, ...]]  # by request and view


@functools.lru_cache(256)
def ragged(views: ViewTransforms) -> ViewTransforms:
    """Makes views ragged, for images that are not stacked and so may differ in size."""
    return views_of(
        tuple(
            one if one.output_size or one.is_arranged else dataclasses.replace(one, ragged=True)
            for one in views.transforms
        ),
        views.mode,
    )


@functools.lru_cache(256)
def _row_bytes(views: ViewTransforms) -> float:
    """The bytes of one image in all views. They are infinite if they depend on the batch."""
    return sum(
        math.prod(one.shape_of(1, *one.output_size)) * one.values.itemsize
        if one.output_size and not one.is_arranged
        else math.inf
        for one in views.transforms
    )


def _joined(requests: list[Request], field: str) -> Any:
    arrays = [getattr(request, field) for request in requests]
    return arrays[0] if len(arrays) == 1 or arrays[0] is None else np.concatenate(arrays, -1)


def _sources_of(requests: list[Request]) -> list[Any]:
    parts = [
        r.sources.files() if isinstance(r.sources, BatchSegment) else r.sources for r in requests
    ]
    kind = Unchanging if all(isinstance(part, Unchanging) for part in parts) else list
    return functools.reduce(operator.iadd, parts, kind())


class Caller:
    """Calls a loader's engine or Client, from any thread. Outputs are made on a side stream."""

    def __init__(self, engine: Any, options: Options) -> None:
        self.engine, self.options = engine, options
        self.side, self.high_byte = SideStreams(engine.backend), HighByteWarner()
        # A Client's calls wait for its server, and those on `cpu` each keep a core busy.
        self.has_queue = hasattr(engine, "new_queue") and engine.backend.has_kernels

    def how_many_like(self, job: Job) -> int:
        """Tells how many such jobs are worth joining into one call."""
        if not self.has_queue or len(job.requests) != 1:
            return 1
        (request,), settings = job.requests, self.engine.settings
        most_bytes = min(settings.max_output_size, settings.scratch_budget // 2)
        images = min(most_bytes / _row_bytes(request.views), _MOST_JOINED_IMAGES)
        return max(int(images // len(request.sources)), 1)

    def make(self, job: Job, redraw: int = 0) -> Outputs:
        """Makes a job's images on this thread. Each `redraw` gives other random draws."""
        if isinstance(job, RecordedJob):
            return _Replaying(self, job).run()
        return [_JoinedRequests(self, [request], redraw).run()[0] for request in job.requests]


class _JoinedRequests:
    """Requests that have the same views, as one call. It is `run`, or else made a `task`."""

    def __init__(self, caller: Caller, requests: list[Request], redraw: int = 0) -> None:
        self._caller, self._requests, self._redraw = caller, requests, redraw
        self._transforms, self._options = requests[0].views.transforms, caller.options
        if mode := requests[0].views.mode:  # the loader's background is for its RGB images
            background = None if mode == "unchanged" else caller.options.background
            self._options = dataclasses.replace(caller.options, mode=mode, background=background)
        self._out = None if any(one.ragged for one in self._transforms) else caller.side

    def _seeds(self) -> Any:
        return _joined(self._requests, "seeds") ^ self._redraw

    def _items(self) -> dict[str, Any]:
        """The boxes, flips and seeds of a single view."""
        (transform,), (seeds,), boxes = self._transforms, self._seeds(), self._requests[0].boxes
        return {
            "boxes": boxes and RandomBoxes(~seeds, boxes.scale, boxes.ratio),
            "flips": _joined(self._requests, "flips"),
            "seeds": seeds if transform.augment or transform.erase else None,
        }

    def run(self) -> _Made:
        engine, sources = self._caller.engine, _sources_of(self._requests)
        common = {"stream": self._caller.side.stream, "on_error": "skip", **vars(self._options)}
        if len(self._transforms) > 1:
            batches = engine.views(sources, self._transforms, seeds=self._seeds(), **common)
        else:
            items = self._items()
            batches = [engine.batch(sources, *self._transforms, out=self._out, **items, **common)]
        return self.split(batches)

    def task(self) -> BatchTask:
        sources, transforms = _sources_of(self._requests), self._transforms
        options, stream = self._options, self._caller.side.stream
        out, parts = self._out, [len(request.sources) for request in self._requests]
        if len(transforms) > 1:
            seeds = self._seeds()
            return BatchTask.of_views(
                sources, options, transforms, seeds, "skip", stream, out, parts
            )
        spec = BatchSpec(transforms[0], Items(len(sources), **self._items()), out, parts=parts)
        return BatchTask(sources, options, [spec], "skip", stream)

    def split(self, batches: list[Batch]) -> _Made:
        """Deals out batches that come by view and then by request."""
        self._caller.high_byte.check(batches[0])
        outputs, count = self._caller.side.outputs(batches), len(self._requests)
        return [tuple(outputs[request::count]) for request in range(count)]


class _Replaying:
    """A recorded job's call. The job keeps the result, so this gives one request with no views."""

    def __init__(self, caller: Caller, job: RecordedJob) -> None:
        self._engine = caller.engine
        self._replay = job.replay = Replay(job.recording, caller.side)

    def task(self) -> Any:
        return self._replay.task()

    def run(self) -> _Made:
        return self.split(self._engine.run(self.task()))

    def split(self, result: Any) -> _Made:
        self._replay.finish(result)
        return [()]


class Promised(NamedTuple):
    """One request's outputs, as they will come from a call."""

    call: Future[_Made]
    place: int  # among that call's requests


def _ends_soon(call: Future[Any]) -> bool:
    try:
        call.exception(CHECK_SECONDS)
    except TimeoutError:
        return False
    return True


def wait_for(job: Job) -> None:
    """Blocks until a job's calls have ended. Call it within `Deferred`."""
    for call, _ in job.promised or ():
        while not _ends_soon(call):
            checkpoint()


def outputs_of(job: Job) -> Outputs:
    """Takes the outputs of a job whose calls have ended, or raises the error of one."""
    promised, job.promised = job.promised or [], None
    for error in filter(None, [call.exception() for call, _ in promised]):
        # A copy, or a cycle through the future would keep the batches that are ready.
        raise copy.copy(error).with_traceback(error.__traceback__) from error.__cause__
    return [call.result()[place] for call, place in promised]


class CallQueue:
    """Makes a pass's calls on other threads. They overlap, and each ends when it can."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._tasks: TaskQueue | None = caller.engine.new_queue() if caller.has_queue else None
        self._threads = None if self._tasks else ThreadPool("loader", _MOST_THREADS)

    def submit(self, jobs: list[Job]) -> None:
        """Starts on the jobs, in one call if their requests are alike. Does not block."""
        requests = [request for job in jobs for request in job.requests]
        fits = len(requests) == len(jobs) <= min(map(self._caller.how_many_like, jobs))
        start = functools.partial(_JoinedRequests, self._caller)
        if fits and len({request.views for request in requests}) == 1:
            made = map(Promised, itertools.repeat(self._start(start(requests))), itertools.count())
        else:
            made = (Promised(self._start(start([one])), 0) for one in requests)  # type: ignore[assignment]
        for job in jobs:
            if isinstance(job, RecordedJob):
                job.promised = [Promised(self._start(_Replaying(self._caller, job)), 0)]
            else:
                job.promised = list(itertools.islice(made, len(job.requests)))

    def _start(self, call: _JoinedRequests | _Replaying) -> Future[_Made]:
        if self._tasks:
            return self._tasks.submit(call.task, call.split)
        assert self._threads is not None
        return self._threads.submit(call.run)

    def close(self) -> None:
        """Gives the calls up, and blocks until they have stopped."""
        if self._tasks:
            self._tasks.close()
        if self._threads:
            self._threads.shutdown(cancel_futures=True)

    def finalize(self) -> None:
        """`close` for the garbage collector, which may strike under a lock that the calls need."""
        if has_interrupted_package():
            threading.Thread(target=self.close, name="closing warmpix").start()
        else:
            self.close()
