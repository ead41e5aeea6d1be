"""Finds the device on which a program wants its images, although it has never said so."""

import functools
import gc
import os

import torch

from warmpix.core.interrupts import Deferred
from warmpix.settings import EngineSettings


class ProgramsDevice:
    """Follows a program through one pass. It does not start CUDA."""

    _card: tuple[int, str] | None = None  # torch's current one, and the answer then

    @functools.cached_property
    def _count(self) -> int:
        return int(torch.cuda.device_count())

    @functools.cached_property
    def _chosen(self) -> str:
        with Deferred():  # pydantic would wrap a signal handler's exception
            return EngineSettings.load().device

    @functools.cached_property
    def _has_model(self) -> bool:
        return torch.nn.Parameter in map(type, gc.get_objects())

    def now(self) -> str:
        """The device that `WARMPIX_DEVICE` names, or else the GPU that the program uses.

        That is the host for a program that has a model and has put nothing on any GPU.
        """
        if self._chosen != "auto":
            return self._chosen
        if self._card and self._card[0] == torch.cuda.current_device():
            return self._card[1]
        count, is_started = self._count, torch.cuda.is_initialized()
        current = torch.cuda.current_device() if is_started else 0
        cards = range(count if is_started else 0)
        used = {card: size for card in cards if (size := torch.cuda.memory_reserved(card))}
        if current or used:  # the first card is also current if the program has set none
            self._card = current, f"cuda:{current or max(used, key=used.__getitem__)}"
            return self._card[1]
        if not count or self._has_model or not torch.cuda.is_available():
            return "cpu"
        rank = os.environ.get("LOCAL_RANK", "")
        return f"cuda:{int(rank) % count if rank.isdigit() else 0}"
