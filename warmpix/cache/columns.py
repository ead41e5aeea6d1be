"""What the cache knows of its images: a row of arrays for each, whose number is its slot.

One rule covers a slot's life. While its refcount is above zero, neither the slot nor its memory
is reused, and its key and layout do not change once it is committed, so those need no lock.

    FREE -> DECODING -> LISTED <-> EVICTION_DEFERRED -> FREE, by eviction or removal
                     |          -> DETACHED -> FREE, with the last reference
                     -> FAILED -> FREE, likewise
"""

import math
import mmap
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from warmpix.core.images import CUDA_HIGH_BYTE, IMAGE_WORDS, MODE, SIDES, bytes_of
from warmpix.device.base import Ints, aligned
from warmpix.native import has_native

T = TypeVar("T", bound=np.generic)

KEY_WORDS = 4
FIRST, LAST, _MARKERS = range(3)  # two slots mark the ends of the blob, and are never given out

FREE = 0
DECODING = 1  # claimed. Others who want its key take a reference, and wait.
FAILED = 2
DETACHED = 3  # readable through its references, but not to be found: removed, or never stored
EVICTION_DEFERRED = 4  # stored. Chosen as a victim while referenced; relisted once released.
LISTED = 5  # stored, and known to the policy

# The words of a layout, after the image's. OVERFLOW numbers the pooled memory of one that the blob
# could not take. ORIGINAL has the height above the width before `store_size`, or is zero.
DECODER, OVERFLOW, ORIGINAL, LAYOUT_WORDS = range(IMAGE_WORDS, IMAGE_WORDS + 4)
PILLOW_HIGH_BYTE = "pillow_high_byte"  # of deep greyscale, whose pixels are not Pillow's
DECODERS = ("cuda", "pillow", "nvjpeg", "pynvjpeg", PILLOW_HIGH_BYTE, CUDA_HIGH_BYTE)


@has_native
def tally(refcounts: NDArray[np.int32], reads: Ints, slots: Ints, refs: int, read: int) -> None:
    """Adds to the refcounts and the reads of each slot, as often as it is listed."""
    np.add.at(refcounts, slots, refs)
    np.add.at(reads, slots, read)


@has_native
def lay_out(
    layouts: Ints, sizes: Ints, slots: Ints, sides: Ints, modes: Ints | None, decoder: int
) -> None:
    """Gives slots their sides, mode (by default RGB), decoder and size, and as yet no memory."""
    layouts[slots] = 0
    layouts[slots, SIDES], layouts[slots, DECODER] = sides, decoder
    layouts[slots, MODE] = 0 if modes is None else modes
    sizes[slots] = aligned(bytes_of(layouts[slots]))


@has_native
def pixel_bytes_of(layouts: Ints, slots: Ints) -> int:
    return int(bytes_of(layouts[slots]).sum())


def as_originals(sides: Ints) -> Ints:
    return sides[:, 0] << 32 | sides[:, 1]


def originals_of(layouts: Ints) -> Ints:
    words = layouts[:, ORIGINAL, None]
    return np.where(words, words >> (32, 0) & 0xFFFFFFFF, layouts[:, SIDES])


def room_for(count: int) -> int:
    return count + count // 4 + 64


def grown(array: NDArray[T], length: int, fill: int = 0) -> NDArray[T]:
    """Copies an array to a longer one, in mapped pages, which go back to the system when freed."""
    shape = (length, *array.shape[1:])
    pages = mmap.mmap(-1, math.prod(shape) * array.itemsize, mmap.MAP_PRIVATE)
    longer: NDArray[T] = np.ndarray(shape, array.dtype, pages)
    longer[: len(array)] = array
    if fill:
        longer[len(array) :] = fill
    return longer


class Columns:
    def __init__(self) -> None:
        self.keys = np.zeros((_MARKERS, KEY_WORDS), np.int64)
        self.layouts = np.zeros((_MARKERS, LAYOUT_WORDS), np.int64)
        self.sizes = np.zeros(_MARKERS, np.int64)  # of their memory, aligned
        self.states = np.zeros(_MARKERS, np.int8)
        self.refcounts = np.zeros(_MARKERS, np.int32)  # a pin is one of them
        self.pinned = np.zeros(_MARKERS, np.bool_)
        self.reads = np.zeros(_MARKERS, np.int64)
        self.users = np.zeros(_MARKERS, np.int64)  # a number from `Users`
        self._free = np.zeros(_MARKERS, np.int32)  # a stack
        self._free_count = 0

    def _arrays(self) -> dict[str, NDArray[Any]]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays().values())

    def __len__(self) -> int:
        return len(self.states)

    def take_free(self, count: int) -> Ints:
        """Takes free slots, which have no memory. The arrays may be replaced by longer ones."""
        if count > self._free_count:
            before, length = len(self), room_for(len(self) + count - self._free_count)
            vars(self).update({name: grown(a, length) for name, a in self._arrays().items()})
            self._push(np.arange(before, length)[::-1])
        self._free_count -= count
        return self._free[self._free_count : self._free_count + count][::-1].astype(np.int64)

    def spare_room(self) -> NDArray[np.int32]:
        """Scratch with a place for every slot that is in use, until the next is given back."""
        return self._free[self._free_count :]

    def give_back(self, slots: Ints) -> None:
        self.states[slots] = FREE
        self._push(slots[::-1])

    def _push(self, slots: Ints) -> None:
        self._free[self._free_count : self._free_count + len(slots)] = slots
        self._free_count += len(slots)
