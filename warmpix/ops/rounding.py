"""Finds out whether this host's Pillow rounds as the kernels do, which follow its x86-64 build.

Its aarch64 build fuses multiply-adds. Blending shows that in many pixels, but the other ops in too
few for a probe to be sure of. So if any op differs, none that has a probe is trusted.
"""

import functools
import warnings
from typing import Any

import numpy as np

from warmpix.core.images import CHANNELS
from warmpix.core.interrupts import checkpoint
from warmpix.device import Device, Stream
from warmpix.device.base import Bytes, address_of
from warmpix.ops import chains as kernel
from warmpix.ops.launcher import Launcher
from warmpix.ops.op import OP, OPS, Records

_SIDE = 32


def _probes() -> Records:
    listed = [(op, *probe) for op in OPS.values() for probe in op.probes]
    ops = np.zeros(len(listed), OP)
    ops["sides"] = ops["size"] = _SIDE
    for record, (op, variant, values) in zip(ops, listed, strict=True):
        record["kind"], record["variant"], record["spare"] = op.kind, variant, op.spare
        record["values"][: len(values)] = values
    return ops


def _ways(ops: Records) -> Records:
    return np.asarray(ops["kind"] << 8 | ops["variant"])


class CheckedChains:
    """Runs chains on a device, or else by Pillow where that would give other bytes.

    It blocks once, on a stream of its own, to compare the two. Chains that Pillow takes block on
    the caller's stream.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._differing: list[str] | None = None

    def __call__(self, launcher: Launcher, chains: Records, ops: Records) -> None:
        if self._differing != [] and (doubtful := np.isin(_ways(ops), self._probed)).any():
            if self._differing is None:
                self._differing = self._compare(launcher._replace(stream=self._stream))
            if self._differing:
                warnings.warn(
                    f"this host's Pillow rounds {', '.join(self._differing)} otherwise than the "
                    "GPU. To match it, images that take an enhancer, a blend, HSV, one of its "
                    "filters or a smooth warp are augmented by Pillow, which is far slower",
                    RuntimeWarning,
                    stacklevel=1,
                )
                for_pillow = np.logical_or.reduceat(doubtful, chains["first_op"])
                _run_in_pillow(launcher, chains[for_pillow], ops)
                chains = chains[~for_pillow]
        if len(chains):
            kernel.on_device(launcher, chains, ops)

    @functools.cached_property
    def _probed(self) -> Records:
        return _ways(_probes())

    @functools.cached_property
    def _stream(self) -> Stream:
        """The probes' stream, which outlives the scratch that is freed on it."""
        return self._device.new_stream()

    def _compare(self, launcher: Launcher) -> list[str]:
        """Names the ops on which the kernels and Pillow differ, for an image of noise. Blocks."""
        rng, ops, stream = np.random.default_rng(0), _probes(), launcher.stream
        image = rng.integers(0, 256, (_SIDE, _SIDE, 3), np.uint8)
        weights = rng.random(image.size // 4, np.float32)  # whose bytes serve as a second image
        chains, sizes = kernel.plan_chains(ops, np.ones(len(ops), int))
        results = np.empty(sizes.sum(), np.uint8)
        scratch, (source, more) = launcher.scratch_with(
            [image.tobytes(), weights.tobytes()], results.size
        )
        with scratch as (_, start):
            ops["inputs"][:, 0] = more
            kernel.place_chains(chains, source, start)
            kernel.on_device(launcher, chains, ops)
            launcher.transfers.download(results, start, stream)
        ops["inputs"][:, 0] = address_of(weights)
        differing = (
            OPS[ops["kind"][at]].name
            for at, chain in enumerate(chains)
            if results[chain["target"] - start :][: image.size].tobytes()
            != kernel.run_references(image, ops[at : at + 1], checkpoint).tobytes()
        )
        return list(dict.fromkeys(differing))


def _downloaded(launcher: Launcher, address: Any, *shape: int) -> Bytes:
    array = np.empty(shape, np.uint8)
    launcher.transfers.download(array, int(address), launcher.stream)
    return array


def _run_in_pillow(launcher: Launcher, chains: Records, ops: Records) -> None:
    for chain in chains:
        own, inputs = kernel.ops_of(chain, ops).copy(), []  # the list keeps the inputs alive
        for op in own:
            for number, size in enumerate(OPS[op["kind"]].input_sizes(op)):
                if address := op["inputs"][number]:
                    inputs.append(_downloaded(launcher, address, size))
                    op["inputs"][number] = address_of(inputs[-1])
        shape = *own["sides"][0], CHANNELS[own["modes"][0, 0]]
        pixels = _downloaded(launcher, chain["source"], *shape)
        result = kernel.run_references(pixels, own, checkpoint)
        launcher.transfers.upload_array(int(chain["target"]), result, launcher.stream)
