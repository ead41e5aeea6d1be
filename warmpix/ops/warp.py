"""Pillow's affine and perspective transforms."""

import numpy as np
from PIL import Image

from warmpix.ops.op import FILTERS, Checkpoint, pixel_op
from warmpix.ops.pixels import ink_of

_TURN = 0.866, -0.5, 10.14, 0.5, 0.866, -5.86
_TILT = *_TURN, 0.003, -0.002


def _transformed(image: Image.Image, op: np.void, method: Image.Transform) -> Image.Image:
    filter, size = Image.Resampling[FILTERS[op["variant"]].upper()], op["size"].tolist()[::-1]
    ink = ink_of(op["fill"], image)
    return image.transform(tuple(size), method, op["values"].tolist(), filter, fillcolor=ink)


@pixel_op(
    takes_indices=True, probes=tuple((FILTERS.index(f), _TURN) for f in ("bilinear", "bicubic"))
)
def warp(image: Image.Image, op: np.void, checkpoint: Checkpoint) -> Image.Image:
    """An affine transform. Its six values map output to source, and its variant is the filter."""
    return _transformed(image, op, Image.Transform.AFFINE)


@pixel_op(
    takes_indices=True,
    probes=tuple((FILTERS.index(f), _TILT) for f in ("nearest", "bilinear", "bicubic")),
)
def perspective(image: Image.Image, op: np.void, checkpoint: Checkpoint) -> Image.Image:
    """Like `warp`, with Pillow's eight coefficients."""
    return _transformed(image, op, Image.Transform.PERSPECTIVE)
