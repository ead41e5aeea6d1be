"""torchvision's batched CUDA decoder."""

from concurrent.futures import ThreadPoolExecutor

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
    with ThreadPoolExecutor(2) as threads:
        for count in (1, 2):
            seconds = median_seconds(
                lambda n=count: list(threads.map(_decode, [tensors] * n)), warm_up=2, least=3
            )
            yield "cold", f"{count} threads", count * images.batch / seconds
    yield "pixels", "", (t.permute(1, 2, 0).cpu().numpy() for t in _decode(_tensors(images.files)))
