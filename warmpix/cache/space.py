"""Which slot lies where in the blob, and which must go to make room. Host bookkeeping only.

A slot with holds is never evicted. Pins and leases leave the policy's order alone: a slot that is
named as a victim while held is parked, and rejoins the policy when let go.
"""

import bisect
import itertools

import numpy as np
from numpy.typing import NDArray

from warmpix.cache.columns import (
    ADDRESS,
    DETACHED,
    HEIGHT,
    KEY_WORDS,
    LAYOUT_WORDS,
    LISTED,
    PARKED,
    SPILL,
    WIDTH,
    Columns,
)
from warmpix.cache.index import Index
from warmpix.cache.policies import Policy
from warmpix.cache.regions import Regions
from warmpix.cache.users import Users
from warmpix.device import NO_FENCES, Fences, merge_fences
from warmpix.device.base import NO_ROWS, Ints

# Victims leave scattered holes. Once this share of the blob is free and still no hole is large
# enough, a victim's neighbours go with it, whatever the policy thinks of them. They go at once for
# an image of `_GIANT` times the mean size, which scattered holes would hardly ever add up to.
_SLACK = 0.08
_GIANT = 8
_PATIENCE = 8  # victims that are passed over because their readers are still at work
_NEGLIGIBLE = 0.01  # share of the blob that may lie between held slots without a look at them


class _Stretches:
    """The parts of the blob between held slots: all that eviction can join up."""

    def __init__(self, starts: Ints, ends: Ints) -> None:
        self._starts, self._lengths = starts, ends - starts
        self.longest = int(self._lengths.max())

    def can_take(self, size: int, addresses: Ints) -> NDArray[np.bool_]:
        """Whether the stretch around each address has `size` bytes."""
        return self._lengths[self._starts.searchsorted(addresses, "right") - 1] >= size

    def first_of(self, size: int) -> int | None:
        return int(self._starts[(self._lengths >= size).argmax()]) if size <= self.longest else None


