"""Damaged copies of good files, and the check that none gives wrong pixels.

    python -m tests.support.mutants DEVICE COUNT [SEED]

DEVICE is cpu, cuda:N, emulated, or sanitized: emulated, under ASan (to be preloaded) and UBSan.
"""

import sys
import warnings
from collections import Counter

import numpy as np

import warmpix
from tests.support.emulated import EmulatedDevice
from tests.support.images import assert_same, exif_with, jpeg, picture, reference, save
from tests.support.jpeg_writer import write_jpeg
from tests.support.pipeline import expected_batch

BATCH = 100


def originals():
    rng = np.random.default_rng(0)
    return [
        jpeg(0, 40, 24),
        jpeg(1, 33, 17, subsampling=0, optimize=True, quality=95),
        jpeg(2, 48, 32, subsampling=1, restart_marker_blocks=2),
        jpeg(3, 20, 30, exif=exif_with(6), icc_profile=b"profile", optimize=True),
        jpeg(4, 16, 16, xmp=b'<x tiff:Orientation="3"/>', optimize=True),
        jpeg(5, 24, 24, progressive=True),
        save(picture(6, 30, 20).convert("L"), optimize=True),
        save(picture(7, 16, 16).convert("CMYK"), optimize=True),
        write_jpeg(rng, 30, 20, [(2, 1), (1, 2), (1, 1)], [[0], [1, 2]], restart=3),
        write_jpeg(rng, 20, 20, [(4, 1), (1, 1), (2, 1)], wide_quant=True),
    ]


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at, kind = int(rng.integers(2, len(data))), rng.integers(8)
        if kind < 2:  # just after a marker, where the lengths and counts are
            marker = data.find(0xFF, at)
            data[min(marker + int(rng.integers(1, 14)), len(data) - 1)] = rng.choice(
                [0, 1, 2, 3, 4, 0x11, 0x22, 0x41, 0xFF, rng.integers(256)]
            )
        elif kind < 4:
            data[at] ^= 1 << int(rng.integers(8))
        elif kind == 4:
            data[at:at] = rng.bytes(int(rng.integers(1, 9)))
        elif kind == 5:
            data[at:at] = bytes([0xFF, rng.choice([0, 0xFF, 0xD0, 0xD1, 0xD9, 0xDA, 0xC4])])
        elif kind == 6:
            del data[at + 1 : at + 1 + int(rng.choice([1, 2, 30, 5000]))]
        else:
            other = int(rng.integers(len(data)))
            data[at:at] = data[other : other + int(rng.integers(1, 200))]
    return bytes(data)


def check_mutant(engine, data, result):
    if result.error is not None:
        assert isinstance(result.error, warmpix.SourceError)
        return result.error.code
    got = engine.get(result.key).numpy()
    try:
        expected = reference(data)
    except Exception:
        expected = _lenient_reference(data)
    assert_same(got, expected, f"from {result.decoder} for {data.hex()}")
    return result.decoder


def _lenient_reference(data):
    """Where we promise more than Pillow: a missing end marker, and EXIF that it chokes on."""
    with warmpix.Engine("cpu", 0, pillow_threads=1) as engine:
        return engine.get(data).numpy()


def run(engine, count, seed):
    """Decodes `count` mutants in batches with good files. Returns how each ended."""
    rng = np.random.default_rng(seed)
    good = originals()
    expected = [reference(data) for data in good]
    outcomes = Counter()
    for first in range(0, count, BATCH):
        engine.clear()
        picks = rng.integers(len(good), size=min(BATCH, count - first))
        files = [mutate(rng, good[pick]) for pick in picks]
        half = len(files) // 2
        results = engine.add([*files[:half], *good, *files[half:]])
        for pixels in expected:
            assert_same(engine.get(results.pop(half).key).numpy(), pixels)
        spec = warmpix.Transform(resize=first % 50 + 1, crop=9, filter="bicubic")
        assert_same(engine.batch(good, spec).numpy(), expected_batch(good, spec))
        outcomes.update(check_mutant(engine, *pair) for pair in zip(files, results, strict=True))
    return outcomes


def main(device, count, seed=0):
    warnings.simplefilter("ignore")
    if device in ("emulated", "sanitized"):
        device = EmulatedDevice(sanitize=device == "sanitized")
    with warmpix.Engine(device, "256MiB", max_pixels=1 << 20) as engine:
        print(dict(run(engine, int(count), int(seed))))


if __name__ == "__main__":
    main(*sys.argv[1:])
