"""The work behind `Engine.get` and `Engine.read`: a chunk's images as leases, or as copies."""

import functools
import itertools
from collections.abc import Iterator

from warmpix.api.keys import Key
from warmpix.api.tensors import UINT8, Lease, MemoryHold, Tensor
from warmpix.cache.columns import ADDRESS, DECODER, DECODERS, HEIGHT, WIDTH
from warmpix.device import Scratch, Stream
from warmpix.engine.resolve import Chunk
from warmpix.engine.runtime import Runtime


def lease_of(runtime: Runtime, chunk: Chunk, at: int, key: Key, stream: Stream) -> Lease:
    """On one image of the chunk. It takes over a hold on its slot."""
    cache, slot, layout = runtime.cache, chunk.slots[at : at + 1], chunk.layouts[at].tolist()
    hold = MemoryHold(runtime, stream, release=functools.partial(cache.release, slot))
    hold.written = cache.order_reads(slot, stream)
    shape, decoder = (layout[HEIGHT], layout[WIDTH], 3), DECODERS[layout[DECODER]]
    return Lease(hold, layout[ADDRESS], shape, key, decoder, chunk.was_cached(at))


def copies_of(runtime: Runtime, chunk: Chunk, stream: Stream) -> Iterator[Tensor]:
    """In one allocation, by one launch."""
    columns, sizes = chunk.layouts.T.tolist(), runtime.cache.columns.sizes[chunk.slots].tolist()
    try:
        memory = Scratch(runtime.device, [sum(sizes)], stream)
        hold = MemoryHold(runtime, stream, release=memory.free)
        bounds = list(itertools.accumulate(sizes, initial=memory.addresses[0]))
        chunk.order_reads(stream)
        runtime.transfers.gather(bounds, columns[ADDRESS], stream)
    finally:
        chunk.release(copied := stream.record())
    hold.written = copied
    shapes = zip(columns[HEIGHT], columns[WIDTH], itertools.repeat(3))
    return map(Tensor, itertools.repeat(hold), bounds, shapes, itertools.repeat(UINT8))
