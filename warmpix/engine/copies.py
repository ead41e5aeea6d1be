"""The work behind `Engine.get` and `Engine.read`: cached images as leases, or as copies."""

import functools
import itertools
from collections.abc import Iterator

from warmpix.api.tensors import UINT8, Lease, MemoryRef, Tensor
from warmpix.cache.columns import DECODER, DECODERS
from warmpix.core.images import ADDRESS, CHANNELS, MODE, SIDES, shape_of
from warmpix.device import Scratch, Stream
from warmpix.device.base import Ints
from warmpix.engine.resolution import Chunk
from warmpix.engine.runtime import Runtime
from warmpix.errors import NotCachedError
from warmpix.sources.keys import Key, parse_keys


def lease_of(runtime: Runtime, slot: Ints, key: Key, cached: bool, stream: Stream) -> Lease:
    """Makes a lease, which takes over a reference to `slot`, an array of one."""
    cache = runtime.cache
    ref = MemoryRef(runtime, stream, release=functools.partial(cache.release, slot))
    ref.written = cache.order_reads(slot, stream)
    layout = cache.columns.layouts[slot.item()].tolist()
    shape, decoder = shape_of(layout), DECODERS[layout[DECODER]]
    return Lease(ref, layout[ADDRESS], shape, key, decoder, cached, layout[MODE])


def lease_by_key(runtime: Runtime, key: Key, stream: Stream) -> Lease:
    """Leases a cached image, with no file to resolve. Raises NotCachedError."""
    slot, found = runtime.cache.acquire(parse_keys([key]))
    if not found:
        runtime.counters.add("misses", 1)
        raise NotCachedError.of(key)
    return lease_of(runtime, slot, key, True, stream)


def copies_of(runtime: Runtime, chunk: Chunk, stream: Stream) -> Iterator[Tensor]:
    """Copies a chunk's images into one allocation, by one launch."""
    layouts, sizes = chunk.layouts, runtime.cache.columns.sizes[chunk.slots].tolist()
    try:
        memory = Scratch(runtime.device, [sum(sizes)], stream)
        ref = MemoryRef(runtime, stream, release=memory.free)
        bounds = list(itertools.accumulate(sizes, initial=memory.addresses[0]))
        chunk.order_reads(stream)
        runtime.transfers.gather(bounds, layouts[:, ADDRESS].tolist(), stream)
    finally:
        chunk.release(copied := stream.record())
    ref.written = copied
    shapes = zip(*layouts[:, SIDES].T.tolist(), CHANNELS[layouts[:, MODE]].tolist(), strict=True)
    return map(Tensor, itertools.repeat(ref), bounds, shapes, itertools.repeat(UINT8))
