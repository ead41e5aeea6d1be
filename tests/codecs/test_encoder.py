"""The encoder's kernels against Pillow, byte for byte."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import warmpix
from tests.support.emulated import EmulatedDevice, sanitizer_environment
from tests.support.images import jpeg, picture, reference_image, save
from warmpix.codecs.jpeg.encoding.encoder import JpegEncoder
from warmpix.codecs.jpeg.format import JpegFormat
from warmpix.core.images import MODES
from warmpix.device import Completions, Scratch, Sizing, Transfers

KINDS = "4:2:0", "4:2:2", "4:4:4", "grey"
TILE_MCUS = {"4:2:0": 31, "4:2:2": 47, "4:4:4": 63, "grey": 191}


def pixels_of(rng, height, width, kind):
    """Something like a photo, noise, the largest coefficients, long runs of zeros, or no detail."""
    shape = height, width, 3
    match rng.integers(6):
        case 0:
            pixels = np.asarray(picture(int(rng.integers(1 << 30)), width, height))
        case 1:
            pixels = rng.integers(0, 256, shape)
        case 2:
            pixels = 255 * rng.integers(0, 2, shape)
        case 3:
            squares = 255 * rng.integers(0, 2, (height // 8 + 1, width // 8 + 1, 3))
            pixels = squares.repeat(8, 0).repeat(8, 1)[:height, :width]
        case 4:
            down, across = (
                np.cos((np.arange(n) + 0.5) * np.pi * rng.integers(4, 8) / 8) for n in shape[:2]
            )
            pixels = 128 + np.outer(down, across)[..., None] * rng.integers(-127, 128, 3)
        case _:
            pixels = np.broadcast_to(rng.choice([0, 128, 255], 3), shape)
    return np.ascontiguousarray(pixels[..., 0] if kind == "grey" else pixels, np.uint8)


def check(engine, cases):
    with engine._runtime.call() as runtime:
        compare(runtime.transfers, runtime.encoder, runtime.encode_stream, cases)


def compare(transfers, encoder, stream, cases):
    """Encodes (pixels, quality, kind) cases in one call, each from memory of its exact size."""
    formats = [JpegFormat(quality, 2 if kind == "grey" else kind) for _, quality, kind in cases]
    with Scratch(transfers.device, [case[0].nbytes for case in cases], stream) as addresses:
        images = []
        for address, (pixels, _, kind) in zip(addresses, cases, strict=True):
            transfers.upload_array(address, pixels, stream)
            images.append((address, *pixels.shape[:2], MODES.index("L") * (kind == "grey")))
        files = list(map(bytes, encoder.encode(np.array(images), formats, stream)))
    for file, (pixels, quality, kind) in zip(files, cases, strict=True):
        options = {} if kind == "grey" else {"subsampling": kind}
        is_equal = file == save(Image.fromarray(pixels), quality=quality, **options)
        assert is_equal, f"{pixels.shape} as {kind} at quality {quality}"


def seeded_cases(seed, longest, qualities):
    rng = np.random.default_rng(seed)
    return [
        (pixels_of(rng, *rng.integers(1, longest, 2).tolist(), kind), quality, kind)
        for quality in qualities
        for kind in KINDS
    ]


def cases_at_the_ends_of_tiles(seed):
    """A last tile of one flat grey block has 6 bits, so a byte may span two tiles and the fill."""
    rng, cases = np.random.default_rng(seed), []
    for kind, mcus in TILE_MCUS.items():
        side = 16 if kind in KINDS[:2] else 8
        for width in (mcus * side, mcus * side + 1, 2 * mcus * side + 1):
            cases.append((pixels_of(rng, 8, width, kind), 100, kind))
    for level in range(0, 256, 8):
        flat = np.full((1, 8 * TILE_MCUS["grey"] + 1), 128, np.uint8)
        flat[0, : level % 11] = level
        cases.append((flat, 90, "grey"))
    return cases


def test_seeded_sizes_at_every_quality(kernels):
    on_gpu = kernels.device != "cpu"
    check(kernels, seeded_cases(0, 600 if on_gpu else 150, range(101)))


@pytest.mark.parametrize("kind", KINDS)
def test_every_way_that_an_edge_can_cut_an_mcu(kernels, kind):
    rng, sides = np.random.default_rng(1), range(1, 19)
    shapes = [(h, w) if kind == "grey" else (h, w, 3) for h in sides for w in sides]
    check(kernels, [(rng.integers(0, 256, shape, np.uint8), 95, kind) for shape in shapes])


def test_the_ends_of_tiles(kernels):
    check(kernels, cases_at_the_ends_of_tiles(2))


def test_the_longest_sides(kernels):
    rng = np.random.default_rng(3)
    check(
        kernels,
        [(pixels_of(rng, *sides, "4:2:0"), 50, "4:2:0") for sides in [(1, 65500), (65500, 2)]],
    )


def test_files_that_span_staging_buffers(open_engine, kernel_device):
    engine = open_engine(kernel_device, pinned_budget="1MiB")
    noise = np.random.default_rng(4).integers(0, 256, (700, 900, 3), np.uint8)
    assert (
        len(save(Image.fromarray(noise), quality=100))
        > 1.5 * engine._runtime.transfers.largest_piece
    )
    check(engine, [(np.ascontiguousarray(noise[:n]), 100, "4:4:4") for n in (9, 700, 200, 200, 9)])


def test_launches_do_not_grow_with_the_batch(open_engine):
    engine, counts = open_engine("emulated"), []
    keys = [result.key for result in engine.add([jpeg(n, 20 + n, 50) for n in range(40)])]
    for some in keys[:2], keys:
        (launches := engine._runtime.device.launches).clear()
        engine.encode(some, warmpix.Transform(fit=16))
        counts.append(dict(launches))
    assert counts[0] == counts[1]
    assert counts[0]["launch_code_tiles"] == 1


def test_scratch_stays_within_the_budget(open_engine, kernel_device):
    engine = open_engine(kernel_device, scratch_budget="2MiB")
    files = [jpeg(seed, 120, 100) for seed in range(40)] + [jpeg(0, 700, 500)]
    keys = [result.key for result in engine.add(files)]
    device, used = engine._runtime.device, {}
    allocate, free, peaks = device.allocate, device.free, []

    def watched(size, stream):
        used[address := allocate(size, stream)] = size
        peaks.append(sum(used.values()))
        return address

    device.allocate = watched
    device.free = lambda address, stream: (used.pop(address, None), free(address, stream))
    expected = [save(reference_image(file)) for file in files]
    assert engine.encode(keys[:-1]) == expected[:-1]
    assert max(peaks) <= 1 << 20
    assert engine.encode(keys[-2:]) == expected[-2:]  # one that is over the budget alone
    assert not used


def under_the_sanitizers():
    device = EmulatedDevice(sanitize=True)  # with no engine, whose other kernels are slow to build
    with closing(Completions(device)) as completions:
        transfers = Transfers(device, completions, Sizing(1, 1), 1 << 20)
        encoder = JpegEncoder(transfers, 1 << 30, lambda: None)
        for case in seeded_cases(5, 150, (1, 60, 100, 100)) + cases_at_the_ends_of_tiles(6):
            compare(transfers, encoder, device.new_stream(), [case])  # so a stray leaves its array


def test_no_access_strays_and_nothing_overflows():
    code = f"import {__name__} as tests; tests.under_the_sanitizers()"
    root, environment = Path(__file__).parents[2], sanitizer_environment()
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=root, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
