"""The kernels' program, and what the host reads from its source."""

from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import NDArray

from warmpix.device import Program

PROGRAM = Program(
    Path(__file__).parent / "kernels",
    ("ops.cuh", "colour.cuh", "warp.cuh", "blur.cuh", "chains.cu", "erase.cu"),
)
OP, CHAIN, ERASURE, ERASURES = map(PROGRAM.struct, ("Op", "Chain", "Erasure", "Erasures"))
KINDS, PADDINGS, SAMPLINGS = (
    [name.lower() for name in PROGRAM.enum(enum)] for enum in ("Kind", "Padding", "Sampling")
)
MAX_BLUR_REACH = PROGRAM.constant("MAX_BLUR_REACH")

Records: TypeAlias = NDArray[Any]  # of one of those structs
Floats: TypeAlias = NDArray[Any]
