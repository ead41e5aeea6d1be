"""torchvision on the device, where it decodes and encodes whole batches by nvJPEG."""

import io
import time
import warnings

import torch
import torchvision
from PIL import Image
from torchvision.io import ImageReadMode, decode_jpeg, encode_jpeg
from torchvision.transforms.v2.functional import resize

from benchmarks.speed.contenders import check


def start(device, with_torch):
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    return {"name": f"torchvision {torchvision.__version__}"}


class Thumbnails:
    """From bytes to bytes. A batch's files come to the host in one copy."""

    def __init__(self, work, images, device, cleanup, side, quality):
        self._device, self._side, self._quality, self.notes = device, side, quality, {}
        self._batch = list(map(images.copy, range(images.batch)))  # it keeps nothing
        sides = {min(Image.open(io.BytesIO(file)).size) for file in self._convert()}
        check(sides == {side}, f"the shorter sides are {sides}")

    def _wait(self):
        if self._device == "cuda":  # the decoder and the encoder have streams of their own
            torch.cuda.synchronize()

    def _convert(self):
        encoded = [torch.frombuffer(data, dtype=torch.uint8) for data in self._batch]
        decoded = decode_jpeg(encoded, ImageReadMode.RGB, self._device)
        self._wait()
        small = [resize(image, [self._side]).contiguous() for image in decoded]
        self._wait()
        files = encode_jpeg(small, self._quality)
        self._wait()
        parts = torch.cat(files).cpu().split([len(file) for file in files])
        return [part.numpy().tobytes() for part in parts]

    def turn(self, seconds):
        start, count = time.perf_counter(), 0
        while not count or time.perf_counter() < start + seconds:
            count += len(self._convert())
        return {"rate": count / (time.perf_counter() - start)}
