"""Runs a user's data set and `collate_fn`, under the recorder, and makes a job of their batch."""

import functools
import os
import threading
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import get_worker_info

from warmpix.core.interrupts import Deferred
from warmpix.sources.keys import Key
from warmpix.torch.checking import PlainRuns
from warmpix.torch.collating import CollatedJob, copied_samples, placeholders_in
from warmpix.torch.containers import replaced
from warmpix.torch.jobs import Job
from warmpix.torch.placeholders import Placeholder
from warmpix.torch.recorded_job import RecordedJob
from warmpix.torch.recording import Recorder

_thread = threading.local()


def _sample_of(source: Any) -> bytes:
    """A few bytes that tell a file from most others, whether it is given by its path or not."""
    if isinstance(source, bytes):
        size = len(source)
        return b"%d" % size + source[size // 2 : size // 2 + 48] + source[max(size - 48, 0) :]
    if isinstance(source, Key):
        return source.encode()
    if isinstance(source, str) and os.path.isfile(source):
        with suppress(OSError), open(source, "rb", 0) as file:
            size, read = os.path.getsize(source), functools.partial(os.pread, file.fileno(), 48)
            return b"%d" % size + read(size // 2) + read(max(size - 48, 0))
    return b""


def is_in_bad_fork() -> bool:
    """Tells whether this is a fork of a process that has used CUDA, or has only asked for it."""
    return bool(getattr(torch.cuda, "_is_in_bad_fork", bool)())


def is_nested() -> bool:
    """Tells whether a loader is running its data set or its `collate_fn` on this thread."""
    return get_worker_info() is not None or getattr(_thread, "is_fetching", False)


def is_cut_off() -> bool:
    """Tells whether a loader that is used here must give its batches on the host."""
    return is_nested() or is_in_bad_fork()


@dataclass
class Collator:
    """Makes jobs, under the recorder if it has one. It uses no CUDA."""

    collate_fn: Callable[[Any], Any]
    batches: bool  # whether `collate_fn` is given a list of samples
    skips: bool
    recorder: Recorder | None = None
    checks: int = 0  # how many more of this process's batches are also to be made plainly
    has_workers: bool = False

    def in_scope(self, code: Callable[[], Any]) -> Any:
        """Runs the user's code, under the recorder. Signal handlers run in it as they would."""
        was_fetching, scope = getattr(_thread, "is_fetching", False), ExitStack()

        def leave() -> None:
            _thread.is_fetching = was_fetching
            if self.recorder is not None:
                with Deferred():
                    scope.close()

        try:
            _thread.is_fetching = True
            if self.recorder is not None:
                with Deferred():  # or a handler could leave Pillow half replaced
                    scope.enter_context(self.recorder)
            return code()
        finally:
            try:
                leave()
            except BaseException:  # a signal handler's
                leave()
                raise

    def __call__(self, fetch: Callable[[], Any], with_digest: bool = False) -> Job:
        """Makes a job of the samples that `fetch` gives."""
        if not self.checks:
            return self._job(fetch, with_digest)
        self.checks -= 1
        with PlainRuns(lambda: self.collate_fn(fetch())) as runs:
            job = self._job(fetch, with_digest)
            if isinstance(job, RecordedJob) and job.counts.images:
                job.plain = runs.batches()
        return job

    def _collated(self, fetch: Callable[[], Any]) -> tuple[Any, list[Any]]:
        """The batch, and a copy of any deferred samples, since `collate_fn` may take them apart."""
        given, samples, found = fetch(), [], list[Placeholder]()

        def noted(one: Placeholder) -> Placeholder:
            found.append(one)
            return one

        # `__getitems__` may give anything.
        if Placeholder.are_in_use and self.batches and isinstance(given, list | tuple):
            samples = replaced(list(given), Placeholder, noted)
        samples = samples if found else []
        samples = copied_samples(samples) if self.skips else samples
        return self.collate_fn(given), samples

    def _job(self, fetch: Callable[[], Any], with_digest: bool) -> Job:
        # An iterator without workers may have been made before the loader's process was cut off.
        is_away = is_cut_off() and not self.has_workers
        batch, samples = self.in_scope(functools.partial(self._collated, fetch))
        if self.recorder is not None and not (samples or placeholders_in(batch)):
            with Deferred():
                job: Job = RecordedJob(recording := self.recorder.pack(batch, on_host=is_away))
            job.digest = recording.file_bytes
            return job
        if self.recorder is not None and self.recorder.is_on:
            self.recorder.stop()
            batch = self.recorder.pack(batch, on_host=True).batch
        job = CollatedJob(batch, samples, self.skips)
        if with_digest:
            files = (file for request in job.requests for file in request.sources)  # type: ignore[union-attr]
            job.digest = zlib.crc32(b"".join(map(_sample_of, files)))
        if get_worker_info() is not None:
            job.pack()
        return job

    def receive(self, job: Job) -> None:
        """Takes a job over in the loader's process."""
        if isinstance(job, CollatedJob):
            job.collate_fn = self.collate_fn
        elif isinstance(job, RecordedJob):
            job.recorder = self.recorder
