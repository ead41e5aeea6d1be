"""A plug-in for SGLang, which loads its images through an engine. See docs/models.md."""

import io
import logging
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from PIL import Image

from warmpix.core.finalizers import finalize
from warmpix.device.base import View
from warmpix.errors import SourceError, WarmpixError
from warmpix.frontends.transform import Transform

if TYPE_CHECKING:
    from warmpix.engine.engine import Engine

_log = logging.getLogger(__name__)

_PLANAR = Transform(layout="NCHW")
_MODES = ("RGB", "L", "P", "CMYK")  # in which the engine gives what `convert("RGB")` does
_MOST_PILLOW_PROCESSES = 4
_IDLE_SHARE = 4  # the engine keeps at most one part in so many of the cap between images


def working_bytes(pixels: int, file_size: int) -> int:
    """Bounds the device memory that an engine takes to decode one file, besides its result."""
    return 24 * pixels + 16 * file_size + (2 << 20)


class ImageLoader:
    """Decodes single files on any thread, within a cap on device memory.

    The cap covers decodes in progress, the tensors that are still alive, and what the engine keeps.
    """

    def __init__(self, cap: int, device: object = None) -> None:
        self._cap, self._device, self._lock = cap, device, threading.RLock()
        self._engines: dict[tuple[int, str | None], Engine] = {}  # by process and device
        self.left = cap - cap // _IDLE_SHARE

    @property
    def engine(self) -> "Engine":
        """That of this thread's device. It has no cache, since SGLang has its own."""
        import torch

        from warmpix.engine.engine import Engine
        from warmpix.settings import usable_cores

        current = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else None
        with self._lock:
            if (key := (os.getpid(), current)) not in self._engines:
                self._engines[key] = Engine(
                    self._device or current,
                    cache_size=0,
                    scratch_budget=self._cap // _IDLE_SHARE,
                    pillow_threads=min(usable_cores(), _MOST_PILLOW_PROCESSES),
                )
                _log.info("warmpix loads images with %s", self._engines[key].description)
            return self._engines[key]

    def _take(self, size: int) -> bool:
        with self._lock:
            self.left -= size * (has_room := size <= self.left)
            return has_room

    def load(self, data: bytes, exif: bool = True, modes: tuple[str, ...] = _MODES) -> Any:
        """Gives a finished RGB tensor of bytes, channels first. Gives None for a file that Pillow
        must load or refuse: a bad one, one with transparency or deep pixels, or one without room.
        """
        try:
            header = Image.open(io.BytesIO(data))
        except Exception:  # Pillow's plug-ins raise many kinds
            return None
        if header.mode not in modes or "transparency" in header.info:
            return None
        pixels = header.width * header.height
        kept, working = 3 * pixels, working_bytes(pixels, len(data))
        if not self._take(kept + working):
            return None
        try:
            tensor = self._decoded(data, exif)
            finalize(tensor.untyped_storage(), self._take, -kept)
            kept = 0
            return tensor
        except SourceError:
            return None
        except (WarmpixError, MemoryError) as error:
            _log.warning("warmpix leaves an image to Pillow: %s", error)
            return None
        finally:
            self._take(-kept - working)

    def _decoded(self, data: bytes, exif: bool) -> Any:
        import torch

        engine, made = self.engine, []
        device = torch.device(engine.device)

        def allocate(shape: tuple[int, ...]) -> View:
            try:
                made.append(torch.empty(shape[1:], dtype=torch.uint8, device=device))
            except torch.cuda.OutOfMemoryError as error:
                raise MemoryError(str(error)) from None
            return View(made[0].data_ptr(), shape, _PLANAR.values.dtype, made[0])

        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        engine.batch([data], _PLANAR, out=allocate, stream=stream, exif=exif)
        if stream is not None:  # SGLang reads it on other threads, which have other streams
            stream.synchronize()
        return made.pop()

    def around_load_image(
        self,
        real: Callable[..., Any],
        image_bytes: bytes = b"",
        image_file: str = "",
        gpu_image_decode: Any = True,
        apply_exif_orientation: bool = True,
    ) -> Any:
        """Stands for SGLang's `_load_image`. Its own code fetches files, and refuses bad ones."""
        import torch
        from sglang.srt.multimodal.media_io import get_image_bytes

        data = get_image_bytes(image_file) if image_file else image_bytes
        if gpu_image_decode and (tensor := self.load(data, apply_exif_orientation)) is not None:
            return tensor
        # Other models need a PIL image, which is not worth starting CUDA for.
        is_copied = not gpu_image_decode and apply_exif_orientation and torch.cuda.is_initialized()
        if is_copied and (tensor := self.load(data, modes=("RGB",))) is not None:
            return Image.fromarray(tensor.permute(1, 2, 0).contiguous().cpu().numpy())
        return real(data, gpu_image_decode=False, apply_exif_orientation=apply_exif_orientation)


def register() -> None:
    """The entry point. SGLang runs every installed one, so this acts only if it is named."""
    if "warmpix" not in map(str.strip, os.environ.get("SGLANG_PLUGINS", "").split(",")):
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from warmpix.settings import SglangSettings

    loader = ImageLoader(SglangSettings.load().sglang_memory)
    target = "sglang.srt.multimodal.media_io._load_image"
    HookRegistry.register(target, loader.around_load_image, HookType.AROUND)
