"""What each loader has made, and what `warmpix run --report` and `--check` print of that."""

import functools
import multiprocessing.util
import os
import sys
import threading
from collections import Counter
from contextlib import suppress

from warmpix.torch.recording import Counts

EQUAL, DIFFERENT = "equal", "different"
_reports: dict[int, list["Report"]] = {}  # by process: of its loaders that have had images


def is_asked_for(flag: str) -> bool:
    """Tells whether `warmpix run` was given that flag, in this process or in one above it."""
    return flag in os.environ.get("WARMPIX_RUN", "").split(",")


def _say(*lines: str) -> None:
    number = os.environ.get("RANK") or os.environ.get("LOCAL_RANK")
    rank = f" (rank {number})" if number else ""
    with suppress(OSError, ValueError, AttributeError):  # the program may have closed it
        sys.stderr.write("".join(f"warmpix{rank}: {line}\n" for line in lines))
        sys.stderr.flush()


class Report:
    """One loader's counts, over the batches that it has given."""

    def __init__(self, name: str) -> None:
        self.name, self.counts = name, Counts()
        self._checks = Counter[str]()  # batches: equal, different, or by why they were not compared

    def add(self, counts: Counts) -> None:
        self.counts += counts
        reports = _reports.get(os.getpid())
        if self.counts.images and reports is not None and self not in reports:
            reports.append(self)

    def note_check(self, outcome: str, difference: str = "") -> None:
        """Notes what `--check` found for a batch. A difference ends the program."""
        self._checks[outcome] += 1
        if outcome == DIFFERENT:
            _say(f"check: {self.name}: DIFFERENT from the program run plainly: {difference}")
            if threading.current_thread() is threading.main_thread():
                raise SystemExit(1)
            _at_exit()
        elif self._checks[outcome] == 1:
            found = "equal to the program run plainly" if outcome == EQUAL else outcome
            _say(f"check: {self.name}: a batch is {found}")

    @property
    def has_differed(self) -> bool:
        return DIFFERENT in self._checks

    def lines(self) -> list[str]:
        lines, counts = [], self.counts.as_dict()
        if is_asked_for("report"):
            lines.append(
                f"{self.name}: {counts['images']:,} images, {counts['on_host']:,} on the host"
            )
            reasons = Counter(counts["reasons"]).most_common()
            lines += [f"{count:>12,}  {reason}" for reason, count in reasons]
        if is_asked_for("check"):
            found = [f"{count} {outcome}" for outcome, count in self._checks.items()]
            nothing = "none checked: its first batches were not recorded"
            lines.append(f"check: {self.name}: batches: {'; '.join(found) or nothing}")
        return lines


def _at_exit() -> None:
    reports = _reports[os.getpid()]
    _say(*[line for one in reports for line in one.lines()] or ["no loader has had images"])
    if any(one.has_differed for one in reports):  # the program may have caught the SystemExit
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
        os._exit(1)


@functools.cache
def note_left_alone(name: str, cause: str) -> None:
    """Says once why a loader does not record, if `warmpix run` asks for reports or checks."""
    if is_asked_for("report") or is_asked_for("check"):
        _say(f"{name} is neither recorded nor checked: {cause}")


def print_at_exit() -> None:
    """Has this process print its loaders' reports as it ends, if `warmpix run` asks for that."""
    if os.getpid() not in _reports and (is_asked_for("report") or is_asked_for("check")):
        _reports[os.getpid()] = []
        # Unlike `atexit`, this also runs in the processes that multiprocessing starts.
        multiprocessing.util.Finalize(None, _at_exit, exitpriority=-1000)
