"""Pooled memory for images that the blob does not take. It is freed with their last reference."""

import itertools
from dataclasses import dataclass

from warmpix.cache.columns import OVERFLOW, Columns
from warmpix.cache.users import Users
from warmpix.core.images import ADDRESS
from warmpix.device import NO_FENCES, Fences, Scratch, merge_fences
from warmpix.device.base import Ints


@dataclass
class _Allocation:
    memory: Scratch
    slots: int  # that have yet to leave it
    users: Fences


class Overflow:
    """The overflow allocations. Images that are decoded together share one."""

    def __init__(self, columns: Columns, users: Users) -> None:
        self._columns, self._users = columns, users
        self._allocations: dict[int, _Allocation] = {}
        self._numbers = itertools.count(1)

    def __bool__(self) -> bool:
        return bool(self._allocations)

    def place(self, slots: Ints, memory: Scratch) -> None:
        number, sizes = next(self._numbers), self._columns.sizes[slots]
        self._allocations[number] = _Allocation(memory, len(slots), NO_FENCES)
        self._columns.layouts[slots, ADDRESS] = memory.addresses[0] + sizes.cumsum() - sizes
        self._columns.layouts[slots, OVERFLOW] = number

    def vacate(self, slots: Ints) -> None:
        layouts = self._columns.layouts
        numbers = layouts[slots, OVERFLOW]
        layouts[slots, ADDRESS] = layouts[slots, OVERFLOW] = 0
        for number in set(numbers.tolist()):
            allocation, leaving = self._allocations[number], slots[numbers == number]
            users = self._users.of(self._columns.users[leaving])
            allocation.users = merge_fences(allocation.users, users.values())
            allocation.slots -= len(leaving)
            if not allocation.slots:
                self._allocations.pop(number).memory.free(allocation.users.values())
