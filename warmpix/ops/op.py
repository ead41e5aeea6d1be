"""The kernels' source, and the declaration of a pixel op.

A pixel op has two parts of one name: an `OP` in a file of the folder `kernels`, and its reference,
a function under `@pixel_op` that does the same on the host. chains.py imports its file.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from warmpix.device import KernelSource

Records: TypeAlias = NDArray[Any]  # of one of the kernels' structs
Floats: TypeAlias = NDArray[Any]
Checkpoint: TypeAlias = Callable[[], None]  # long work calls it, and it raises to stop that
Reference: TypeAlias = Callable[[Image.Image, np.void, Checkpoint], Image.Image]

_FOLDER = Path(__file__).parent / "kernels"
_DECLARED = [
    (path.name, name, int(passes))
    for path in sorted(_FOLDER.glob("*.cuh"))
    for name, passes in re.findall(r"^OP\((\w+), (\d+)\)", path.read_text("utf-8"), re.MULTILINE)
]
_CASES = " ".join(f"X({kind}, {name}, {n})" for kind, (_, name, n) in enumerate(_DECLARED))

KERNEL_SOURCE = KernelSource(
    _FOLDER,
    (
        *("view.cuh", "pixel.cuh", "convert.cuh", "weights.cu", "passes.cu", "wide.cu"),
        *("op.cuh", *dict.fromkeys(file for file, *_ in _DECLARED), "chains.cu"),
        *("pack.cu", "erase.cu"),
    ),
    f"#define EACH_OP(X) {_CASES}\n",
)
OP = KERNEL_SOURCE.struct("Op")
PASSES = np.array([passes for *_, passes in _DECLARED])  # of each kind
FILTERS, ARITHMETICS, PADDINGS = (
    [name.lower() for name in KERNEL_SOURCE.enum(enum)]
    for enum in ("Filter", "Arithmetic", "Padding")
)


class PixelOp(NamedTuple):
    """An operation from one image of bytes to another. A record of type OP holds its arguments.

    takes_indices: whether it applies to a palette's indices. If not, it leaves them alone.
    spare: bytes of working memory for each value of its result.
    taps: from its values, how many pixels it reads for each that it makes, if those are many. It
        may be given more values than the op uses.
    input_sizes: from its record, the bytes that it reads at each of `inputs` that is not zero.
    probes: a variant and values for each of its ways that Pillow's compiler could round otherwise.
    """

    name: str
    kind: int
    reference: Reference
    takes_indices: bool = False
    spare: int = 0
    taps: Callable[..., Any] | None = None
    input_sizes: Callable[[np.void], tuple[int, ...]] = lambda op: ()
    probes: tuple[tuple[int, tuple[float, ...]], ...] = ()


OPS: dict[int, PixelOp] = {}  # by kind


def pixel_op(**traits: Any) -> Callable[[Reference], PixelOp]:
    """Pairs a reference with the kernels' op of its name. `traits` are PixelOp's."""

    def declare(reference: Reference) -> PixelOp:
        kind = [name for _, name, _ in _DECLARED].index(reference.__name__)
        OPS[kind] = PixelOp(reference.__name__, kind, reference, **traits)
        return OPS[kind]

    return declare
