"""torchvision's Pillow pipeline, restated with Pillow alone. test_batch checks the restatement."""

import numpy as np
from PIL import Image

from tests.support.images import reference_image


def transformed(data, spec, box=None, flip=False):
    image = reference_image(data) if isinstance(data, bytes) else data
    if box is not None:
        top, left, height, width = box
        image = image.crop((left, top, left + width, top + height))
    if size := spec.resize:
        if isinstance(size, int):
            size = [int(size * side / min(image.size)) for side in image.size[::-1]]
        image = image.resize(size[::-1], Image.Resampling[spec.filter.upper()])
    if spec.crop:
        top, left = (
            round((have - want) / 2) if have >= want else -((want - have) // 2)
            for have, want in zip(image.size[::-1], spec.crop, strict=True)
        )
        image = image.crop((left, top, left + spec.crop[1], top + spec.crop[0]))
    pixels = np.asarray(image)[:, :: -1 if flip else 1, :: -1 if spec.channels == "BGR" else 1]
    if spec.dtype != "uint8":
        mean, std = np.float32(spec.mean or 0), np.float32(spec.std or 1)
        pixels = ((pixels.astype(np.float32) / 255 - mean) / std).astype(spec.dtype)
    return pixels.transpose(2, 0, 1) if spec.layout == "NCHW" else pixels


def expected_batch(files, spec, boxes=None, flips=None):
    boxes = [None] * len(files) if boxes is None else boxes
    flips = [False] * len(files) if flips is None else flips
    return np.stack(
        [transformed(f, spec, *rest) for f, *rest in zip(files, boxes, flips, strict=True)]
    )
