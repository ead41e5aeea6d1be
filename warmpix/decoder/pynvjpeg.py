"""Decoding by the pynvjpeg package: one image at a time, to host memory."""

import threading

from PIL import Image

from warmpix.decoder.limits import Limits
from warmpix.decoder.outline import SIGNATURE, outline
from warmpix.decoder.pillow import reading
from warmpix.errors import DeviceUnavailableError

_lock = threading.Lock()  # the package has one decoder for the whole process


class PynvjpegDecoder:
    name = "pynvjpeg"

    def __init__(self) -> None:
        try:
            from nvjpeg import NvJpeg
        except ImportError as error:
            raise DeviceUnavailableError(
                f"pynvjpeg cannot be imported ({error}); `make pynvjpeg` builds it"
            ) from error
        self._decoder = NvJpeg()

    def decode(self, data: bytes, exif: bool, limits: Limits) -> Image.Image | None:
        """None for a file that is left to Pillow.

        A decode that fails leaks device memory, so only whole files of the usual kinds are tried.
        """
        if not data.startswith(SIGNATURE):
            return None
        found = outline(data, limits)
        usual = found.process in (0, 2) and found.is_usual_ycbcr()
        orientation = (
            reading.jpeg_orientation(data)
            if usual and found.ended and found.has_every_scan()
            else 0
        )
        if not orientation:
            return None
        try:
            with _lock:
                pixels = self._decoder.decode(data)
        except Exception:
            return None
        if pixels is None or pixels.shape != (found.height, found.width, 3):
            return None
        image = Image.frombuffer("RGB", (found.width, found.height), pixels, "raw", "BGR", 0, 1)
        return reading.upright(image, orientation) if exif else image
