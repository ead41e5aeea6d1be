"""Draws a pass's indices from its sampler, when and as torch's loader would."""

import array
import copy
import functools
import itertools
import math
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils import data

from warmpix.torch.progress import Pass
from warmpix.torch.randomness import Borrowed, Draws, States, draw_seed

_TAKE_A_GENERATOR = {
    kind.__iter__
    for kind in (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
}
_DRAW_NOTHING = {
    kind.__iter__
    for kind in (data.SequentialSampler, data.DistributedSampler, list, tuple, range, memoryview)
}
_OVER_A_SEQUENCE = {type(iter(sequence)) for sequence in ([0], (0,), range(1))}
_NEEDS = (
    "the sampler gives other indices than it gave then. The data set's length and the sampler must "
    "be the same. A sampler must follow set_epoch, a generator, or the global generators; if it "
    "draws from those after its first batch, give the loader a seed"
)


class SamplerStep(NamedTuple):
    """One step of a pass: a batch's indices, or one index if the loader does not batch."""

    number: int
    indices: Any
    digest: int  # of the indices up to here


def _chained(digest: int, indices: Any) -> int:
    try:
        return zlib.crc32(array.array("q", list(indices)), digest)
    except (TypeError, OverflowError):  # any object may be an index; its address is not part of it
        return zlib.crc32(re.sub("0x[0-9a-f]+", "", ascii(indices)).encode(), digest)


def _way_of(sampler: Any) -> Any:
    return getattr(type(sampler), "__iter__", None)


class _Watched:
    """Iterates a sampler, and notes whether it has decided all its indices at the start."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.is_decided = sampler, False

    def __iter__(self) -> Iterator[Any]:
        indices: Iterator[Any] = iter(self.sampler)
        self.is_decided = type(indices) in _OVER_A_SEQUENCE
        return indices


class Order:
    """The steps of one pass. A sampler runs early only where nobody could notice that.

    `window` is how many steps torch's loader keeps its sampler ahead, for its workers. A pass that
    has "globals" in its start draws from those, and leaves the process's generators as they are.
    `needs` tells the user what a resumed pass needs, if its indices are not the saved one's.
    """

    def __init__(
        self, sampler: Any, generator: Any, this: Pass, window: int, needs: str = _NEEDS
    ) -> None:
        self._this, self._window, self._given = this, window, sampler
        batches = type(sampler) is data.BatchSampler
        self._watched = watched = _Watched(sampler.sampler if batches else sampler)
        self._sampler: Any = watched
        if batches:
            self._sampler = data.BatchSampler(watched, sampler.batch_size, sampler.drop_last)
        self._is_torchs = _way_of(watched.sampler) in _TAKE_A_GENERATOR | _DRAW_NOTHING
        self._steps, self._drawn, self._ended, self._digest = deque[SamplerStep](), 0, False, 0
        self._due = this.place.batches
        self._free = 0.0  # steps that may be drawn at any time
        self.skipped: list[SamplerStep] = []
        self._begin(generator)
        if this.place.batches:
            self._skip(needs)
        self._draw_to(self._due + window)

    def _begin(self, generator: Any) -> None:
        """Starts the sampler and draws the pass's seed, in torch's order."""
        start = self._this.start
        self._borrowed = self._own = None
        if "globals" not in start:
            start["globals"] = States.current().saved()
        elif self._is_torchs:
            self._own = States.load(start["globals"]).generator()
        else:
            self._borrowed = Borrowed(States.load(start["globals"]), start["private"])
        self.for_workers = None  # a generator that gives torch's loader the same seed

        def begin() -> None:
            if not self._is_torchs:
                self._noting_draws(self._start_sampler)
            if not start["continued"]:
                source = generator or self._own or torch.default_generator
                self.for_workers = torch.Generator().set_state(source.get_state())
                start["seed"] = draw_seed(source)
                if self._window and not start["private"] and not self._is_torchs:
                    self._start_sampler()  # torch starts it twice for new workers

        self._borrowed.run(begin) if self._borrowed else begin()

    def _start_sampler(self) -> None:
        self._indices: Iterator[Any] = iter(self._sampler)

    def _noting_draws(self, code: Callable[[], None]) -> None:
        """Runs a sampler that is not torch's own."""
        before = Draws()
        code()
        self._this.note_draws(before.libraries(Draws()))

    def _before_first_draw(self) -> None:
        """Saves or restores generators: without workers, the program may have drawn meanwhile."""
        start, sampler = self._this.start, self._watched.sampler
        if "first" in start:
            first = States.load(start["first"])
            self._own = self._own and first.generator()
            self._borrowed = self._borrowed and Borrowed(first, False)
        elif not (self._own or self._borrowed or start["private"] or self._window):
            start["first"] = States.current().saved()
        if getattr(sampler, "generator", None) is not None:
            self._this.note_draws({"generators"})
        elif _way_of(sampler) in _TAKE_A_GENERATOR:
            self._this.note_draws({"torch"})
        if not self._is_torchs:
            return
        if self._own and _way_of(sampler) in _TAKE_A_GENERATOR and sampler.generator is None:
            self._watched.sampler = copy.copy(sampler)
            if isinstance(sampler, data.RandomSampler):  # as it would from the global one
                self._own = torch.Generator().manual_seed(draw_seed(self._own))
            self._watched.sampler.generator = self._own
        self._start_sampler()

    def _free_steps(self, sampler: Any) -> float:
        if not self._is_torchs:
            return math.inf if self._watched.is_decided else 0
        if isinstance(sampler, data.RandomSampler) and sampler.generator is not None:
            # It draws from that generator again at its end, and with replacement all along.
            once = not sampler.replacement and len(sampler) <= len(sampler.data_source)
            return len(self._given) - 1 if once else 0
        return math.inf

    def _draw_to(self, count: int, replaying: bool = False) -> None:
        if self._drawn >= count or self._ended:
            return
        sampler, is_first = self._watched.sampler, not self._drawn
        if is_first:
            self._before_first_draw()
        draw, borrowed = functools.partial(self._draw, count), self._borrowed
        if not (self._is_torchs or self._free):
            draw = functools.partial(self._noting_draws, draw)
        if borrowed and (replaying or is_first):
            borrowed.run(draw)
        elif borrowed and self._this.start["private"] and not self._free:
            borrowed.run_unless_prefetching(draw, self._this.home)
        else:
            draw()
        if is_first:
            self._free = self._free_steps(sampler)

    def _draw(self, count: int) -> None:
        while self._drawn < count:
            try:
                indices = next(self._indices)
            except StopIteration:
                self._ended = True
                return
            indices = list(indices) if isinstance(indices, Iterator) else indices
            self._digest = _chained(self._digest, indices)
            self._steps.append(SamplerStep(self._drawn, indices, self._digest))
            self._drawn += 1

    def _skip(self, needs: str) -> None:
        place = self._this.place
        self._draw_to(place.batches + self._window, replaying=True)
        done = list(itertools.islice(self._steps, place.batches))
        self._this.check(done[-1].digest if done else 0, needs)
        self.skipped = [step for step in done if step.number not in place.missing]
        left = place.missing.union(range(place.batches, self._drawn))
        self._steps = deque(step for step in self._steps if step.number in left)

    def advance(self) -> None:
        """Draws what torch's loader draws when it is asked for another batch."""
        self._due += 1
        self._draw_to(self._due + self._window)

    def is_ready(self) -> bool:
        """Tells whether `take` may be called before the program asks for another batch."""
        return bool(self._steps) or self._ended or self._drawn < self._free

    def take(self) -> SamplerStep | None:
        self._draw_to(self._drawn + (not self._steps))
        return self._steps.popleft() if self._steps else None

    def is_at_end(self, steps: int) -> bool:
        """Tells whether the pass has only so many steps. Asks the sampler if its length says so."""
        try:
            if steps >= len(self._given):
                self._draw_to(steps + 1)
        except (TypeError, NotImplementedError):  # it has no length
            pass
        return self._ended and self._drawn <= steps