class Space:
    def __init__(self, start: int, capacity: int, columns: Columns, policy: Policy) -> None:
        self.capacity, self.columns, self.policy = capacity, columns, policy
        self.regions, self.users = Regions(start, capacity), Users()
        self.by_key = Index(KEY_WORDS, KEY_WORDS)  # those that are stored or being decoded
        self._by_address = Index(1, LAYOUT_WORDS)  # those that are stored
        self.holds = self.pixel_bytes = self.evictions = 0
        self._start = start

    @property
    def stored(self) -> int:
        return self._by_address.count

    @property
    def nbytes(self) -> int:
        return sum(p.nbytes for p in (self.columns, self.policy, self.by_key, self._by_address))

    def place(self, slots: Ints) -> tuple[int, Fences]:
        """Gives held slots their addresses, as far as there is room.

        Returns how many got one, and what their writer must wait for. They are laid side by side
        where they can be: they tend to leave together, and then cost few operations on the holes.
        """
        regions, sizes = self.regions, self.columns.sizes[slots]
        total = sum(sizes.tolist())
        if len(slots) > 1 and not regions.find(total):
            order = (-sizes).argsort(kind="stable")  # room for one is then room for any later one
            slots, sizes = slots[order], sizes[order]
        offsets = list(itertools.accumulate(sizes.tolist(), initial=0))
        addresses, former_users = self.columns.layouts[:, ADDRESS], NO_FENCES
        first = placed = 0
        impossible = self.capacity + 1  # the least size for which no room was found
        while first < len(slots):
            size, remaining = offsets[first + 1] - offsets[first], total - offsets[first]
            start = None
            if size < impossible:
                start = regions.find(remaining) or regions.roomiest(size)
                start = start or self._make_room(size, remaining)
            if start is None:
                first, impossible = first + 1, min(impossible, size)
                continue
            last = bisect.bisect(offsets, offsets[first] + regions.holes[start]) - 1
            shift = start - offsets[first]
            addresses[slots[first:last]] = list(map(shift.__add__, offsets[first:last]))
            if fences := regions.take(start, offsets[last] - offsets[first]):
                former_users = merge_fences(former_users, fences.values())
            first, placed = last, placed + last - first
        return placed, former_users

    def store(self, slots: Ints) -> None:
        """For slots that have been written in the blob."""
        self._by_address.add(self.columns.layouts, slots)
        self.pixel_bytes += self._pixel_bytes(slots)
        self.relist(slots)

    def relist(self, slots: Ints) -> None:
        self.columns.states[slots] = LISTED
        self.policy.insert(slots)

    def _pixel_bytes(self, slots: Ints) -> int:
        layouts = self.columns.layouts.take(slots, 0)
        return 3 * int(layouts[:, HEIGHT].dot(layouts[:, WIDTH]))

    def withdraw(self, slots: Ints) -> int:
        """Takes stored slots' keys away, and frees those that are not held. Returns as `vacate`."""
        columns = self.columns
        self.by_key.remove(columns.keys, slots)
        self._by_address.remove(columns.layouts, slots)
        self.policy.remove(slots)
        self.pixel_bytes -= self._pixel_bytes(slots)
        holds = columns.holds[slots]
        if np.count_nonzero(holds):  # guard: hold-keeps-memory
            columns.states[slots] = DETACHED
            slots = slots[holds == 0]
        columns.give_back(slots)
        return self.vacate(slots)

    def vacate(self, slots: Ints) -> int:
        """Gives slots' memory back to the blob. Returns the largest hole that this leaves, or 0."""
        if not len(slots):
            return 0
        columns, regions = self.columns, self.regions
        users, addresses = self.users.of(columns.users[slots]), columns.layouts[:, ADDRESS]
        starts = addresses[slots]
        ends = starts + columns.sizes[slots]
        addresses[slots] = 0
        if len(slots) > 1:  # neighbours are given back as one
            starts.sort()
            ends.sort()
            apart = np.ones(len(slots) + 1, bool)
            apart[1:-1] = starts[1:] != ends[:-1]
            starts, ends = starts[apart[:-1]], ends[apart[1:]]
        runs = zip(starts.tolist(), ends.tolist(), strict=True)
        holes = [regions.give(start, end - start, users) for start, end in runs]
        return max(holes, key=regions.holes.__getitem__)

    def held_in_blob(self) -> Ints:
        slots = self.columns.holds.nonzero()[0]
        layouts = self.columns.layouts.take(slots, 0)
        return slots.compress((layouts[:, ADDRESS] != 0) & (layouts[:, SPILL] == 0))

    def _stretches(self) -> _Stretches:
        held = self.held_in_blob()
        starts = self.columns.layouts[held, ADDRESS]
        ends = np.append(starts + self.columns.sizes[held], self._start)
        return _Stretches(np.sort(ends), np.sort(np.append(starts, self._start + self.capacity)))

    def _evict(self, slots: Ints) -> int:
        self.evictions += len(slots)
        return self.withdraw(slots)

    def _make_room(self, size: int, remaining: int) -> int | None:
        """The start of a hole of `size`, made by eviction. More is `remaining` to be placed."""
        if not self.policy.evicts:
            return None
        regions, slack = self.regions, self.capacity * _SLACK
        stretches = self._stretches() if self.holds * size > self.capacity * _NEGLIGIBLE else None
        if stretches and size > stretches.longest:
            return None
        giant = size * self.stored > _GIANT * (self.capacity - regions.free_bytes)
        wanted = size if giant else max(size, remaining - regions.free_bytes)
        while len(victims := self._victims(wanted, size, stretches)):
            hole, wanted = self._evict(victims), size
            if regions.holes[hole] >= size:
                return hole
            if (giant or regions.free_bytes >= size + slack) and self._clear_from(hole, size):
                return hole
            if giant or regions.free_bytes >= size + 2 * slack:
                break
        gap = (stretches or self._stretches()).first_of(size)
        return gap if gap is not None and self._clear_from(gap, size) else None

    def _victims(self, wanted: int, size: int, stretches: _Stretches | None) -> Ints:
        """The policy's first choices that are not held, to a total of `wanted` bytes.

        Those that lie where `size` bytes can never be had are spared. So are a few that are still
        being read, if others can take their place.
        """
        columns, chosen, still_read, spared = self.columns, [], NO_ROWS, NO_ROWS
        while wanted > 0 and not len(spared) and len(slots := self.policy.victims(wanted)):
            holds = columns.holds[slots]
            if np.count_nonzero(holds):
                columns.states[slots[holds > 0]] = PARKED
                slots = slots[holds == 0]
            if stretches:
                useful = stretches.can_take(size, columns.layouts[slots, ADDRESS])
                slots, spared = slots[useful], slots[~useful]
            busy = self.users.busy(columns.users[slots])
            if busy is not None and len(still_read) + np.count_nonzero(busy) <= _PATIENCE:
                slots, still_read = slots[~busy], np.append(still_read, slots[busy])
            chosen.append(slots)
            wanted -= sum(columns.sizes[slots].tolist())
        if len(still_read) or len(spared):
            needed = columns.sizes[still_read].cumsum().searchsorted(wanted) + (wanted > 0)
            chosen.append(still_read[:needed])
            self.relist(np.append(spared, still_read[needed:]))
        return chosen[0] if len(chosen) == 1 else np.concatenate([NO_ROWS, *chosen])

    def _clear_from(self, start: int, size: int) -> bool:
        """Evicts all that lies in the `size` bytes from `start`, or nothing if any is held."""
        columns, in_the_way, address = self.columns, [], start
        while address < start + size:
            if address in self.regions.holes:
                address += self.regions.holes[address]
                continue
            (slot,), found = self._by_address.find(columns.layouts, np.array([address]))
            if not found or columns.holds[slot]:
                return False
            in_the_way.append(slot)
            address += int(columns.sizes[slot])
        self._evict(np.array(in_the_way, np.int64))
        return True
