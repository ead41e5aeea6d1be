"""The progressive files that suit the GPU least, beside Pillow: python -m benchmarks.progressive"""

import io
import struct
import sys

import numpy as np
from PIL import Image

import warmpix
from benchmarks.common import fresh_batch, median_seconds
from tests.support.images import picture, reference, save
from tests.support.jpeg_writer import segment
from tests.support.progressive_writer import Scan, write_progressive

_SIDE = 2048


def _densest(refined):
    """Grey, with a symbol of two bits for every coefficient, in a first scan or a refinement."""
    blocks = (_SIDE // 8) ** 2

    def scan(first, last, bits, data):
        return segment(0xDA, bytes([1, 1, 0, first, last, bits])) + data

    def table(number, symbol):
        return segment(0xC4, bytes([number, 1, *[0] * 15, symbol]))

    head = segment(0xDB, b"\0" + b"\1" * 64)
    head += segment(0xC2, struct.pack(">BHHB", 8, _SIDE, _SIDE, 1) + b"\1\x11\0")
    head += table(0, 0) + scan(0, 0, 0, bytes(blocks // 8))
    if refined:
        head += table(16, 0) + scan(1, 63, 0x01, bytes(blocks // 8))
    dense = table(16, 1) + scan(1, 63, 0x10 * refined, b"\x55" * (blocks * 63 // 4))
    return b"\xff\xd8" + head + dense + b"\xff\xd9"


def _written(script):
    return write_progressive(np.random.default_rng(0), 512, 512, [(1, 1)], [Scan([0]), *script])


def worst_files():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (2000, 2000, 3), np.uint8))
    yield "4 megapixels of noise at quality 100", save(noise, progressive=True, quality=100)
    yield "24 megapixels of flat colour", save(Image.new("RGB", (6000, 4000)), progressive=True)
    restarts = save(picture(0, 2000, 2000, noise=20), progressive=True, restart_marker_blocks=1)
    yield "4 megapixels with a restart after every block", restarts
    steps = [(0, 3), (3, 2), (2, 1), (1, 0)]
    yield "253 scans", _written(Scan([0], k, k, *bits) for bits in steps for k in range(1, 64))
    yield "One scan of 4 million symbols of two bits", _densest(False)
    yield "The same as a refinement", _densest(True)


def main(device="cuda:0"):
    with warmpix.Engine(device, "1GiB") as engine:
        for name, data in worst_files():
            with engine.get(data) as image:
                if not np.array_equal(image.numpy(), reference(data)):
                    raise SystemExit(f"{name}: the pixels are not Pillow's")
            ours = median_seconds(engine.add, lambda d=data: [fresh_batch([d], 1)], 0.1, 1, 3)
            theirs = median_seconds(
                lambda d=data: Image.open(io.BytesIO(d)).load(), tuple, 0.1, 1, 3
            )
            print(f"{name}: {ours * 1e3:.1f} ms by {image.decoder}; Pillow {theirs * 1e3:.1f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
