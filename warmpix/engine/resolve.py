"""Moves calls' rows through the stages that lead to the cache. Every call takes this one path.

    look up -> gather -> send and hash -> claim and launch -> finish -> wait for other threads

A step looks up one call, opens one group of files, and takes each open group one stage further,
whichever call it belongs to. So the host has work while a group waits for the disk or the GPU.
"""

import functools
import queue
from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from typing import Any, Self, TypeAlias

import numpy as np

from warmpix.cache.cache import CLAIMED
from warmpix.cache.columns import DECODING
from warmpix.core.interrupts import CHECK_SECONDS, woken_by
from warmpix.engine.group import Group
from warmpix.engine.resolution import Claims, Resolution, T
from warmpix.engine.runtime import Runtime

_STAGES = 4  # of a group

Call: TypeAlias = Resolution[Any]
_Stages: TypeAlias = Generator[bool, None, None]


def resolve(runtime: Runtime, call: Resolution[T]) -> T:
    """Takes one call to its end on this thread, within `Runtime.call`."""
    with Resolver(runtime) as resolver:
        resolver.add(call)
        resolver.work(wait=True)
        return call.result


class Resolver:
    """Works on any number of calls, the oldest first, on one thread at a time.

    If `add` or `step` raises, `current` is the call that it was working on, which must then be
    dropped. The end of its `with` block drops all.
    """

    def __init__(self, runtime: Runtime, takes_more: bool = False) -> None:
        """Starts with no calls. `takes_more` says that some may be added while it works."""
        self._runtime, self._takes_more = runtime, takes_more
        self.calls: list[Call] = []
        self.current: Call | None = None
        self._groups: dict[_Stages, Call] = {}  # that are open, the oldest first
        self._permits = 0  # that those have
        self._signal: queue.SimpleQueue[None] = queue.SimpleQueue()

    def add(self, call: Call) -> None:
        self.calls.append(call)
        self.current = call
        call.open()

    def _stages(self, call: Call) -> _Stages:
        """The life of the call's next group. It pauses wherever its next step would wait."""
        is_last = len(call.unread) == 1 and not self._takes_more
        with closing(Group(self._runtime, call.table, *call.unread.popleft())) as group:
            yield True  # while native threads gather its files
            permit = self._take_permit(wait=False)
            try:
                group.send(may_start_early=permit)
                yield True  # while they are uploaded and hashed
                rows, slots, statuses = group.claim()
                call.add_claims(Claims(rows, slots, CLAIMED if statuses is None else statuses))
                while len(group.misses) and not permit:
                    call.collect()  # its hits must not wait for other calls
                    if not (permit := self._take_permit(wait=True)):
                        yield True
                self._launch(call, group, is_last)
                yield True  # while they are decoded
                for _ in group.finish():
                    call.collect()
                    self._runtime.gate.checkpoint()
            finally:
                if permit:
                    self._permits -= 1
                    self._runtime.permits.put(True)
        # Its last group is a step behind. A chunk costs the host the same for both as for one.
        if not (self._takes_more and call.groups == 2 and not call.unread):
            call.collect()

    def _take_permit(self, wait: bool) -> bool:
        """Takes one of the few permits to decode. More would take scratch, and go no faster.

        While other groups here have permits it never waits, since it must take those further.
        """
        try:
            self._runtime.permits.get(wait and not self._permits, CHECK_SECONDS)
        except queue.Empty:
            return False
        self._permits += 1
        return True

    def _launch(self, call: Call, group: Group, is_last: bool) -> None:
        """Shares the misses out among Pillow, background decodes and the group's own rounds."""
        group.plan()
        while group.background:
            decode = group.take_background(functools.partial(self._signal.put, None))
            call.background.append(decode)
            if (
                is_last
                and decode.brief
                and call.paced
                and not (group.background or call.own_decode)
            ):
                call.own_decode = decode  # a thread would add a millisecond
            else:
                decode.run_on_thread()
        group.launch()

    def step(self) -> Call | None:
        """Does the next piece of work for each stage. Returns a call if that finished one."""
        self.current = None
        self._runtime.gate.checkpoint()
        for call in self.calls:
            if call.is_new:
                self.current = call
                call.look_up(few_hits_wait=self._takes_more)
                break
        if len(self._groups) < _STAGES:
            for call in self.calls:
                if call.unread and call.has_room():
                    self._groups[self._stages(call)] = call
                    call.groups += 1
                    break
        for stages, call in reversed([*self._groups.items()]):
            self.current = call
            is_alone = len(self._groups) == 1 and not (self._takes_more or call.unread)
            while (is_open := next(stages, False)) and is_alone:
                self._runtime.gate.checkpoint()  # there is nothing to overlap it with
            if not is_open:
                del self._groups[stages]
                call.groups -= 1
        for call in self.calls:
            if not (call.groups or call.is_new):
                self.current = call
                if call.advance():
                    self.drop(call)
                    return call
        return None

    @property
    def is_busy(self) -> bool:
        """Whether a step has work that needs no wait for another thread."""
        return bool(self._groups) or any(
            call.has_room() if call.unread else not call.claims for call in self.calls
        )

    def wake(self) -> None:
        """Ends the present or next `wait`. Any thread may call this."""
        if self._signal.empty():
            self._signal.put(None)

    def wait(self) -> None:
        """Blocks until a step may have work, or for a short time at most."""
        self.current = None
        for call in self.calls:
            if decode := call.own_decode:
                self._runtime.gate.checkpoint()
                call.own_decode = None
                decode.run()
                return
        cache, claimed = self._runtime.cache, [c.claims.slots for c in self.calls if c.claims]
        with ExitStack() as scope:
            if claimed:
                scope.enter_context(cache.watching(slots := np.concatenate(claimed), self._signal))
                if not (cache.states_of(slots) == DECODING).all():
                    return
            with woken_by(self.wake), suppress(queue.Empty):
                self._signal.get(timeout=CHECK_SECONDS)
                while True:
                    self._signal.get_nowait()

    def work(self, wait: bool) -> None:
        """Takes steps until all calls are finished, or without `wait` until none has work."""
        self.step()
        while self.calls:
            if not self.is_busy:
                if not wait:
                    return
                self.wait()
            self.step()

    def drop(self, call: Call) -> None:
        """Closes a call, finished or not. Others who joined its decodes take them over."""
        self.calls.remove(call)
        if not call.groups:
            call.close()
            return
        with ExitStack() as ending:
            ending.callback(call.close)
            for stages in [stages for stages, owner in self._groups.items() if owner is call]:
                del self._groups[stages]
                ending.callback(stages.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.current = None
        if self.calls:
            with ExitStack() as ending:
                for call in self.calls:
                    ending.callback(self.drop, call)
