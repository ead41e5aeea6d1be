"""Which slots get room in the blob, and which must go to make it. Host bookkeeping only.

A slot with holds is never evicted. Pins and leases leave the policy's order alone: a slot that is
named as a victim while held is parked, and rejoins the policy when let go.
"""

import itertools

import numpy as np

from warmpix.cache.columns import (
    ADDRESS,
    DETACHED,
    HEIGHT,
    KEY_WORDS,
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
from warmpix.device import NO_FENCES, Fences
from warmpix.device.base import NO_ROWS, Ints

# Victims leave scattered holes. Once this share of the blob is free and still no hole is large
# enough, a victim's neighbours go with it, whatever the policy thinks of them. They go at once for
# an image of `_GIANT` times the mean size, which scattered holes would hardly ever add up to.
_SLACK = 0.08
_GIANT = 8
_PATIENCE = 8  # victims that are passed over because their readers are still at work


class Space:
    def __init__(self, start: int, capacity: int, columns: Columns, policy: Policy) -> None:
        self.capacity, self.columns, self.policy = capacity, columns, policy
        self.regions, self.users = Regions(columns, start, capacity), Users()
        self.by_key = Index(KEY_WORDS, KEY_WORDS)  # those that are stored or being decoded
        self.stored = self.pixel_bytes = self.evictions = 0

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.columns, self.policy, self.by_key, self.regions))

    def take_free(self, count: int) -> Ints:
        length, slots = len(self.columns), self.columns.take_free(count)
        if len(self.columns) > length:
            self.policy.grow()
            self.regions.grow()
        return slots

    def place(self, slots: Ints) -> tuple[int, Fences]:
        """Gives held slots their addresses, as far as there is room.

        Returns how many got one, and what their writer must wait for.
        """
        columns = self.columns
        left = self.regions.fit(slots)
        refused = self._make_room(left) if len(left) and self.policy.evicts else len(left)
        if not self.users.in_holes:
            return len(slots) - refused, NO_FENCES
        placed = slots.compress(columns.layouts[slots, ADDRESS])
        starts = columns.layouts[placed, ADDRESS]
        return len(placed), self.users.of_holes(starts, starts + columns.sizes[placed])

    def _make_room(self, left: Ints) -> int:
        """Evicts until these slots have their addresses. Returns how many never can."""
        regions, sizes, refused = self.regions, self.columns.sizes, 0
        if len(left) > 1:
            left = left[(-sizes[left]).argsort(kind="stable")]
        for attempt in itertools.count():
            if not len(left):
                break
            wanted = sizes[left]
            largest, total = wanted.item(0), sum(wanted.tolist())
            giant_size = _GIANT * (self.capacity - regions.free_bytes) // max(self.stored, 1)
            giant = largest > giant_size
            victims = NO_ROWS
            if not giant and regions.free_bytes < total + self.capacity * _SLACK:
                # Those that are still left need holes to join, which more victims give sooner.
                more = attempt > 0 and len(left) > 1
                victims = self._useful_victims(total * (1 + more), largest)
            if not len(victims):
                count = int(np.count_nonzero(wanted > giant_size)) if giant else len(left)
                victims = self._with_neighbours(self._victims(total, count), wanted)
            if not len(victims):  # all those lie between held slots that are too close together
                longest, anchor = regions.longest_stretch(self.held_in_blob())
                possible = (wanted <= longest) & (len(anchor) > 0)
                refused += len(left) - int(np.count_nonzero(possible))
                left = left[possible]
                if not len(left):
                    break
                if possible[0]:
                    victims = regions.slots_of(regions.widen(anchor, wanted[:1])[0])
            self.evictions += len(victims)
            self.withdraw(victims)
            left = regions.fit(left)
        return refused

    def _useful_victims(self, total: int, largest: int) -> Ints:
        """Those are spared that lie where `largest` bytes can never be had."""
        victims = self._victims(total)
        spans, useful = self.regions.widen(victims, np.full(len(victims), largest))
        if useful == len(victims):
            return victims
        self.relist(victims[spans[:, 1] == 0])
        return victims[spans[:, 1] > 0]

    def _with_neighbours(self, anchors: Ints, wanted: Ints) -> Ints:
        """Each anchor, with all that must go beside it for one of the `wanted` sizes."""
        spans, _ = self.regions.widen(anchors, wanted[: len(anchors)])
        victims = self.regions.slots_of(spans)
        self.relist(np.setdiff1d(anchors, victims))
        return victims

    def _victims(self, wanted: int, most: int = 1 << 62) -> Ints:
        """The policy's first choices that are not held, up to `wanted` bytes or `most` slots.

        A few that are still being read are passed over, if others can take their place.
        """
        columns, chosen, still_read = self.columns, [], NO_ROWS
        while wanted > 0 and most > 0 and len(slots := self.policy.victims(wanted, most)):
            holds = columns.holds[slots]
            if np.count_nonzero(holds):
                columns.states[slots[holds > 0]] = PARKED
                slots = slots[holds == 0]
            busy = self.users.busy(columns.users[slots])
            if busy is not None and len(still_read) + np.count_nonzero(busy) <= _PATIENCE:
                slots, still_read = slots[~busy], np.append(still_read, slots[busy])
            chosen.append(slots)
            wanted, most = wanted - sum(columns.sizes[slots].tolist()), most - len(slots)
        if len(still_read):
            needed = min(
                columns.sizes[still_read].cumsum().searchsorted(wanted) + (wanted > 0), most
            )
            chosen.append(still_read[:needed])
            self.relist(still_read[needed:])
        return chosen[0] if len(chosen) == 1 else np.concatenate([NO_ROWS, *chosen])

    def store(self, slots: Ints) -> None:
        """For slots that have been written in the blob."""
        self.stored += len(slots)
        self.pixel_bytes += self._pixel_bytes(slots)
        self.relist(slots)

    def relist(self, slots: Ints) -> None:
        self.columns.states[slots] = LISTED
        self.policy.insert(slots)

    def _pixel_bytes(self, slots: Ints) -> int:
        layouts = self.columns.layouts.take(slots, 0)
        return 3 * int(layouts[:, HEIGHT].dot(layouts[:, WIDTH]))

    def withdraw(self, slots: Ints) -> None:
        """Takes stored slots' keys away, and frees those that are not held."""
        columns = self.columns
        self.by_key.remove(columns.keys, slots)
        self.policy.remove(slots)
        self.stored -= len(slots)
        self.pixel_bytes -= self._pixel_bytes(slots)
        holds = columns.holds[slots]
        if np.count_nonzero(holds):  # guard: hold-keeps-memory
            columns.states[slots] = DETACHED
            slots = slots[holds == 0]
        columns.give_back(slots)
        self.vacate(slots)

    def vacate(self, slots: Ints) -> None:
        """Gives slots' memory back to the blob."""
        columns = self.columns
        if (busy := self.users.busy(columns.users[slots])) is not None:
            starts, numbers = columns.layouts[slots[busy], ADDRESS], columns.users[slots[busy]]
            ends = starts + columns.sizes[slots[busy]]
            self.users.leave_in_holes(starts, ends, numbers)  # guard: holes-keep-users
        self.regions.vacate(slots)

    def held_in_blob(self) -> Ints:
        slots = self.columns.holds.nonzero()[0]
        layouts = self.columns.layouts.take(slots, 0)
        return slots.compress((layouts[:, ADDRESS] != 0) & (layouts[:, SPILL] == 0))
