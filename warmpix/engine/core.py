"""Builds an engine's parts, and takes them down in the right order."""

import os
import sys
import threading
import warnings
from contextlib import ExitStack
from traceback import walk_stack
from typing import Any

from warmpix.arrays import Port
from warmpix.cache import Cache, make_policy
from warmpix.decoder.cuda import CudaDecoder
from warmpix.decoder.limits import Limits
from warmpix.decoder.nvjpeg import NvjpegDecoder
from warmpix.decoder.pynvjpeg import PynvjpegDecoder
from warmpix.device import Completions, Device, Sizing, Transfers
from warmpix.device.base import ALIGNMENT
from warmpix.engine.fallback import PillowPool
from warmpix.engine.flights import Flights
from warmpix.engine.group import Workshop
from warmpix.engine.ingest import Ingest
from warmpix.engine.requests import Context
from warmpix.errors import DeviceUnavailableError
from warmpix.gate import Gate
from warmpix.settings import EngineSettings
from warmpix.sources import Files
from warmpix.transform.cuda import CudaResampler
from warmpix.transform.host import HostResampler

_LARGEST_LAUNCH = 8 << 30  # keeps the kernels' offsets within 32 bits


class Core:
    """Kept apart from Engine so that worker threads and results never keep an Engine alive."""

    def __init__(self, settings: EngineSettings, device: Device) -> None:
        self.settings, self.device = settings, device
        self.gate = Gate()
        self._closing = threading.Lock()
        limits = self.limits = Limits.of(settings)
        sizing = Sizing(settings.buffer_growth_factor, settings.host_buffer_shrink_threshold)
        with device.active(), ExitStack() as teardown:
            teardown.callback(device.close)
            name = self.decoder_name = settings.decoder
            if name == "auto":
                name = self.decoder_name = "cuda" if device.has_kernels else "pillow"
            if name != "pillow" and not device.has_kernels:
                raise DeviceUnavailableError(
                    f"decoder {name!r} needs a GPU, but the device is {device.description}"
                )
            self.completions = Completions(device)
            teardown.callback(self.completions.close)
            self.transfers = Transfers(
                device, self.completions, sizing, settings.pinned_budget, settings.copy_threads
            )
            teardown.callback(self.transfers.close)
            launch_budget = min(settings.scratch_budget // 2, _LARGEST_LAUNCH)
            decoder = None
            if kind := {"cuda": CudaDecoder, "nvjpeg": NvjpegDecoder}.get(name):
                decoder = kind(self.transfers, limits, launch_budget)
                teardown.callback(decoder.close)
            size = settings.cache_size
            policy = make_policy(settings.cache_policy, size, ALIGNMENT, settings.cache_threshold)
            self.cache = Cache(device, self.completions, size, policy)
            teardown.callback(self.cache.close)
            resampler = (
                CudaResampler(self.transfers, launch_budget)
                if device.has_kernels
                else HostResampler()
            )
            port = Port(device, self.gate, self.transfers)
            self.context = Context(self.cache, self.transfers, resampler, port)
            self.answer_stream = device.new_urgent_stream()
            self.flights = Flights(self.cache)
            first_choice = PynvjpegDecoder() if name == "pynvjpeg" else None
            pillow = PillowPool(self.context, self.flights, limits, settings, first_choice)
            teardown.callback(pillow.close)
            self.workshop = Workshop(self.context, self.flights, Files(sizing), decoder, pillow)
            self.ingest = Ingest(self.workshop, limits)
            self._teardown: ExitStack | None = teardown.pop_all()

    def stats(self) -> dict[str, Any]:
        return {
            "device": self.device.name,
            "decoder": self.decoder_name,
            "cache_policy": self.settings.cache_policy,
            **self.cache.stats(),
            **self.flights.stats(),
            **self.device.memory_stats(),
            "scratch_budget_bytes": self.settings.scratch_budget,
            "pinned_budget_bytes": self.settings.pinned_budget,
            **self.transfers.stats(),
            "file_buffer_bytes": self.workshop.files.buffer_bytes,
            "host_syncs": self.device.host_syncs,
        }

    def close(self) -> None:
        self.gate.check_process()
        with self._closing:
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
        callers = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe(1)))
        if any(name.startswith("warmpix.") for name in callers):  # it could wait for itself
            threading.Thread(target=self.finalize, name="closing warmpix").start()
            return
        try:
            self.close()
        except Exception as error:
            warnings.warn(f"an engine did not close cleanly: {error}", RuntimeWarning, stacklevel=1)
