"""The warning that deep greyscale does not come out as under Pillow."""

import threading
import warnings

from warmpix.api.tensors import Batch
from warmpix.cache.columns import PILLOW_HIGH_BYTE
from warmpix.core.images import CUDA_HIGH_BYTE

_DECODERS = PILLOW_HIGH_BYTE, CUDA_HIGH_BYTE


class HighByteWarner:
    """Warns of the first batch that has such an image, cached or not. Any thread may use it."""

    def __init__(self) -> None:
        self._given = threading.Lock()

    def check(self, batch: Batch) -> None:
        if self._given.locked() or not any(map(batch.decoded_by, _DECODERS)):
            return
        if self._given.acquire(blocking=False):
            warnings.warn(
                "an image is 16-bit greyscale, of which warmpix takes the high byte, as OpenCV "
                'does. This departs from Pillow, whose convert("RGB") clips the values at 255. '
                f"Engine.add reports such files with the decoder {' or '.join(_DECODERS)}. "
                'If it is a mask, mode="unchanged" keeps its class numbers',
                stacklevel=1,
            )
