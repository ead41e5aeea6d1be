"""Which entry lies where in the blob, and which must go to make room. Host bookkeeping only.

An entry with holds is never evicted. Pins and leases leave the policy's order alone: an entry
that is named as a victim while held is dropped from the policy, and rejoins it when let go. So
no held entry is looked at twice, however many there are.
"""

import itertools
from collections.abc import Iterable, Sequence
from operator import attrgetter

from warmpix.cache.entry import NO_FENCES, Entry
from warmpix.cache.policies import Policy
from warmpix.cache.regions import Regions
from warmpix.device import Fences, merge_fences

# Victims leave scattered holes. Once this share of the blob is free and still no hole is large
# enough, the victim's neighbours go with it, whatever the policy thinks of them.
_SLACK = 0.08
_PATIENCE = 8  # victims that are passed over because their readers are still at work
_ADDRESS = attrgetter("address")


class Space:
    def __init__(self, start: int, capacity: int, policy: Policy) -> None:
        self.capacity = capacity
        self.policy = policy
        self.regions = Regions(start, capacity)
        self.entries: dict[str, Entry] = {}
        self.held: set[Entry] = set()  # of those in the blob
        self.pixel_bytes = 0
        self.evictions = 0
        self._start = start
        self._slack = capacity * _SLACK
        self._by_address: dict[int, Entry] = {}

    def place(self, entries: Sequence[Entry]) -> Fences:
        """Gives new, held entries their addresses, as far as there is room.

        Returns what their writer must wait for. Entries are laid side by side where they can be:
        they tend to leave together, and a batch then costs few operations on the holes.
        """
        regions = self.regions
        sizes = [entry.size for entry in entries]
        remaining = sum(sizes)
        if self.policy.evicts and remaining > regions.free_bytes:
            ordinary = sum([size for size in sizes if size <= self._slack])
            self._evict(self._victims(ordinary - regions.free_bytes))
        former_users = NO_FENCES
        first = 0
        while first < len(entries):
            size = entries[first].size
            start = regions.find(remaining) or regions.find(size) or self._make_room(size)
            if start is None:
                first, remaining = first + 1, remaining - size
                continue
            address, end, last = start, start + regions.holes[start], first
            for entry in itertools.islice(entries, first, None):
                if address + entry.size > end:
                    break
                entry.address = address
                address += entry.size
                last += 1
            self.held.update(entries[first:last])
            first, remaining = last, remaining - (address - start)
            if fences := regions.take(start, address - start):
                former_users = merge_fences(former_users, fences.values())
        return former_users

    def publish(self, entries: Iterable[Entry]) -> None:
        """Those that lie in the blob."""
        by_key, by_address, insert = self.entries, self._by_address, self.policy.insert
        pixel_bytes = 0
        for entry in entries:
            if entry.overflow is not None:
                continue
            key = entry.key
            if by_key.setdefault(key, entry) is not entry:
                self.withdraw([by_key[key]])
                by_key[key] = entry
            by_address[entry.address] = entry
            entry.resident = entry.listed = True
            pixel_bytes += entry.nbytes
            insert(key, entry.size)
        self.pixel_bytes += pixel_bytes

    def withdraw(self, entries: Iterable[Entry]) -> int:
        """Takes entries' keys away, and frees those that are not held. Returns the last hole."""
        unheld = []
        for entry in entries:
            del self.entries[entry.key], self._by_address[entry.address]
            self.pixel_bytes -= entry.nbytes
            if entry.listed:
                self.policy.remove(entry.key)
            entry.resident = entry.listed = False
            if not entry.holds:  # guard: hold-keeps-memory
                unheld.append(entry)
        return self._vacate(unheld)

    def let_go(self, entry: Entry) -> None:
        """The last hold has ended on an entry that the policy does not know of."""
        if entry.resident:
            self._relist(entry)
        else:
            self._vacate([entry])

    def _vacate(self, entries: list[Entry]) -> int:
        """Neighbours with the same users are given back as one."""
        start = end = hole = 0
        users = NO_FENCES
        for entry in sorted(entries, key=_ADDRESS):
            if entry.address != end or entry.users is not users:
                if end:
                    self.regions.give(start, end - start, users)
                start, users = entry.address, entry.users
            end = entry.address + entry.size
        if end:
            hole = self.regions.give(start, end - start, users)
        return hole

    def _relist(self, entry: Entry) -> None:
        entry.listed = True
        self.policy.insert(entry.key, entry.size)

    def _evict(self, entries: list[Entry]) -> int:
        self.evictions += len(entries)
        return self.withdraw(entries)

    def _make_room(self, size: int) -> int | None:
        """The start of a hole of `size`, made by eviction."""
        regions, slack = self.regions, self._slack
        if not self.policy.evicts or (size > slack and self._first_gap(size) is None):
            return None  # spare the cache an eviction that cannot help
        while victims := self._victims(1):
            hole = self._evict(victims)
            if regions.holes[hole] >= size:
                return hole
            if regions.free_bytes >= size + slack and self._clear_from(hole, size):
                return hole
            if regions.free_bytes >= size + 2 * slack:
                break
        gap = self._first_gap(size) if regions.free_bytes >= size else None
        return gap if gap is not None and self._clear_from(gap, size) else None

    def _victims(self, wanted: int) -> list[Entry]:
        """The policy's first choices that are not held, to a total of `wanted` bytes.

        A few that are still being read are passed over, if others can take their place.
        """
        victims: list[Entry] = []
        still_read: list[Entry] = []
        next_key, done = self.policy.victim, NO_FENCES  # entries used together share their users
        while wanted > 0 and (key := next_key()) is not None:
            entry = self.entries[key]
            entry.listed = False
            if entry.holds:
                continue
            users = entry.users
            if users and (users is done or all(fence.done() for fence in users.values())):
                entry.users, done = NO_FENCES, users
            if entry.users:
                still_read.append(entry)
                if len(still_read) <= _PATIENCE:
                    continue
                entry = still_read.pop(0)
            victims.append(entry)
            wanted -= entry.size
        for entry in still_read:
            if wanted > 0:
                victims.append(entry)
                wanted -= entry.size
            else:
                self._relist(entry)
        return victims

    def _clear_from(self, start: int, size: int) -> bool:
        """Evicts all that lies in the `size` bytes from `start`, or nothing if any is held."""
        in_the_way, address = [], start
        while address < start + size:
            if address in self.regions.holes:
                address += self.regions.holes[address]
                continue
            entry = self._by_address.get(address)
            if entry is None or entry.holds:
                return False
            in_the_way.append(entry)
            address += entry.size
        self._evict(in_the_way)
        return True

    def _first_gap(self, size: int) -> int | None:
        """The start of the first stretch of `size` bytes in which nothing is held."""
        start = self._start
        for entry in sorted(self.held, key=_ADDRESS):
            if entry.address - start >= size:
                return start
            start = entry.address + entry.size
        return start if self._start + self.capacity - start >= size else None
