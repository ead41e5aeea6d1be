"""Where slots lie in the blob, and the holes between them: a pool with segregated fits.

Slots are linked in the order of their addresses, from FIRST to LAST, which mark the blob's ends. A
hole goes by the slot that it follows, so giving one back joins its holes by itself. Holes are
binned by size, sixteen bins to each power of two, so no operation depends on how many there are.
"""

import numpy as np
from numpy.typing import NDArray

from warmpix.cache.columns import ADDRESS, FIRST, LAST, Columns, grown
from warmpix.device.base import NO_ROWS, Ints
from warmpix.device.native import leaf

_LEFT, _RIGHT, _BEFORE, _AFTER = range(4)  # a node's neighbours: in the blob, and in its hole's bin
_NONE = -1
_BINS = 1024
_SAMPLES = 8  # of the holes in a size's own bin, which may be a little too small

Links = NDArray[np.int32]


def _bin_of(size: int) -> int:
    shift = max(size.bit_length() - 5, 0)
    return (shift << 4) + (size >> shift)


class _Blob:
    def __init__(self, nodes: Links, bins: Links, layouts: Ints, sizes: Ints) -> None:
        self.nodes, self.bins, self.starts, self.sizes = nodes, bins, layouts[:, ADDRESS], sizes

    def between(self, left: int, right: int) -> int:
        return int(self.starts[right] - self.starts[left] - self.sizes[left])

    def hole_after(self, slot: int) -> int:
        return self.between(slot, self.nodes[slot, _RIGHT])

    def link_hole(self, slot: int) -> None:
        if size := self.hole_after(slot):
            first = self.bins[_bin_of(size)]
            self.nodes[slot, _BEFORE:] = _NONE, first
            if first != _NONE:
                self.nodes[first, _BEFORE] = slot
            self.bins[_bin_of(size)] = slot

    def unlink_hole(self, slot: int) -> None:
        if size := self.hole_after(slot):
            before, after = self.nodes[slot, _BEFORE:].tolist()
            if before == _NONE:
                self.bins[_bin_of(size)] = after
            else:
                self.nodes[before, _AFTER] = after
            if after != _NONE:
                self.nodes[after, _BEFORE] = before

    def find_hole(self, size: int) -> int:
        slot = int(self.bins[_bin_of(size)])
        for _ in range(_SAMPLES):
            if slot == _NONE:
                break
            if self.hole_after(slot) >= size:
                return slot
            slot = int(self.nodes[slot, _AFTER])
        larger = self.bins[_bin_of(size) + 1 :]
        return int(larger[(larger != _NONE).argmax()])


@leaf
def regions_fit(
    nodes: Links, bins: Links, layouts: Ints, sizes: Ints, slots: Ints, left_over: Ints
) -> int:
    """Puts each slot at the front of a close-fitting hole, if there is one. Returns their bytes."""
    blob, taken = _Blob(nodes, bins, layouts, sizes), 0
    for at, slot in enumerate(slots.tolist()):
        left = blob.find_hole(size := int(sizes[slot]))
        left_over[at] = left == _NONE
        if left != _NONE:
            right = nodes[left, _RIGHT]
            blob.unlink_hole(left)
            blob.starts[slot] = blob.starts[left] + sizes[left]
            nodes[slot, :_BEFORE] = left, right
            nodes[left, _RIGHT] = nodes[right, _LEFT] = slot
            blob.link_hole(slot)
            taken += size
    return taken


@leaf
def regions_vacate(nodes: Links, bins: Links, layouts: Ints, sizes: Ints, slots: Ints) -> int:
    """Takes the slots out, and sets their addresses to 0. Returns their bytes."""
    blob = _Blob(nodes, bins, layouts, sizes)
    for slot in slots.tolist():
        left, right = nodes[slot, :_BEFORE].tolist()
        blob.unlink_hole(left)
        blob.unlink_hole(slot)
        nodes[left, _RIGHT], nodes[right, _LEFT] = right, left
        blob.link_hole(left)
        blob.starts[slot] = 0
    return int(sizes[slots].sum())


@leaf
def regions_widen(
    nodes: Links,
    bins: Links,
    layouts: Ints,
    sizes: Ints,
    holds: Links,
    anchors: Ints,
    wanted: Ints,
    spans: Ints,
) -> int:
    """For each anchor, the first and the number of the unheld slots around it that would leave
    a hole of the `wanted` size. That number is 0 if they cannot. Returns how many can."""
    blob = _Blob(nodes, bins, layouts, sizes)
    for at, (anchor, size) in enumerate(zip(anchors.tolist(), wanted.tolist(), strict=True)):
        (left, right), length = nodes[anchor, :_BEFORE].tolist(), 1
        while length and blob.between(left, right) < size:
            length += 1
            if right != LAST and not holds[right]:
                right = nodes[right, _RIGHT]
            elif left != FIRST and not holds[left]:
                left = nodes[left, _LEFT]
            else:
                length = 0
        spans[at] = nodes[left, _RIGHT], length
    return int(np.count_nonzero(spans[:, 1]))


@leaf
def regions_list(nodes: Links, spans: Ints, out: Ints) -> None:
    at = 0
    for slot, length in spans.tolist():
        for _ in range(length):
            out[at], slot, at = slot, nodes[slot, _RIGHT], at + 1


class Regions:
    def __init__(self, columns: Columns, start: int, size: int) -> None:
        self._columns, self.free_bytes = columns, size
        self._nodes = np.array(
            [(_NONE, LAST, _NONE, _NONE), (FIRST, _NONE, _NONE, _NONE)], np.int32
        )
        self._bins = np.full(_BINS, _NONE, np.int32)
        columns.layouts[[FIRST, LAST], ADDRESS] = start, start + size
        _Blob(*self._arrays()).link_hole(FIRST)

    @property
    def nbytes(self) -> int:
        return self._nodes.nbytes

    def grow(self) -> None:
        self._nodes = grown(self._nodes, len(self._columns))

    def _arrays(self) -> tuple[Links, Links, Ints, Ints]:
        return self._nodes, self._bins, self._columns.layouts, self._columns.sizes

    def fit(self, slots: Ints) -> Ints:
        """Gives slots their addresses, and returns those that found no hole."""
        left_over = np.empty_like(slots)
        self.free_bytes -= regions_fit(*self._arrays(), slots, left_over)
        return slots.compress(left_over)

    def vacate(self, slots: Ints) -> None:
        self.free_bytes += regions_vacate(*self._arrays(), slots)

    def widen(self, anchors: Ints, wanted: Ints) -> tuple[Ints, int]:
        """As `regions_widen`: the spans, and how many are not empty."""
        spans = np.empty((len(anchors), 2), np.int64)
        return spans, regions_widen(*self._arrays(), self._columns.holds, anchors, wanted, spans)

    def slots_of(self, spans: Ints) -> Ints:
        slots = np.empty(spans[:, 1].sum(), np.int64)
        regions_list(self._nodes, spans, slots)
        return np.unique(slots)

    def longest_stretch(self, held: Ints) -> tuple[int, Ints]:
        """The most bytes that lie between two `held` slots, and the first slot there, if any."""
        starts, sizes = self._columns.layouts[:, ADDRESS], self._columns.sizes
        bounds = np.concatenate([[FIRST], held[starts[held].argsort()], [LAST]])
        lengths = starts[bounds[1:]] - starts[bounds[:-1]] - sizes[bounds[:-1]]
        at = lengths.argmax()
        first = self._nodes[bounds[at], _RIGHT]
        return int(lengths[at]), NO_ROWS if first == bounds[at + 1] else np.array([first], np.int64)
