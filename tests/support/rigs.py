"""The means to force a race: on a GPU by a spinning kernel, elsewhere on the queued device."""

import time

import numpy as np

import warmpix
from tests.support.queued import QueuedDevice, open_engine_on
from warmpix.api.store import Payload, Want
from warmpix.device import open_device
from warmpix.device.base import address_of
from warmpix.engine.answers import AnswersTask, Recipient
from warmpix.sources.keys import Options

_SOURCE = """
extern "C" __global__ void spin(volatile unsigned char* go_on, long long cycles) {
  for (long long start = clock64(); !*go_on && clock64() - start < cycles;) __nanosleep(2000);
}
extern "C" __global__ void copy(char* target, const char* source, long long size) {
  for (long long i = threadIdx.x; i < size; i += blockDim.x) target[i] = source[i];
}
"""


class Rig:
    """An engine, two streams of a caller's, and reads and writes that are queued on them."""

    def __init__(self, device, cache_size, **settings):
        self.device = device
        self._arena, self._used = device.host_memory(4 << 20), 0
        opener = open_engine_on if isinstance(device, QueuedDevice) else warmpix.Engine
        self.engine = opener(device, cache_size, pillow_threads=1, **settings)
        self.a, self.b = device.new_stream(), device.new_stream()
        self.pillow_stream = self.engine._runtime.fallback.stream
        self._stall_ends = []

    def host(self, size, value=0):
        self._used += size
        memory = self._arena[self._used - size : self._used]
        memory[:] = value
        return memory

    def look(self, address, size, stream):
        """Queues a read. The array is filled when the stream gets there."""
        seen = self.host(size)
        self._copy(address_of(seen), address, size, stream)
        return seen

    def look_at(self, tensor, stream):
        return self.look(tensor._address, tensor.nbytes, stream).reshape(tensor.shape)

    def fill(self, address, size, value, stream):
        self._copy(address, address_of(self.host(size, value)), size, stream)

    def stall(self, stream, brief=False):
        """Holds the stream until `finish`; if `brief`, for a moment, as the host is to wait."""
        self._stall(stream, brief)
        self._stall_ends.append(stream.record())

    def still_stalled(self):
        return not any(fence.done() for fence in self._stall_ends)

    def close(self):
        self.finish()
        if self.engine is not None:
            self.engine.close()


class QueuedRig(Rig):
    def __init__(self, cache_size, seed=0, **settings):
        super().__init__(QueuedDevice(seed), cache_size, **settings)
        self._copy = self.device.copy

    def _stall(self, stream, brief):
        self.device.stall(stream)

    def settle(self):
        """Lets all run that no stall holds back."""
        self.device.advance()

    def outwait(self, stream):
        """Waits for the end of one brief stall."""
        self.device.stalled.discard(stream.id)

    def finish(self):
        self.device.advance()
        self.device.stalled.clear()
        self.device.advance()
        assert not any(stream.queue for stream in self.device.streams)


class GpuRig(Rig):
    def __init__(self, cache_size, **settings):
        import cupy

        super().__init__(open_device("cuda:0", 1 << 30), cache_size, **settings)
        module = cupy.RawModule(code=_SOURCE)
        self._spin, self._copier = (module.get_function(n).kernel for n in ("spin", "copy"))
        self._synchronize = cupy.cuda.runtime.deviceSynchronize
        # A fresh blob could hold the very pixels that an earlier test left there.
        self.fill(self.engine._runtime.cache._blobs[0], min(cache_size, 1 << 20), 0, self.a)
        # So could staging buffers; and pinning one during a stall may wait for it.
        pool = self.engine._runtime.transfers.pools[0]
        for slot in [pool.acquire(pool.slot_size) for _ in range(min(pool.slot_count, 8))]:
            slot.memory[:] = bytes(slot.size)
            pool.release(slot)
        self._go_on = self.host(1, 1)
        self._stall(self.a, True)  # the first launch of a kernel may synchronise the device
        self._synchronize()
        self._go_on[0] = 0

    def _copy(self, target, source, size, stream):
        self._copier((1,), (256,), (target, source, size), 0, stream)

    def _stall(self, stream, brief):
        cycles = int(5e8 if brief else 1e10)
        self._spin((1,), (1,), (address_of(self._go_on), cycles), 0, stream)

    def settle(self):
        time.sleep(0.05)

    def outwait(self, stream):
        stream.record().synchronize()

    def finish(self):
        self.settle()
        self._go_on[0] = 1
        self._synchronize()
        self._go_on = self.host(1)


def open_rig(kind, cache_size, **settings):
    return (QueuedRig if kind == "queued" else GpuRig)(cache_size, **settings)


def all_equal(seen, value):
    return bool(np.all(seen == value))


def download_as_the_service_does(engine, data, place=None):
    recipient = Recipient()
    if place:
        recipient.place = lambda sizes: list(map(place, sizes.values()))
    if rest := engine.start(AnswersTask([data], Options(), [Want(Payload.PIXELS)], recipient)):
        rest()
    return recipient.outcomes[0][1].numpy().tobytes()
