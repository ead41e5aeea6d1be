"""Carries out chains: for each of some images, a run of pixel ops."""

import numpy as np

from warmpix.core.images import CHANNELS
from warmpix.device.base import Bytes, Ints, aligned
from warmpix.ops import blur, colour, compose, geometry, tensors, warp  # noqa: F401 (they fill OPS)
from warmpix.ops.launcher import Launcher, number_blocks
from warmpix.ops.op import KERNEL_SOURCE, OPS, PASSES, Checkpoint, Records
from warmpix.ops.pixels import as_image, as_pixels, pixels_at

CHAIN = KERNEL_SOURCE.struct("Chain")

_SPARE_OF_BLOCK = KERNEL_SOURCE.constant("SPARE_OF_BLOCK")
# An image takes a launch for each pass once it is spread, so one of a model's size is not.
_LARGE = 1 << 18  # pixels
_PIXELS_OF_BLOCK = 1 << 15
_TAPS_OF_PIXEL = 256  # that count as one more pixel
_MOST_BLOCKS = 256


def plan_chains(ops: Records, counts: Ints) -> tuple[Records, Ints]:
    """Makes a chain of each `counts` of the ops. Also returns the bytes that each needs.

    The chains lack their sources, and their other addresses count from the start of those bytes.
    """
    chains, firsts = np.empty(len(counts), CHAIN), counts.cumsum() - counts
    height, width = ops["size"].T.astype(np.int64)
    area = height * width
    work = area * (1 + ops["taps"] // _TAPS_OF_PIXEL)
    size = area * CHANNELS[ops["modes"][:, 1]]
    needs = size, work, size * ops["spare"], height + width
    size, work, spare, edge = np.maximum.reduceat(needs, firsts, axis=1)
    blocks = np.where(work > _LARGE, np.minimum(work // _PIXELS_OF_BLOCK, _MOST_BLOCKS), 1)
    spare = np.maximum(np.maximum(spare, 4 * edge), _SPARE_OF_BLOCK * blocks)
    image = aligned(size)
    images = image * np.minimum(counts, 2)
    sizes = images + aligned(spare)
    chains["target"] = starts = sizes.cumsum() - sizes
    chains["other"], chains["spare"] = starts + image, starts + images
    chains["first_op"], chains["ops"], chains["blocks"] = firsts, counts, blocks
    return chains, sizes


def place_chains(chains: Records, sources: Ints | int, start: int) -> None:
    """Gives planned chains their sources, and their memory from `start` on."""
    chains["source"] = sources
    for field in ("target", "other", "spare"):
        chains[field] += start


def ops_of(chain: np.void, ops: Records) -> Records:
    return ops[chain["first_op"] :][: chain["ops"]]


def on_device(launcher: Launcher, chains: Records, ops: Records) -> None:
    """Takes one launch, or if any image is spread, as many as the longest such chain has passes."""
    blocks, turns = number_blocks(chains, chains["blocks"]), 1
    if blocks > len(chains):
        passed, spread = np.append(0, PASSES[ops["kind"]].cumsum()), chains[chains["blocks"] > 1]
        turns = (passed[spread["first_op"] + spread["ops"]] - passed[spread["first_op"]]).max()
    scratch, tables = launcher.scratch_with([chains.tobytes(), ops.tobytes()])
    with scratch:
        for turn in range(turns):
            launcher.kernels["run_chains"](launcher.stream, blocks, *tables, len(chains), turn)


def run_references(pixels: Bytes, ops: Records, checkpoint: Checkpoint) -> Bytes:
    """Takes an image through one chain's ops. It and their inputs are in host memory."""
    image = as_image(pixels, ops["modes"][0, 0])
    for op in ops:
        checkpoint()
        image = OPS[op["kind"]].reference(image, op, checkpoint)
    return as_pixels(image)


def on_host(checkpoint: Checkpoint, chains: Records, ops: Records) -> None:
    for chain in chains:
        own = ops_of(chain, ops)
        source = pixels_at(chain["source"], own["sides"][0], own["modes"][0, 0])
        target = pixels_at(chain["target"], own["size"][-1], own["modes"][-1, 1])
        target[:] = run_references(source, own, checkpoint)
