"""A loader's side of its engine: makes a job's batch, and reports its bad files."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from warmpix.errors import SourceError, WarmpixError
from warmpix.frontends.transform import OnError
from warmpix.sources.keys import Options
from warmpix.torch.arguments import current_device
from warmpix.torch.calls import Caller
from warmpix.torch.checking import CHECKED_BATCHES, compare
from warmpix.torch.collating import CollatedJob
from warmpix.torch.collator import Collator, is_cut_off
from warmpix.torch.containers import replaced
from warmpix.torch.default_engines import CacheShare
from warmpix.torch.jobs import Assembled, Job, NothingLeft, Outputs, bad_rows
from warmpix.torch.recorded_job import RecordedJob
from warmpix.torch.recording import Recorder
from warmpix.torch.reports import Report, is_asked_for, print_at_exit


def _pinned(tensor: Any) -> Any:
    return tensor.pin_memory() if tensor.device.type == "cpu" else tensor


class BatchMaker:
    """Makes a loader's batches, which are valid on the caller's current torch stream.

    It opens no engine before the first image, and pickles without one.
    """

    def __init__(
        self, engine: Any, options: Options, prefetch: int, on_error: OnError, name: str
    ) -> None:
        self._engine, self._options, self.report = engine, options, Report(name)
        self.prefetch, self.skips = prefetch, on_error == "skip"
        self.pin = self.records = False
        # Given once, if a data set opens its images itself.
        self.warning: str | None = None
        self.errors: dict[Any, WarmpixError] = {}
        self.indices: Any = None  # of the samples in the batch that was given last
        self.length = 0  # of the data set, if that is known: the default engine may then cache it
        self._device: str | None = None  # of the default engine, if not the current one
        self._share: CacheShare | None = None
        self._callers: dict[int, Caller] = {}  # by process
        self._recorder: Recorder | None = None
        self._has_given = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engine": None, "_share": None, "_callers": {}, "_recorder": None}

    @property
    def caller(self) -> Caller:
        if (caller := self._callers.get(os.getpid())) is None:
            if (engine := self._engine) is None:
                self._share = CacheShare(self._device)
                engine = self._share.engine
            caller = self._callers[os.getpid()] = Caller(engine, self._options)
        return caller

    def move_to(self, device: str) -> None:
        """Has the default engine of that device make the jobs that are started from now on."""
        if device != self._device:
            self._device = device
            self._callers.pop(os.getpid(), None)

    def collator(self, collate_fn: Callable[[Any], Any], batches: bool, workers: int) -> Collator:
        """Makes what turns a pass's samples into jobs."""
        if not self.records or is_cut_off():
            return Collator(collate_fn, batches, self.skips)
        print_at_exit()
        if self._recorder is None:
            self._recorder = Recorder()
        checks = CHECKED_BATCHES if is_asked_for("check") and not self._has_given else 0
        return Collator(collate_fn, batches, self.skips, self._recorder, checks, workers > 0)

    def outputs(self, job: Job, redraw: int = 0) -> Outputs:
        """Makes a job's images at once. Blocks while they are decoded."""
        return self.caller.make(job, redraw) if job.needs_engine else []

    def make(self, job: Job, redraw: int = 0) -> Assembled | None:
        """Makes one batch at once, or None if all of it is bad."""
        return self.finish(job, self.outputs(job, redraw))

    def finish(self, job: Job, outputs: Outputs) -> Assembled | None:
        """Puts a batch together from the engine's outputs, or gives None if all of it is bad."""
        for name, error in job.refused.values():
            self._report(name, error)
        for request, views in enumerate(outputs):
            for row, error in sorted(bad_rows(views).items()):
                self._report(job.name(request, row), error)
        if self._share and outputs:
            self._share.note_step(job, outputs, self.length)
        side = self.caller.side if job.has_images else None
        try:
            made = job.assemble(outputs, side)
        except NothingLeft:
            return None
        self._note(job, made.batch)
        if self.pin and (side.device.type == "cuda" if side else current_device()):
            return made._replace(batch=replaced(made.batch, torch.Tensor, _pinned))
        return made

    def _note(self, job: Job, batch: Any) -> None:
        """Counts a batch that is about to be given, and checks it if it was made both ways."""
        self.report.add(job.counts)
        opens_images = isinstance(job, RecordedJob) and job.counts.images
        if self.warning and not self._has_given and isinstance(job, CollatedJob):
            opens_images = job.has_host_images_only
        self._has_given = True
        if self.warning and opens_images:
            warning, self.warning = self.warning, None
            warnings.warn(warning, stacklevel=5)
        if isinstance(job, RecordedJob) and job.plain:
            plain, job.plain = job.plain, ()
            self.report.note_check(*compare(batch, plain, job.is_pinned))

    def _report(self, name: Any, error: WarmpixError) -> None:
        if not self.skips:
            raise type(error)(f"{_shown(name)}: {error}")
        if name not in self.errors:
            warnings.warn(f"skipping {_shown(name)}: {error}", stacklevel=5)
        self.errors[name] = error

    def nothing_left(self, what: str) -> SourceError:
        name, error = next(reversed(self.errors.items()))
        return SourceError(f"{what}, such as {_shown(name)}: {error}")


def _shown(name: Any) -> str:
    return f"{os.fspath(name)!r:.300}"
