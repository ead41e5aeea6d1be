"""Callbacks that run once a stream has passed a fence.

CUDA's own host callbacks take the GIL on a driver thread, hold their stream up meanwhile, and
never run after a fault. So a thread of ours polls the fences instead. It never waits on one:
a stalled stream would then delay the callbacks of all others. It wakes seldom, since each time
it takes the GIL from the engine's callers; whoever needs a callback to have run calls `poll`.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Hashable

from warmpix.device.base import Device, Fence
from warmpix.errors import DeviceError, DeviceFaultError

_POLL_SECONDS = 0.025

log = logging.getLogger("warmpix")


class Completions:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = threading.RLock()  # a finalizer may call `watch` in the middle of any method
        self._queues: dict[Hashable, deque[tuple[Fence, Callable[[], None] | None]]] = {}
        self._last_trouble = ""
        self._work = threading.Event()
        self._stopped = threading.Event()
        self.on_fault: list[Callable[[DeviceError], None]] = []
        self._thread = threading.Thread(target=self._run, name="warmpix-completions", daemon=True)
        self._thread.start()

    def watch(self, fence: Fence, callback: Callable[[], None] | None = None) -> None:
        """Runs `callback` some time after `fence` is done. It must be quick."""
        with self._lock:
            self._queues.setdefault(fence.stream_id, deque()).append((fence, callback))
        if not self._work.is_set():
            self._work.set()

    def unfinished(self) -> list[Fence]:
        """The watched fences that have not been seen done."""
        with self._lock:
            return [fence for queue in list(self._queues.values()) for fence, _ in queue.copy()]

    def poll(self) -> None:
        """Runs the callbacks that are due, on this thread. Raises only if the device has failed."""
        due = []
        with self._lock:
            for stream_id, queue in list(self._queues.items()):
                try:
                    while queue and queue[0][0].done():
                        due.append(queue.popleft()[1])
                except Exception as error:  # its fences are asked again next time
                    self._survive(error)
                if not queue:
                    self._queues.pop(stream_id, None)
        for callback in filter(None, due):
            try:
                callback()
            except Exception as error:
                self._survive(error)

    def _survive(self, error: Exception) -> None:
        """Raises if the error is fatal. Any other is logged, unless it is the last one again."""
        try:
            with self._device.translating:  # which tells what CUDA's errors mean
                raise error
        except DeviceFaultError:
            raise
        except Exception as survived:
            if str(survived) != self._last_trouble:
                self._last_trouble = str(survived)
                log.warning("a completion failed: %s", survived, exc_info=survived)

    def _run(self) -> None:
        try:
            with self._device.active():
                while self._work.wait() and not self._stopped.wait(_POLL_SECONDS):
                    self.poll()
                    with self._lock:
                        if not self._queues and not self._stopped.is_set():
                            self._work.clear()
        except Exception as error:
            fault = self._device.fault = self._device.fault or DeviceFaultError(
                f"{self._device.name} cannot be watched any more ({error}); restart the process"
            )
            for callback in self.on_fault:
                callback(fault)

    def close(self) -> None:
        """Stops the thread. Fences can still be watched, and polled by hand."""
        with self._lock:
            self._stopped.set()
            self._work.set()
        self._thread.join()
