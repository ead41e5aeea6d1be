"""Which entry lies where in the blob, and which must go to make room. Host bookkeeping only.

An entry with holds is never evicted. Pins and leases leave the policy's order alone: an entry
that is named as a victim while held is dropped from the policy, and rejoins it when let go. So
no held entry is looked at twice, however many there are.
"""

from warmpix.cache.entry import NO_FENCES, Entry
from warmpix.cache.policies import Policy
from warmpix.cache.regions import Regions
from warmpix.device import Fences

# Victims leave scattered holes. Once this share of the blob is free and still no hole is large
# enough, the victim's neighbours go with it, whatever the policy thinks of them.
_SLACK = 0.08
_PATIENCE = 8  # victims that are passed over because their readers are still at work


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
        self._by_address: dict[int, Entry] = {}

    def place(self, entry: Entry) -> Fences | None:
        """Gives a new, held entry its address. Returns what its writer must wait for, or None
        if there is no room."""
        start = self.regions.find(entry.size)
        if start is None and self.policy.evicts:
            start = self._make_room(entry.size)
        if start is None:
            return None
        entry.address = start
        self.held.add(entry)
        return self.regions.take(start, entry.size)

    def publish(self, entry: Entry) -> None:
        if former := self.entries.get(entry.key):
            self.withdraw(former)
        self.entries[entry.key] = self._by_address[entry.address] = entry
        entry.resident = entry.listed = True
        self.pixel_bytes += entry.shape[0] * entry.shape[1] * entry.shape[2]
        self.policy.insert(entry.key, entry.size)

    def withdraw(self, entry: Entry) -> int | None:
        """Takes an entry's key away. Returns the hole that it leaves, unless it is still held."""
        del self.entries[entry.key], self._by_address[entry.address]
        self.pixel_bytes -= entry.shape[0] * entry.shape[1] * entry.shape[2]
        if entry.listed:
            self.policy.remove(entry.key)
        entry.resident = entry.listed = False
        return None if entry.holds else self._vacate(entry)

    def let_go(self, entry: Entry) -> None:
        """The entry's last hold has ended."""
        self.held.remove(entry)
        if not entry.resident:
            self._vacate(entry)
        elif not entry.listed:
            self._relist(entry)

    def _vacate(self, entry: Entry) -> int:
        users, entry.users = entry.users, NO_FENCES
        return self.regions.give(entry.address, entry.size, users)

    def _relist(self, entry: Entry) -> None:
        entry.listed = True
        self.policy.insert(entry.key, entry.size)

    def _evict(self, entry: Entry) -> int:
        self.evictions += 1
        hole = self.withdraw(entry)
        assert hole is not None
        return hole

    def _make_room(self, size: int) -> int | None:
        slack = self.capacity * _SLACK
        if size > slack and self._first_gap(size) is None:
            return None  # spare the cache an eviction that cannot help
        while victim := self._next_victim():
            hole = self._evict(victim)
            if self.regions.holes[hole] >= size:
                return hole
            if self.regions.free_bytes >= size + slack and self._clear_from(hole, size):
                return hole
            if self.regions.free_bytes >= size + 2 * slack:
                break
        gap = self._first_gap(size) if self.regions.free_bytes >= size else None
        return gap if gap is not None and self._clear_from(gap, size) else None

    def _next_victim(self) -> Entry | None:
        """The policy's first choice that is not held, and if possible is no longer being read."""
        still_read: list[Entry] = []
        victim = None
        while len(still_read) < _PATIENCE and (key := self.policy.victim()) is not None:
            entry = self.entries[key]
            entry.listed = False
            if entry.holds:
                continue
            if all(fence.done() for fence in entry.users.values()):
                victim = entry
                break
            still_read.append(entry)
        if victim is None and still_read:
            victim = still_read.pop(0)
        for entry in still_read:
            self._relist(entry)
        return victim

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
        for entry in in_the_way:
            self._evict(entry)
        return True

    def _first_gap(self, size: int) -> int | None:
        """The start of the first stretch of `size` bytes in which nothing is held."""
        start = self._start
        for address, length in sorted((entry.address, entry.size) for entry in self.held):
            if address - start >= size:
                return start
            start = address + length
        return start if self._start + self.capacity - start >= size else None
