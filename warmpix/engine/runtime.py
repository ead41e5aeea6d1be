"""An engine's parts: built together, and taken down in the right order."""

import functools
import os
import queue
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from warmpix.cache.cache import Cache
from warmpix.codecs.codec import Codec
from warmpix.codecs.ingest import Ingest
from warmpix.codecs.jpeg.codec import JpegCodec
from warmpix.codecs.jpeg.encoding.encoder import JpegEncoder
from warmpix.codecs.limits import Limits
from warmpix.codecs.nvjpeg.codec import NvjpegCodec
from warmpix.codecs.nvjpeg.pynvjpeg import PynvjpegDecoder
from warmpix.codecs.pillow.pool import PillowPool
from warmpix.codecs.pillow.writing import PillowEncoder
from warmpix.codecs.png.codec import PngCodec
from warmpix.core import finalizers, signals
from warmpix.core.gate import Gate
from warmpix.device import Completions, Device, Sizing, Stream, Transfers
from warmpix.engine.counters import Counters
from warmpix.engine.fallback import Fallback
from warmpix.errors import (
    DeviceUnavailableError,
    InvalidArgumentError,
    as_resource_error,
    without_traceback,
)
from warmpix.pipeline.executor import Executor
from warmpix.settings import EngineSettings
from warmpix.sources.paths import Paths

_LARGEST_LAUNCH = 8 << 30  # keeps the kernels' offsets within 32 bits
_GROUPS_ON_GPU = 4  # one more than a stream of batches takes


class Runtime:
    """An engine's parts, kept apart so that threads and results never keep an Engine alive."""

    def __init__(self, settings: EngineSettings, device: Device) -> None:
        self.settings, self.device = settings, device
        self.gate, self.counters, self.limits = Gate(), Counters(), Limits.of(settings)
        self._closing = threading.Lock()
        self.permits: queue.SimpleQueue[bool] = queue.SimpleQueue()  # far quicker than a Semaphore
        for _ in range(_GROUPS_ON_GPU):
            self.permits.put(True)
        self.background_lock = threading.Lock()  # their rounds run one at a time, beside those
        self.decoder_name: str = settings.decoder
        if settings.decoder == "auto":
            self.decoder_name = "cuda" if device.has_kernels else "pillow"
        with device.active(), ExitStack() as teardown:
            teardown.callback(device.close)
            self._build(teardown)
            self._teardown: ExitStack | None = teardown.pop_all()

    def _build(self, teardown: ExitStack) -> None:
        settings, device, limits, name = self.settings, self.device, self.limits, self.decoder_name
        if name != "pillow" and not device.has_kernels:
            raise DeviceUnavailableError(
                f"decoder {name!r} needs a GPU, but the device is {device.description}"
            )
        sizing = Sizing(settings.buffer_growth_factor, settings.host_buffer_shrink_threshold)
        self.round_budget = budget = min(settings.scratch_budget // 2, _LARGEST_LAUNCH)
        self.paths = Paths(sizing, settings.copy_threads)
        self.completions = Completions(device)
        teardown.callback(self.completions.close)
        self.transfers = transfers = Transfers(
            device, self.completions, sizing, settings.pinned_budget, settings.copy_threads
        )
        teardown.callback(transfers.close)
        workers = settings.pillow_threads
        pillow = PillowPool(limits, workers, settings.pillow_timeout, settings.max_pixels_in_flight)
        teardown.callback(pillow.close)
        kind = {"cuda": JpegCodec, "nvjpeg": NvjpegCodec}.get(name)
        self.codec = kind(device, limits, budget, pillow.jpeg_orientation) if kind else Codec()
        teardown.callback(self.codec.close)
        self.png = PngCodec(device, limits, budget) if kind else None
        if self.png:
            teardown.callback(self.png.close)
        self.ingest = Ingest(transfers, uploads=kind is not None)
        teardown.callback(self.ingest.close)
        signals.deliver()  # compiling its kernels may have taken seconds
        policy, threshold = settings.cache_policy, settings.cache_threshold
        self.cache = Cache(device, self.completions, settings.cache_size, policy, threshold)
        teardown.callback(self.cache.close)
        self.executor = Executor(transfers, budget, self.gate.checkpoint)
        self.answer_stream = device.new_urgent_stream()
        self.encoder = (  # whose images take the other quarter
            JpegEncoder(transfers, budget * 3 // 4, self.gate.checkpoint)
            if device.has_kernels
            else PillowEncoder(workers, self.gate.checkpoint)
        )
        first = PynvjpegDecoder(limits, pillow.jpeg_orientation) if name == "pynvjpeg" else None
        self.fallback = Fallback(self.cache, transfers, self.counters, pillow, workers, first)
        teardown.callback(self.fallback.close)

    @functools.cached_property
    def encode_stream(self) -> Stream:
        """The stream of `encode`, made at first need, which must be within `call`."""
        return self.device.new_stream()

    @contextmanager
    def call(self) -> Iterator["Runtime"]:
        """The scope of a call: signals are deferred, `close` waits, and the device is active."""
        with signals.Deferred(), self.gate, self.device.active():
            if self.device.fault:
                raise without_traceback(self.device.fault)
            try:
                yield self
            except (OSError, RuntimeError) as error:
                if trouble := as_resource_error(error):
                    raise trouble from None
                raise

    def explained(self, error: Exception) -> Exception:
        """Turns an error that is caught within `call` into the one that `call` would raise."""
        return self.device.translate(error) or as_resource_error(error) or error

    def stream_for_work(self, given: object) -> Stream:
        """Adopts a caller's stream, unless a CUDA graph is being captured on it."""
        stream = self.device.stream(given)
        if stream.is_capturing():
            raise InvalidArgumentError.of_capture()
        return stream

    def stats(self) -> dict[str, Any]:
        cache = self.cache.stats()
        cache["host_index_bytes"] += self.paths.key_cache_bytes
        return {
            "device": self.device.name,
            "decoder": self.decoder_name,
            "cache_policy": self.settings.cache_policy,
            **cache,
            **self.counters.stats(),
            **self.device.memory_stats(),
            "scratch_budget_bytes": self.settings.scratch_budget,
            "pinned_budget_bytes": self.settings.pinned_budget,
            **self.transfers.stats(),
            "file_buffer_bytes": self.paths.buffers.idle_bytes,
            "host_syncs": self.device.host_syncs,
        }

    def close(self) -> None:
        self.gate.check_process()
        if signals.is_delivering():
            self.gate.shut()
            self._finalize_on_thread()
            return
        with signals.Deferred(), self._closing:
            self.gate.shut()
            self.transfers.close()  # a call may be waiting for a slot
            self.gate.wait_until_empty()
            teardown, self._teardown = self._teardown, None
            if teardown is not None:
                with self.device.active():
                    teardown.close()

    def finalize(self) -> None:
        """`close` for the garbage collector, which may strike on any thread and cannot raise."""
        if os.getpid() != self.gate.pid or self._teardown is None:
            return
        if finalizers.has_interrupted_package():
            self._finalize_on_thread()
            return
        try:
            self.close()
        except signals.Interrupted:
            self._finalize_on_thread()
        except Exception as error:
            warnings.warn(f"an engine did not close cleanly: {error}", RuntimeWarning, stacklevel=1)

    def _finalize_on_thread(self) -> None:
        threading.Thread(target=self.finalize, name="closing warmpix").start()
