"""`warmpix run --check`: makes a batch by the program's code run plainly, and compares the two.

The plain run is in a fork of the fetching process. So it starts from the same state of everything,
the data set's own generators and a stream's place too, and leaves no trace in the program.
"""

import fcntl
import gc
import os
import pickle
import signal
import stat
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn, Self

import numpy as np
import torch
from PIL import Image
from torch.utils.data._utils.pin_memory import pin_memory

from warmpix.core.segments import Segment
from warmpix.torch.containers import members_of
from warmpix.torch.randomness import States
from warmpix.torch.reports import DIFFERENT, EQUAL

CHECKED_BATCHES = 2  # in each worker
_RUNS = 2  # the second tells whether the program repeats itself
_LEAST_SECONDS, _TIMES_AS_LONG = 30, 100  # that a plain run may take, beside the recorded one
_DEEPEST = 12


def _open_files() -> dict[int, int | None]:
    """Each descriptor, with its position if it is a file's that can be read."""
    found: dict[int, int | None] = {}
    for number in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            mode = os.fstat(number).st_mode
            if stat.S_ISREG(mode) and fcntl.fcntl(number, fcntl.F_GETFL) & 3 != os.O_WRONLY:
                found[number] = os.lseek(number, 0, os.SEEK_CUR)
            elif not stat.S_ISDIR(mode):
                found[number] = None
    return found


def _unshare(files: dict[int, int | None]) -> None:
    """Opens files anew, since a fork shares their positions. Pipes and sockets cannot be, so
    reading them fails from here on. What is written to them is dropped."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for number, position in files.items():
        if position is None:
            os.dup2(nowhere, number)
            continue
        own = os.open(f"/proc/self/fd/{number}", os.O_RDONLY)
        os.lseek(own, position, os.SEEK_SET)
        os.dup2(own, number)
        os.close(own)


class PlainRuns:
    """Forks that wait, in the state that this process has now, until `batches` has them `make` one.

    Leaving the scope ends them.
    """

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make, self._started = make, time.monotonic()
        self._forks: list[tuple[int, int, Segment]] = []  # with the pipe that starts it

    def __enter__(self) -> Self:
        files, states = _open_files(), States.current()
        with suppress(OSError), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads
            for _ in range(_RUNS):
                result, (waiting, start) = Segment.new("check"), os.pipe()
                if not (pid := os.fork()):
                    os.close(start)
                    self._run(files, states, waiting, result)
                os.close(waiting)
                self._forks.append((pid, start, result))
        return self

    def _run(self, files: Any, states: States, waiting: int, result: Segment) -> NoReturn:
        try:
            gc.disable()  # a finalizer might remove the program's files
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(int(os.read(waiting, 20)))
            try:
                _unshare(files)
                torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
                states.install()  # Python seeds its generator anew in a fork
                pickled = pickle.dumps([self._make()])
            except Exception as error:
                pickled = pickle.dumps(f"{error!r:.200}")
            result.write([pickled])
        finally:
            os._exit(0)

    def batches(self) -> tuple[Segment, ...]:
        """Runs the forks one after the other, and gives what each made, for `compare`."""
        seconds = _LEAST_SECONDS + _TIMES_AS_LONG * (time.monotonic() - self._started)
        results = []
        while self._forks:
            pid, start, result = self._forks[0]
            with suppress(BrokenPipeError, ChildProcessError):
                os.write(start, b"%d" % seconds)
                os.waitpid(pid, 0)
            os.close(self._forks.pop(0)[1])
            results.append(result)
        return tuple(results)

    def __exit__(self, *error: object) -> None:
        for pid, start, _ in self._forks:
            os.close(start)
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _loaded(result: Segment) -> list[Any] | str:
    """A list of the batch, or else why there is none."""
    try:
        return pickle.loads(result.map(read_only=True).data)  # type: ignore[no-any-return]
    except (OSError, EOFError, pickle.UnpicklingError):
        return "it did not finish"


def compare(batch: Any, results: Sequence[Segment], is_pinned: bool) -> tuple[str, str]:
    """Compares a batch with what `PlainRuns` made. Gives the outcome, and any difference."""
    plain, found = [], None
    for made in map(_loaded, results):
        if isinstance(made, str):
            cause = "where it cannot read the program's pipes and sockets, and has no threads"
            return f"not checked: the plain run failed in its fork, {cause}: {made}", ""
        plain.append(pin_memory(made[0]) if is_pinned else made[0])  # which may change containers
        if not (found := found or difference(batch, plain[0])):
            return EQUAL, ""
    if not found or len(plain) < _RUNS or difference(*plain):
        return "not checked: two plain runs differ, as where the code draws from the clock", ""
    return DIFFERENT, found


def _unequal_values(got: Any, wanted: Any) -> str | None:
    forms = [f"{one.dtype} {tuple(one.shape)}" for one in (got, wanted)]
    if forms[0] != forms[1]:
        return f"is {forms[0]}, not {forms[1]}"
    unequal = (got != wanted) & ((got == got) | (wanted == wanted))  # NaN equals NaN
    return f"has {int(unequal.sum()):,} other values" if unequal.any() else None


def difference(got: Any, wanted: Any, where: str = "batch", depth: int = _DEEPEST) -> str | None:
    """Describes the first difference between two batches, whatever they are made of."""
    if isinstance(got, Image.Image) and isinstance(wanted, Image.Image):
        got, wanted = ([one.mode, one.getpalette(), np.asarray(one)] for one in (got, wanted))
    if type(got) is not type(wanted):
        return f"{where} is a {type(got).__name__}, not a {type(wanted).__name__}"
    if isinstance(got, torch.Tensor):
        got, wanted = (one.detach().cpu().to_dense() for one in (got, wanted))
    if isinstance(got, np.ndarray) and got.dtype == object:
        got, wanted = got.tolist(), wanted.tolist()
    if isinstance(got, torch.Tensor | np.ndarray | np.generic):
        return (found := _unequal_values(got, wanted)) and f"{where} {found}"
    ours, theirs = (members_of(one) for one in (got, wanted))
    if not (ours or theirs):
        is_opaque = not any("__eq__" in vars(kind) for kind in type(got).__mro__[:-1])
        is_same = is_opaque or repr(got) == repr(wanted) or got == wanted
        return None if is_same else f"{where} is {got!r:.60}, not {wanted!r:.60}"
    ours, theirs = (m if isinstance(m, Mapping) else dict(enumerate(m)) for m in (ours, theirs))
    if ours.keys() != theirs.keys():
        return f"{where} has other members: {list(ours.keys() ^ theirs.keys())!r:.80}"
    members = ours if depth else ()  # a batch may refer to itself
    each = (difference(ours[k], theirs[k], f"{where}[{k!r}]", depth - 1) for k in members)
    return next(filter(None, each), None)
