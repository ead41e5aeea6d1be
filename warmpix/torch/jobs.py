"""One batch on its way through a loader: what it asks of the engine, and what comes back."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmpix.device.base import aligned
from warmpix.errors import WarmpixError
from warmpix.frontends.boxes import RandomBoxes
from warmpix.ops.seeds import Words
from warmpix.torch.batch_segment import BatchSegment
from warmpix.torch.outputs import Output, SideStreams
from warmpix.torch.placeholders import ViewTransforms
from warmpix.torch.randomness import States
from warmpix.torch.recording import Counts


@dataclass
class Request:
    """Sources, each of which is to be made into the same views."""

    sources: list[Any] | BatchSegment
    views: ViewTransforms
    seeds: Words | None = None  # a row for each view
    boxes: RandomBoxes | None = None  # its scale and ratio; it is drawn by `~seeds`
    flips: NDArray[np.bool_] | None = None


Outputs = Sequence[Sequence[Output]]  # by request and view


def bad_rows(outputs: Sequence[Output]) -> dict[int, WarmpixError]:
    """The sources of a request for which any view failed."""
    return {row: error for output in outputs for row, error in output.errors.items()}


class NothingLeft(Exception):
    """Every sample of a batch is bad."""


class Assembled(NamedTuple):
    batch: Any
    indices: Any  # of the samples that it holds


def without(values: Any, rows: Container[int]) -> Any:
    """The list of `values` but for these rows, or `values` itself if it is None or none go."""
    if values is None or not rows:
        return values
    return [value for row, value in enumerate(values) if row not in rows]


class Job:
    """A batch before its images are made."""

    requests: list[Request]
    number = 0  # of its step in the pass
    digest: int | None = None  # of what the pass has held up to here
    overtakes = False  # whether earlier steps may still come
    indices: Any = None  # of its samples in the data set, if that has indices
    generators: Mapping[int, States] = {}  # its worker's, after it was fetched
    drawn: tuple[dict[int, States], set[str]]  # for a stream: those before, and which it drew from
    refused: Mapping[int, tuple[str, WarmpixError]] = {}  # samples left out by the fetch, by place
    promised: list[Any] | None = None  # its calls of the engine, while they are open

    def name(self, request: int, row: int) -> Any:
        """A source's path, or else words that say which sample it is."""
        raise NotImplementedError

    @property
    def has_images(self) -> bool:
        return True

    @property
    def needs_engine(self) -> bool:
        return bool(self.requests)

    @property
    def counts(self) -> Counts:
        return Counts(sum(len(request.sources) for request in self.requests))

    def decoded(self, outputs: Outputs) -> tuple[int, int]:
        """The bytes that its files take in a cache, and about how many samples they are of."""
        shapes = (one.shape or [0] for views in outputs for one in views[0].results())
        samples = max(len(request.sources) for request in self.requests)
        return sum(aligned(math.prod(shape)) for shape in shapes), samples

    def keep(self) -> None:
        """Readies it for another `assemble`, before the program may change the latest batch."""

    def assemble(self, outputs: Outputs, side: SideStreams | None) -> Assembled:
        """The batch without its bad samples. Raises NothingLeft. It may be called again."""
        raise NotImplementedError


class EmptyJob(Job):
    """A job of which the fetch has left out every sample."""

    def __init__(self) -> None:
        self.requests = []

    @property
    def has_images(self) -> bool:
        return False

    def assemble(self, outputs: Outputs, side: SideStreams | None) -> Assembled:
        raise NothingLeft


class Jobs:
    """The jobs of one pass, from the place that it is resumed at."""

    seed: Callable[[Job], None] | None = None  # gives a job its seeds, unless it comes with them

    def seeded(self, job: Job) -> Job:
        if self.seed and job.promised is None:
            self.seed(job)
        return job

    def advance(self) -> None:
        """Notes that the program asks for another batch."""

    def is_ready(self) -> bool:
        """Tells whether the next job may be taken before the program asks for it."""
        return True

    def arrived(self, count: int) -> list[Job]:
        """Jobs among the next `count` that can be started, although they may not be taken yet."""
        return []

    def take(self) -> Job | None:
        """The next job, or None at the end. An error costs only its step."""
        raise NotImplementedError

    def skipped(self) -> Iterator[Job]:
        """Jobs from before the place, the latest first, to stand in for one that is wholly bad."""
        raise NotImplementedError
