"""The blob, its stream, and the order of reads and writes. docs/ordering.md has the contract.

`acquire` and `claim` turn keys into referenced slots. Whoever is told CLAIMED must decode: it
queues its writes within `writing` and then calls `commit`, or else `fail`. A reader calls
`order_reads`, and queues its reads. All then `release` with a fence that follows their work.

Any thread may call any method, and only `close` blocks on the device.
"""

import functools
import queue
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import numpy.ma  # np.unique would import it on first use, when there may be no descriptor left
from numpy.typing import NDArray

from warmpix.cache.columns import (
    DECODERS,
    DECODING,
    DETACHED,
    EVICTION_DEFERRED,
    FAILED,
    LISTED,
    ORIGINAL,
    OVERFLOW,
    Columns,
    as_originals,
    lay_out,
    tally,
)
from warmpix.cache.overflow import Overflow
from warmpix.cache.policies import make_policy
from warmpix.cache.space import Space
from warmpix.core.images import ADDRESS
from warmpix.device import Completions, Device, Fence, Scratch, Stream
from warmpix.device.base import ALIGNMENT, Ints

HIT, JOINED, CLAIMED = range(3)  # what `claim` says of a key


class Cache:
    def __init__(
        self, device: Device, completions: Completions, capacity: int, policy: str, threshold: int
    ) -> None:
        self.device, self.stream = device, device.new_stream()
        self.columns = columns = Columns()
        self._completions, self._capacity = completions, capacity
        self._blobs = [device.reserve(max(capacity, ALIGNMENT))]
        self._policy = make_policy(policy, columns, capacity, threshold)
        self._space = Space(self._blobs[0], capacity - capacity % ALIGNMENT, columns, self._policy)
        self._overflow = Overflow(columns, self._space.users)
        self._lock = threading.Lock()
        self._released: deque[tuple[Ints, Sequence[Fence]]] = deque()
        self._unready: dict[int, Fence] = {}  # by slot, until its write is known to have landed
        self._errors: dict[int, BaseException | None] = {}  # of failed slots
        self._waiters: dict[queue.SimpleQueue[None], set[int]] = {}
        self._closed = False
        self._hits = self._rejections = 0

    def __enter__(self) -> Space:
        """Takes the lock. For this class's own methods."""
        self._lock.acquire()
        return self._space

    def __exit__(self, *error: object) -> None:
        self._lock.release()
        if self._released:
            with self.device.active():  # they ask fences, which this caller may not expect
                self._apply_releases()

    # From keys to referenced slots

    def _find_stored(self, keys: Ints) -> tuple[Ints, int]:
        space = self._space
        slots, count = space.by_key.find(self.columns.keys, keys)
        if count and space.by_key.count > space.stored:
            slots[self.columns.states[slots] == DECODING] = -1
            count = int(np.count_nonzero(slots >= 0))
        return slots, count

    def _tally(self, slots: Ints, refs: int = 0, hits: int = 0) -> None:
        tally(self.columns.refcounts, self.columns.reads, slots, refs, hits)
        self._hits += hits * len(slots)

    def acquire(self, keys: Ints) -> tuple[Ints, int]:
        """Looks keys up, and references the hits. Returns slots, -1 for a miss, and the count."""
        with self:
            slots, count = self._find_stored(keys)
            if count:
                hits = slots if count == len(slots) else slots[slots >= 0]
                self._tally(hits, refs=1, hits=1)
                self._policy.touch(hits)
        return slots, count

    def claim(self, keys: Ints) -> tuple[Ints, Ints | None]:
        """References a slot for each key. Returns them, with HIT, JOINED or CLAIMED, or None if
        all are CLAIMED. Of callers that miss a key at once, one claims it and the others join."""
        columns = self.columns
        with self as space:
            new = space.take_free(len(keys))
            columns.keys[new] = keys
            columns.states[new] = DECODING
            columns.reads[new] = columns.users[new] = 0
            slots, count = space.by_key.add(columns.keys, new)
            self._tally(slots, refs=1)
            if count == len(keys):
                return slots, None
            columns.give_back(new[slots != new])
            statuses = np.where(columns.states[slots] == DECODING, JOINED, HIT)
            statuses[slots == new] = CLAIMED
            hits = slots[statuses == HIT]
            self._tally(hits, hits=1)
            self._policy.touch(hits)
        return slots, statuses

    def share(self, slots: Ints) -> None:
        """Adds a reference to slots that the caller references already."""
        with self:
            self._tally(slots, refs=1)

    def count_hits(self, slots: Ints) -> None:
        """Counts a hit for each slot whose decode the caller joined, once that has succeeded."""
        with self:
            self._tally(slots, hits=1)

    # Writing

    @contextmanager
    def writing(
        self,
        slots: Ints,
        sides: Ints,
        decoder: str,
        stream: Stream,
        originals: Ints | None = None,
        modes: Ints | None = None,
    ) -> Iterator[Ints]:
        """Gives claimed slots their memory, and yields its addresses, valid on `stream`.

        One that the policy refuses, or for which there is no room, gets pooled memory instead.
        If the scope raises, the memory is taken back. `originals` are the sides before a reduction.
        Without `modes`, all are RGB.
        """
        columns, sides = self.columns, np.ascontiguousarray(sides)
        modes = None if modes is None else np.ascontiguousarray(modes)
        with self as space:
            lay_out(columns.layouts, columns.sizes, slots, sides, modes, DECODERS.index(decoder))
            if originals is not None:
                columns.layouts[slots, ORIGINAL] = as_originals(originals)
            admitted = self._policy.admit(slots)
            placed, former_users = space.place(slots if admitted is None else slots[admitted])
            self._rejections += len(slots) - placed
        try:
            if placed < len(slots):
                outside = slots[columns.layouts[slots, ADDRESS] == 0]
                memory = Scratch(self.device, [int(columns.sizes[outside].sum())], stream)
                with self:
                    self._overflow.place(outside, memory)
            if waits := [fence for fence in former_users.values() if fence.stream_id != stream.id]:
                for fence in waits:
                    self.stream.wait(fence)  # guard: reuse-after-readers
                stream.follow(self.stream)  # guard: write-after-cache-stream
            yield columns.layouts[:, ADDRESS][slots]
        except BaseException:
            self.unwrite(slots, [stream.record()])
            raise

    def unwrite(self, slots: Ints, fences: Sequence[Fence]) -> None:
        """Takes back the memory of slots that will not be committed. They stay claimed."""
        with self as space:
            self._policy.retract(slots)
            if fences:
                space.users.add(self.columns.users, slots, fences)
            self._vacate(slots)

    def _vacate(self, slots: Ints) -> None:
        layouts = self.columns.layouts.take(slots, 0)
        overflowed = layouts[:, OVERFLOW] != 0
        if len(in_blob := slots[(layouts[:, ADDRESS] != 0) & ~overflowed]):
            self._space.vacate(in_blob)
        self._overflow.vacate(slots[overflowed])

    def commit(self, slots: Ints, written: Fence, release: bool = False) -> None:
        """Makes slots readable, and wakes who waits for them. `written` follows their writes.

        `release` drops a reference to each in the same step.
        """
        ready = None
        if not written.done():
            self.stream.wait(written)  # guard: ready-after-write
            ready = self.stream.record()
        columns = self.columns
        with self as space:
            if ready is not None:
                space.users.add(columns.users, slots, [written])  # guard: reuse-after-write
                self._unready.update(dict.fromkeys(slots.tolist(), ready))
            stored = slots
            if self._overflow:
                overflowed = columns.layouts[slots, OVERFLOW] != 0
                stored = slots[~overflowed]
                self._detach(slots[overflowed], DETACHED)
            if len(stored):
                space.store(stored)
            self._settle(slots, release)
        if ready is not None:
            self._completions.watch(ready, functools.partial(self._forget_ready, slots, ready))

    def _forget_ready(self, slots: Ints, ready: Fence) -> None:
        with self:
            for slot in slots.tolist():
                if self._unready.get(slot) is ready:
                    del self._unready[slot]

    def fail(self, slots: Ints, error: BaseException | None, release: bool = False) -> None:
        """Ends the claims on slots that have no memory. With no error, whoever joined them is to
        try again. `release` is as for `commit`."""
        with self:
            self._fail(slots, error, release)

    def fail_unwanted(self, slot: Ints) -> bool:
        """Ends a claim and drops the caller's reference, if that is the last. Tells if it did."""
        with self:
            if unwanted := bool(self.columns.refcounts[slot[0]] == 1):
                self._fail(slot, None, True)
        return unwanted

    def _fail(self, slots: Ints, error: BaseException | None, release: bool) -> None:
        self._errors.update(dict.fromkeys(slots.tolist(), error))
        self._detach(slots, FAILED)
        self._settle(slots, release)

    def _detach(self, slots: Ints, state: int) -> None:
        self._space.by_key.remove(self.columns.keys, slots)
        self.columns.states[slots] = state

    def _settle(self, slots: Ints, release: bool) -> None:
        if release:
            self._unref(slots, ())
        for signal, awaited in self._waiters.items():
            if not awaited.isdisjoint(slots.tolist()):
                signal.put(None)

    # Waiting for other threads' decodes

    def states_of(self, slots: Ints) -> NDArray[np.int8]:
        with self:
            return self.columns.states[slots]

    def error_of(self, slot: int) -> BaseException | None:
        return self._errors[slot]

    @contextmanager
    def watching(self, slots: Ints, signal: queue.SimpleQueue[None]) -> Iterator[None]:
        """Puts an item into `signal` whenever some of these are committed or have failed."""
        with self:
            self._waiters[signal] = set(slots.tolist())
        try:
            yield
        finally:
            with self:
                del self._waiters[signal]

    # Reading

    def order_reads(self, slots: Ints, stream: Stream) -> Fence | None:
        """Makes referenced slots valid on `stream`. Those whose writes are done add no wait.

        Returns what it waited for, which any other stream must as well.
        """
        if not self._unready:
            return None
        fences = filter(None, map(self._unready.get, slots.tolist()))
        ready = max(fences, key=lambda fence: fence.serial, default=None)  # all of one stream
        if ready is None or ready.done():
            return None
        stream.wait(ready)  # guard: read-after-ready
        return ready

    def release(self, slots: Ints, fences: Sequence[Fence]) -> None:
        """Drops one reference to each slot. Their memory is not reused before `fences` are done.

        Finalizers may call this, even on a thread that is inside another method.
        """
        for fence in fences:
            self._completions.watch(fence)
        self._released.append((slots, fences))
        self._apply_releases()

    def _apply_releases(self) -> None:
        # If the lock is taken, its holder comes here on leaving.
        while self._released and self._lock.acquire(blocking=False):
            try:
                while self._released:
                    self._unref(*self._released.popleft())
                if self._closed:
                    self._free_blob()
            finally:
                self._lock.release()

    def _unref(self, slots: Ints, fences: Sequence[Fence]) -> None:
        columns, space = self.columns, self._space
        self._tally(slots, refs=-1)
        if fences:
            space.users.add(columns.users, slots, fences)  # guard: release-records
        states = columns.states[slots]
        if states.tobytes().count(LISTED) == len(slots):
            return
        gone = slots[(states != LISTED) & (columns.refcounts[slots] == 0)]
        gone = np.array(sorted(set(gone.tolist())), np.int64)  # np.unique takes far longer
        if EVICTION_DEFERRED in states.tobytes():
            deferred = columns.states[gone] == EVICTION_DEFERRED
            space.relist(gone[deferred])
            gone = gone[~deferred]
        for slot in self._errors and self._errors.keys() & gone.tolist():
            del self._errors[slot]
        columns.give_back(gone)
        self._vacate(gone)

    # Managing

    def enlarge(self, size: int) -> None:
        """Adds `size` bytes, a multiple of ALIGNMENT, to a cache whose policy never evicts."""
        assert not self._policy.evicts
        start = self.device.reserve(size)
        with self as space:
            self._blobs.append(start)
            space.regions.extend(space.take_free(1).item(), start, size)
            space.capacity += size
            self._capacity += size

    def contains(self, keys: Ints) -> NDArray[np.bool_]:
        with self:
            return self._find_stored(keys)[0] >= 0

    def describe(self, key: Ints) -> tuple[list[int], int, bool] | None:
        """A stored image's layout, its reads, and whether it is pinned. Counts no hit."""
        columns = self.columns
        with self:
            (slot,), found = self._find_stored(key)
            if not found:
                return None
            return (
                columns.layouts[slot].tolist(),
                int(columns.reads[slot]),
                bool(columns.pinned[slot]),
            )

    def _stored_slots(self) -> Ints:
        return (self.columns.states >= EVICTION_DEFERRED).nonzero()[0]

    def listing(self) -> Ints:
        with self:
            return self.columns.keys.take(self._stored_slots(), 0)

    def set_pinned(self, key: Ints, pinned: bool) -> bool:
        """Pins or unpins a key, and tells whether it is stored."""
        with self:
            slots, found = self._find_stored(key)
            if found:
                self._set_pinned(slots, pinned)
            return bool(found)

    def _set_pinned(self, slots: Ints, pinned: bool) -> None:
        slots = slots[self.columns.pinned[slots] != pinned]
        self.columns.pinned[slots] = pinned
        if pinned:
            self._tally(slots, refs=1)
        else:
            self._unref(slots, ())

    def _remove(self, slots: Ints) -> None:
        self._set_pinned(slots, False)
        self._space.withdraw(slots)

    def remove(self, key: Ints) -> bool:
        """Drops a key, pinned or not. Whoever references its slot can go on reading it."""
        with self:
            slots, found = self._find_stored(key)
            if found:
                self._remove(slots)
            return bool(found)

    def clear(self) -> None:
        with self:
            self._remove(self._stored_slots())
            self._policy.reset()

    def stats(self) -> dict[str, Any]:
        columns = self.columns
        with self as space:
            used = space.referenced_in_blob()
            return {
                "hits": self._hits,
                "evictions": space.evictions,
                "rejections": self._rejections,
                "entries": space.stored,
                "pinned_entries": int(np.count_nonzero(columns.pinned[used])),
                "leased_entries": int(
                    np.count_nonzero(columns.refcounts[used] > columns.pinned[used])
                ),
                "used_bytes": space.pixel_bytes,
                "free_bytes": space.regions.free_bytes,
                "capacity_bytes": self._capacity,
                "host_index_bytes": space.nbytes,
            }

    def close(self) -> None:
        """Blocks until all known readers and writers are done, and then frees the blob.

        If slots are still referenced, the blob stays until the last is released, and that call
        blocks in the same way.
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
        if self._blobs and self._space.regions.free_bytes == self._space.capacity:
            self._synchronize()
            while self._blobs:
                self.device.unreserve(self._blobs.pop())
