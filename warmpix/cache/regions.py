"""The free parts of the blob: a stream-ordered pool with segregated fits.

Holes are binned by size, sixteen bins to each power of two, and a bitmap finds the next bin that
is not empty, so no operation depends on how many holes there are. Each hole carries the fences
of work that may still touch it. Giving never waits; whoever takes is handed those fences.
"""

from collections import defaultdict

from warmpix.device import NO_FENCES, Fences, merge_fences


def _bin_of(size: int) -> int:
    shift = max(size.bit_length() - 5, 0)
    return (shift << 4) + (size >> shift)


class Regions:
    def __init__(self, start: int, size: int) -> None:
        self.free_bytes = 0
        self.holes: dict[int, int] = {}  # start: size
        self._start_by_end: dict[int, int] = {}
        self._fences: dict[int, Fences] = {}
        self._bins: defaultdict[int, dict[int, None]] = defaultdict(dict)
        self._occupied = 0
        if size:
            self._link(start, size, NO_FENCES)

    def find(self, size: int) -> int | None:
        """The start of a close-fitting hole of at least `size`."""
        index = _bin_of(size)
        bins = self._occupied >> index
        if bins & 1:  # holes in the size's own bin may be a little too small
            start = self._sample(index)
            if self.holes[start] >= size:
                return start
            bins -= 1
        return self._sample(index + (bins & -bins).bit_length() - 1) if bins else None

    def roomiest(self, size: int) -> int | None:
        """The start of one of the largest holes, if that has `size`."""
        if not self._occupied:
            return None
        start = self._sample(self._occupied.bit_length() - 1)
        return start if self.holes[start] >= size else None

    def take(self, start: int, size: int) -> Fences:
        """Takes the front of a hole. Its new user must wait for the fences returned."""
        rest = self.holes[start] - size
        fences = self._unlink(start)
        if fences:
            fences = {stream: fence for stream, fence in fences.items() if not fence.done()}
        if rest:
            self._link(start + size, rest, fences)  # guard: split-keeps-fences
        return fences

    def give(self, start: int, size: int, fences: Fences) -> int:
        """Adds a region, joined to the holes beside it. Returns the start of the joined hole."""
        for neighbour in (start + size, self._start_by_end.get(start)):
            if neighbour in self.holes:
                start, size = min(start, neighbour), size + self.holes[neighbour]
                if theirs := self._unlink(neighbour):
                    fences = merge_fences(theirs, fences.values())  # guard: join-keeps-fences
        self._link(start, size, fences)
        return start

    def _sample(self, index: int) -> int:
        starts = self._bins[index]
        start, _ = starts.popitem()  # iterating would wade through the slots of deleted keys
        starts[start] = None
        return start

    def _link(self, start: int, size: int, fences: Fences) -> None:
        self.holes[start] = size
        self._start_by_end[start + size] = start
        if fences:
            self._fences[start] = fences
        index = _bin_of(size)
        self._bins[index][start] = None
        self._occupied |= 1 << index
        self.free_bytes += size

    def _unlink(self, start: int) -> Fences:
        size = self.holes.pop(start)
        del self._start_by_end[start + size]
        index = _bin_of(size)
        starts = self._bins[index]
        del starts[start]
        if not starts:
            self._occupied ^= 1 << index
        self.free_bytes -= size
        return self._fences.pop(start, NO_FENCES)
