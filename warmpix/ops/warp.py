"""Pillow's affine transform."""

import numpy as np
from PIL import Image

from warmpix.ops.op import FILTERS, Checkpoint, pixel_op
from warmpix.ops.pixels import fill_of

_TURN = 0.866, -0.5, 10.14, 0.5, 0.866, -5.86


@pixel_op(
    takes_indices=True, probes=tuple((FILTERS.index(f), _TURN) for f in ("bilinear", "bicubic"))
)
def warp(image: Image.Image, op: np.void, checkpoint: Checkpoint) -> Image.Image:
    """An affine transform. Its values map output to source, and its variant is the filter."""
    filter, matrix = Image.Resampling[FILTERS[op["variant"]].upper()], op["values"][:6].tolist()
    fill = fill_of(op["fill"], len(image.getbands()))
    size, colour = tuple(op["size"].tolist()[::-1]), fill if len(fill) > 1 else fill[0]
    return image.transform(size, Image.Transform.AFFINE, matrix, filter, fillcolor=colour)
