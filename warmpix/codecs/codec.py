"""What the engine asks of a decoder that writes into device memory.

For each group of files, which ingest.py uploads and hashes, in this order:

    inspect       takes the group on
    read_headers  queues the look at its files, once they have been sent
    plan          puts the misses into rounds, and rejects those that the codec leaves to Pillow
    then for each round: begin, decode, rejections

Only `plan` and `rejections` wait, so the engine can overlap several groups.

The plan sets apart the files that take long. They are started at once, and have a plan and rounds
of their own, for which another thread waits, or the caller if it has nothing else to do.

PNGs are all of that kind. Their codec takes them over from the plan's rejections.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from warmpix.codecs.ingest import StagedFiles
from warmpix.device import Fence, Stream
from warmpix.device.base import Ints
from warmpix.sources.keys import Options

Rejected: TypeAlias = dict[int, str]  # by place: why Pillow is to decode the file
AskOrientation: TypeAlias = Callable[[bytes], int]  # 1 to 8, or 0 for a file that Pillow refuses


class Round(NamedTuple):
    """Files of a group that are decoded together."""

    decoder: str
    places: Ints  # in rising order
    sides: Ints  # each one's height and width, once it is upright
    modes: Ints  # as core/images.py numbers them

    def part(self, which: slice | Ints) -> "Round":
        return Round(self.decoder, self.places[which], self.sides[which], self.modes[which])

    def halves(self) -> list["Round"]:
        middle = len(self.places) // 2
        return [self.part(slice(middle)), self.part(slice(middle, None))]


class DecodePlan(NamedTuple):
    rounds: list[Round]
    rejected: Rejected
    slow: Sequence["SlowDecoding"] = ()


class Decoding:
    """Files in a codec's hands, and their rounds. It must be closed."""

    stream: Stream  # on which its rounds run, once one is planned
    guessed = False  # the round that was last begun took more scratch than it needs

    def begin(self, work: Round) -> None:
        """Queues all of a round that needs no targets."""
        raise NotImplementedError

    def decode(self, work: Round, targets: Ints) -> None:
        """Queues the writing of a round's pixels to `targets`, which must be valid on `stream`."""
        raise NotImplementedError

    def rejections(self, work: Round, written: Fence) -> Rejected:
        """The files whose pixels cannot be trusted. `written` must follow `decode` on `stream`."""
        raise NotImplementedError

    def losses(self, places: Ints) -> list[str]:
        """What these decoded files had and their pixels have not, for the statistics."""
        return []

    def close(self) -> None:
        """Frees the scratch. Blocks only if work was given up."""
        return


class Inspection(Decoding):
    """One group's way through a codec. The base leaves every file to Pillow."""

    def read_headers(self, may_start_early: bool) -> None:
        """Queues the look at the files. With `may_start_early`, it may decode before `plan`."""
        return

    def plan(self, wanted: Ints) -> DecodePlan:
        """Sorts the files at `wanted`, which may be none, into rounds and rejections."""
        return DecodePlan([], dict.fromkeys(wanted.tolist(), ""))


class SlowDecoding(Decoding, ABC):
    """Decodes the slow files of a group. It may outlive the group's inspection."""

    places: Ints
    brief = False  # a caller may wait for it without looking for Ctrl-C

    @abstractmethod
    def start(self, timeout: float) -> bool:
        """Queues the slow work. Returns False if there was no room for it in so many seconds."""

    @abstractmethod
    def plan(self) -> DecodePlan:
        """Sleeps until that work is done."""


class Codec:
    """A decoder to device memory. The base decodes nothing, and leaves every file to Pillow."""

    needs_host_bytes = False  # as well as the upload

    def inspect(self, staged: StagedFiles, options: Options) -> Inspection:
        """Takes a group on. Close the inspection before `staged`."""
        return Inspection()

    def close(self) -> None:
        pass
