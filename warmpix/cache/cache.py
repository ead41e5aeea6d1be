"""The blob, its stream, and the order of reads and writes. docs/ordering.md has the contract.

A writer calls `reserve`, queues its writes, and calls `publish`. A reader calls `acquire` and
`order_reads`, and queues its reads. Both then `release` with a fence that follows their work.
Any thread may call any method, and only `close` blocks on the device.
"""

import threading
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from warmpix.cache.entry import NO_FENCES, Entry, new_entries
from warmpix.cache.policies import Policy
from warmpix.cache.space import Space
from warmpix.device import Completions, Device, Fence, Fences, Scratch, Stream, merge_fences
from warmpix.device.base import ALIGNMENT
from warmpix.errors import NotCachedError


class Cache:
    def __init__(
        self, device: Device, completions: Completions, capacity: int, policy: Policy
    ) -> None:
        self.device = device
        self.stream = device.new_stream()
        self._completions = completions
        self._blob: int | None = device.reserve(max(capacity, ALIGNMENT))
        self._capacity = capacity
        self._space = Space(self._blob, capacity - capacity % ALIGNMENT, policy)
        self._lock = threading.Lock()
        self._released: deque[tuple[Sequence[Entry], Sequence[Fence]]] = deque()
        self._closed = False
        self._hits = self._rejections = self._pinned = 0

    def __contains__(self, key: object) -> bool:
        return key in self._space.entries

    def __enter__(self) -> Space:
        """Takes the lock. For this class's own methods."""
        self._lock.acquire()
        return self._space

    def __exit__(self, *error: object) -> None:
        self._lock.release()
        if self._released:
            self._apply_releases()

    def reserve(
        self,
        keys: Sequence[str],
        shapes: Sequence[tuple[int, int, int]],
        decoder: str,
        stream: Stream,
    ) -> list[Entry]:
        """Held, unpublished entries that may be written on `stream` from this point on.

        One that the policy refuses, or for which there is no room, gets pooled memory instead.
        """
        entries = new_entries(keys, shapes, decoder)
        with self as space:
            policy, admitted = space.policy, entries
            if policy.selects:
                admitted = [entry for entry in entries if policy.admit(entry.key, entry.nbytes)]
            former_users = space.place(admitted)
            outside = [entry for entry in entries if not entry.address]
            self._rejections += len(outside)
        try:
            for entry in outside:
                entry.overflow = Scratch(self.device, [entry.size], stream)
                entry.address = entry.overflow.addresses[0]
            if waits := [fence for fence in former_users.values() if fence.stream_id != stream.id]:
                for fence in waits:
                    self.stream.wait(fence)  # guard: reuse-after-readers
                stream.follow(self.stream)  # guard: write-after-cache-stream
        except BaseException:
            self.abandon(entries, [*former_users.values()])
            raise
        return entries

    def abandon(self, entries: Sequence[Entry], fences: Sequence[Fence]) -> None:
        """`release` for reserved entries that will not be published."""
        with self as space:
            for entry in entries:
                space.policy.retract(entry.key)
        self.release([entry for entry in entries if entry.address], fences)

    def publish(self, entries: Sequence[Entry], written: Fence) -> None:
        """Makes entries findable. `written` follows their writes. The writer's holds remain."""
        if not written.done():
            self.stream.wait(written)  # guard: ready-after-write
            ready, users = self.stream.record(), {written.stream_id: written}
            self._completions.watch(ready)
            for entry in entries:
                entry.ready = ready
                entry.users = users  # guard: reuse-after-write
        with self as space:
            space.publish(entries)

    def acquire(self, keys: Iterable[str]) -> list[Entry | None]:
        """Looks keys up. Each entry that is found counts as a hit and gains a hold."""
        with self as space:
            found = list(map(space.entries.get, keys))
            hits = list(filter(None, found))
            if not hits:
                return found
            for entry in hits:
                entry.holds += 1
                entry.reads += 1
            space.policy.touch([entry.key for entry in hits if entry.listed])
            space.held.update(hits)
            self._hits += len(hits)
        return found

    def share(self, entry: Entry, hit: bool = True) -> None:
        """One more hold on an entry that the caller holds already."""
        with self:
            entry.holds += 1
            entry.reads += hit
            self._hits += hit

    def order_reads(self, entries: Iterable[Entry], stream: Stream) -> None:
        """Makes held entries valid on `stream`. Settled ones add nothing to it."""
        waited = None
        for entry in entries:
            ready = entry.ready
            if ready is None or ready is waited:
                continue
            if ready.done():
                entry.ready = None
            else:
                stream.wait(ready)  # guard: read-after-ready
                waited = ready

    def release(self, entries: Sequence[Entry], fences: Sequence[Fence]) -> None:
        """Ends one hold on each entry. Their memory is not reused before `fences` are done.

        Finalizers may call this, even on a thread that is inside another method.
        """
        for fence in fences:
            self._completions.watch(fence)
        self._released.append((entries, fences))
        self._apply_releases()

    def _apply_releases(self) -> None:
        # If the lock is taken, its holder comes here on leaving.
        while self._released and self._lock.acquire(blocking=False):
            try:
                while self._released:
                    self._end_holds(*self._released.popleft())
                if self._closed:
                    self._free_blob()
            finally:
                self._lock.release()

    def _end_holds(self, entries: Sequence[Entry], fences: Sequence[Fence]) -> None:
        before: Fences | None = None
        after = NO_FENCES
        unusual: dict[Entry, None] = {}
        for entry in entries:
            if entry.users is not before:  # entries that are used together share one mapping
                before = entry.users
                after = merge_fences(before, fences) if fences else before
            entry.users = after  # guard: release-records
            entry.holds -= 1
            if entry.holds or not entry.listed:
                unusual[entry] = None
        space = self._space
        space.held.difference_update(entries)
        for entry in unusual:
            if entry.overflow is not None:
                if not entry.holds:
                    entry.overflow.free(entry.users.values())
            elif entry.holds:
                space.held.add(entry)
            elif not entry.listed:
                space.let_go(entry)

    def peek(self, key: str) -> Entry | None:
        """For its description only: no hold is taken and no hit counted."""
        return self._space.entries.get(key)

    def listing(self) -> list[str]:
        with self as space:
            return list(space.entries)

    def set_pinned(self, key: str, pinned: bool) -> None:
        with self as space:
            if key not in space.entries:
                raise NotCachedError.of(key)
            self._set_pinned(space.entries[key], pinned)

    def _set_pinned(self, entry: Entry, pinned: bool) -> None:
        if pinned == entry.pinned:
            return
        entry.pinned = pinned
        self._pinned += 1 if pinned else -1
        if pinned:
            entry.holds += 1
            self._space.held.add(entry)
        else:
            self._end_holds([entry], ())

    def remove(self, key: str) -> bool:
        """Drops a key, pinned or not. Whoever holds its entry can go on reading it."""
        with self as space:
            entry = space.entries.get(key)
            if entry is not None:
                self._set_pinned(entry, False)
                space.withdraw([entry])
            return entry is not None

    def clear(self) -> None:
        with self as space:
            for entry in list(space.held):
                self._set_pinned(entry, False)
            space.withdraw(list(space.entries.values()))
            space.policy.reset()

    def stats(self) -> dict[str, Any]:
        with self as space:
            return {
                "hits": self._hits,
                "evictions": space.evictions,
                "rejections": self._rejections,
                "entries": len(space.entries),
                "pinned_entries": self._pinned,
                "leased_entries": sum(entry.holds > entry.pinned for entry in space.held),
                "used_bytes": space.pixel_bytes,
                "free_bytes": space.regions.free_bytes,
                "capacity_bytes": self._capacity,
            }

    def close(self) -> None:
        """Blocks until all known readers and writers are done, and then frees the blob.

        If entries are still held, the blob stays until the last is released, and that call blocks
        in the same way.
        """
        self.clear()
        with self:
            self._closed = True
            self._synchronize()
            self._free_blob()

    def _synchronize(self) -> None:
        for fence in self._completions.unfinished():
            self.stream.wait(fence)  # guard: close-joins
        self.stream.record().synchronize()  # guard: close-synchronizes

    def _free_blob(self) -> None:
        if self._blob is not None and not self._space.held:
            self._synchronize()
            blob, self._blob = self._blob, None
            self.device.unreserve(blob)
