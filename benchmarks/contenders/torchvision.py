"""torchvision's batched CUDA decoder."""

import torch
from torchvision.io import ImageReadMode, decode_jpeg

from benchmarks.common import median_seconds


def _tensors(files):
    return [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in files]


def _decode(tensors):
    decoded = decode_jpeg(tensors, ImageReadMode.RGB, "cuda")
    torch.cuda.synchronize()
    return decoded


def measure(images):
    tensors = _tensors(images.fresh())
    yield "cold", "", images.batch / median_seconds(lambda: _decode(tensors), warm_up=2, least=3)
    yield "pixels", "", (t.permute(1, 2, 0).cpu().numpy() for t in _decode(_tensors(images.files)))
