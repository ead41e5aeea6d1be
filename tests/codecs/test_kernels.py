"""The CUDA decoder against Pillow: on a GPU, and everywhere with the kernels built as host C++."""

import re
import struct

import numpy as np
import pytest
from blake3 import blake3
from PIL import Image

from tests.support.emulated import SHIM, EmulatedDevice
from tests.support.images import assert_same, exif_with, jpeg, picture, reference, save, unfinished
from tests.support.jpeg_writer import random_sampling, segment, write_jpeg
from warmpix.codecs.jpeg import layout
from warmpix.device import KernelSource
from warmpix.device.base import address_of

TEST_KERNEL = str(SHIM.with_name("duplicates.cu"))
JFIF = segment(0xE0, b"JFIF\0\1\1\0\0\1\0\1\0\0")


@pytest.fixture
def kernels(kernels, either_way):
    return kernels


def adobe(transform):
    return segment(0xEE, b"Adobe\0\x64\0\0\0\0" + bytes([transform]))


def check(engine, files, decoder="cuda", exif=True):
    for number, (data, result) in enumerate(zip(files, engine.add(files, exif=exif), strict=True)):
        assert (result.error, result.decoder) == (None, decoder), (number, engine.stats())
        assert_same(engine.get(result.key).numpy(), reference(data, exif), f"in file {number}")


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
def test_every_small_size(kernels, subsampling):
    sides = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33]
    check(kernels, [jpeg(w * h, w, h, subsampling=subsampling) for w in sides for h in sides])


def test_qualities_and_modes(kernels):
    check(
        kernels,
        [
            save(picture(q, 203, 131, noise).convert(mode), quality=q, optimize=q % 2)
            for q, noise in [(1, 128), (30, 5), (75, 0), (95, 40), (100, 128)]
            for mode in ("L", "RGB", "CMYK")
        ],
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_structures(kernels, seed):
    """Sampling, scans, restarts, tables and colour markers, all drawn at random."""
    rng = np.random.default_rng(seed)
    files = []
    for _ in range(25):
        sampling, scans = random_sampling(rng), []
        for c in range(len(sampling)):
            joined = sum(sampling[m][0] * sampling[m][1] for m in [*scans[-1], c]) if scans else 99
            if joined <= 10 and rng.random() < 0.8:
                scans[-1].append(c)
            else:
                scans.append([c])
        rng.shuffle(scans)
        markers = [b"", JFIF, adobe(0), adobe(1), adobe(2), JFIF + adobe(0)]
        files.append(
            write_jpeg(
                rng,
                *rng.integers(1, [150, 70]).tolist(),
                sampling,
                scans,
                restart=int(rng.choice([0, 0, 1, 2, 7])),
                wide_quant=rng.random() < 0.2,
                shared_tables=rng.random() < 0.3,
                ids=b"RGBK" if rng.random() < 0.3 else None,
                extra=markers[rng.integers(len(markers))],
                fill=int(rng.choice([0, 0, 1, 200])),
            )
        )
    check(kernels, files)


@pytest.mark.parametrize("restart", [0, 1, 3, 500])
def test_scans_that_span_many_thread_blocks(kernels, restart):
    options = {"quality": 97, "restart_marker_blocks": restart}
    files = [save(picture(s, 900, 700, 30), subsampling=s, **options) for s in (0, 2)]
    assert min(map(len, files)) > 8 * 32768
    check(kernels, files)


@pytest.mark.parametrize("optimize", [False, True])
def test_streams_that_resynchronise_badly(kernels, optimize):
    flat = Image.new("RGB", (2000, 1500), (200, 30, 90))
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8))
    squares = Image.fromarray((np.indices((600, 2000)).sum(0) % 2 * 255).astype(np.uint8))
    files = [save(image, quality=100, optimize=optimize) for image in (flat, noise)]
    check(kernels, [*files, save(squares.convert("RGB"), quality=90, optimize=optimize)])


@pytest.mark.parametrize(
    "options", [{}, {"optimize": True}, {"optimize": True, "restart_marker_blocks": 700}]
)
def test_flat_areas_with_specks(kernels, options):
    """Their subsequences are alike but for what follows them, or for a marker."""
    files = []
    for seed in range(8):
        rng, pixels = np.random.default_rng(seed), np.full((1200, 2000, 3), 90, np.uint8)
        pixels[rng.integers(1200, size=90), rng.integers(2000, size=90)] = 255
        files.append(save(Image.fromarray(pixels), quality=90, **options))
    check(kernels, files)


def test_only_subsequences_that_decode_alike_are_duplicates():
    """A wrong duplicate would seldom show in pixels, as it needs a rare state to be looked up."""
    device, folder = EmulatedDevice(), layout.KERNEL_SOURCE.folder
    files = *layout.KERNEL_SOURCE.files[:3], "markers.cu", "huffman.cuh"
    files += "subsequence.cuh", "memo.cuh", TEST_KERNEL
    words = np.full((layout.MAX_SUBSEQ_BYTES // 4 + 3, layout.TILE_SUBSEQS), 7, np.uint32)
    sizes = np.full(layout.TILE_SUBSEQS, 2 * layout.MAX_SUBSEQ_BYTES, np.uint16)
    odd = range(len(words))
    words[odd, odd] += 1  # each in another word, the look-ahead's too
    for subseq in range(50, 200):  # more kinds than are sure to hash apart
        words[0, subseq] = subseq
    sizes[200:210] -= 2
    sizes[210:220] += 1  # they have restarts
    duplicates = np.zeros(layout.TILE_SUBSEQS, np.uint32)
    find = device.load(KernelSource(folder, files))["find_duplicates"]
    find(device.free_stream, 1, *map(address_of, (words, sizes, duplicates)))
    shared = np.flatnonzero(duplicates != np.arange(len(duplicates)))
    assert len(shared) > 0
    assert (words[:, shared] == words[:, duplicates[shared]]).all()
    assert (sizes[shared] == sizes[duplicates[shared]]).all()
    sizes[:] |= 1
    find(device.free_stream, 1, *map(address_of, (words, sizes, duplicates)))
    assert duplicates.tolist() == list(range(len(duplicates)))


def test_extreme_shapes(kernels):
    check(kernels, [jpeg(1, 65500, 1), jpeg(2, 1, 65500)])


def test_frames_without_huffman_tables(kernels):
    data = jpeg(0)
    bare = data[: data.index(b"\xff\xc4")] + data[data.index(b"\xff\xda") :]
    assert len(bare) < len(data) - 400
    check(kernels, [bare])


@pytest.mark.parametrize("exif", [True, False])
def test_orientations(kernels, exif):
    sizes = [(1, 1), (5, 3), (131, 35), (300, 170)]
    check(kernels, [jpeg(o, *s, exif=exif_with(o)) for o in range(10) for s in sizes], exif=exif)


def test_orientation_in_unusual_places(kernels):
    def exif(*entries):
        return b"Exif\0\0II*\0\x08\0\0\0" + bytes([len(entries), 0]) + b"".join(entries) + bytes(4)

    short, long = b"\x12\1\3\0\1\0\0\0\6\0\0\0", b"\x12\1\4\0\1\0\0\0\6\0\0\0"
    out_of_bounds = b"\x0f\1\2\0\x08\0\0\0\xf0\xff\0\0"
    xmp = b'<x tiff:Orientation="8"/>'
    cases = {
        jpeg(0, exif=exif(short)): 64,
        jpeg(1, exif=exif(long)): 64,
        jpeg(2, exif=exif(out_of_bounds, short)): 48,
        jpeg(3, xmp=xmp): 64,
        jpeg(4, xmp=xmp, exif=exif_with(1)): 48,
        jpeg(5, xmp=b"<x/>"): 48,
        jpeg(6, exif=exif(long[:-1] + b"\1")): 48,
        jpeg(7, exif=b"Exif\0\0MM\0*\0\0\0\x08\0\1\1\x12\0\4\0\0\0\1\0\0\0\6" + bytes(4)): 64,
        jpeg(8, exif=exif(b"\x12\1\2" + short[3:])): 48,
    }
    check(kernels, list(cases))
    assert [result.shape[0] for result in kernels.add(cases)] == list(cases.values())


@pytest.mark.parametrize("kind", [3, 4, 8, 9])
def test_an_orientation_of_any_integer_type_needs_no_worker(kernels, monkeypatch, kind):
    monkeypatch.setattr(kernels._runtime.codec, "ask_orientation", None)
    entries = [struct.pack("<HHHIiI", 1, 0x112, kind, 1, value, 0) for value in (0, 6, -250, 65542)]
    check(kernels, [jpeg(0, exif=b"Exif\0\0II*\0\x08\0\0\0" + entry) for entry in entries])


def test_unreadable_exif_counts_as_upright(engine):
    data = jpeg(0, exif=b"Exif\0\0not a TIFF header")
    assert_same(engine.get(data).numpy(), reference(data, exif=False))


def test_bytes_that_decode_to_nothing(kernels):
    data, restarted = jpeg(0), jpeg(1, restart_marker_blocks=2)
    check(
        kernels,
        [
            data[:-2] + b"\0\x12junk" * 9 + data[-2:],
            data + jpeg(2) + bytes(100_000),
            data.replace(b"\xff\xdb", b"junk\xff\0\xff\xff\xdb", 1),
            restarted.replace(b"\xff\xd1", b"\x12\x34\xff\xd1"),
        ],
    )


def test_doubtful_files_go_to_pillow(kernels):
    data, restarted = jpeg(0, 200, 200), jpeg(1, restart_marker_blocks=2)
    cases = {
        "progressive": unfinished(0),
        "not_jpeg": save(picture(0), "BMP"),
        "short_scan": data[:-900] + data[-2:],
        "bad_code": data[:-2].replace(data[2000:2010], b"\xff\0" * 5) + bytes(300) + data[-2:],
        "bad_restart": restarted.replace(b"\xff\xd1", b"\xff\xd2"),
        "out_of_range": write_jpeg(np.random.default_rng(0), 64, 64, wide_quant=True, energy=9000),
    }
    check(kernels, list(cases.values()), decoder="pillow")
    assert kernels.stats()["fallbacks"] == dict.fromkeys(cases, 1)


def test_gpu_digests_equal_blake3(kernels):
    rng = np.random.default_rng(0)
    sizes = [
        *range(1, 130, 7),
        64,
        1023,
        1024,
        1025,
        2048,
        2049,
        3072,
        5000,
        7169,
        600_001,
        1 << 20,
    ]
    files = [rng.bytes(size) for size in sizes]
    assert [r.key for r in kernels.add(files)] == [blake3(data).hexdigest() for data in files]


def test_a_batch_is_cut_to_the_scratch_budget(open_engine, kernel_device):
    engine = open_engine(kernel_device, scratch_budget="1MiB")
    device, sizes = engine._runtime.device, []
    allocate = device.allocate
    device.allocate = lambda size, stream: sizes.append(size) or allocate(size, stream)
    check(engine, [jpeg(seed, 160, 120) for seed in range(30)])
    assert max(sizes) < (1 << 20) / 2 < sum(sizes) / 3
    check(engine, [jpeg(99, 700, 500)])  # one that is over the budget alone
    assert engine.stats()["scratch_used_bytes"] == 0


@pytest.mark.parametrize("store_size", [None, 32])
def test_pixels_outside_the_cache_are_within_the_budget_too(open_engine, store_size):
    engine = open_engine("emulated", "1MiB", scratch_budget="16MiB")
    device, used = engine._runtime.device, []
    allocate = device.allocate

    def watched(size, stream):
        used.append(size + device.memory_stats()["scratch_used_bytes"])
        return allocate(size, stream)

    device.allocate = watched
    files = [save(Image.new("L", (800, 600), level)) for level in range(14)]
    assert {result.decoder for result in engine.add(files, store_size=store_size)} == {"cuda"}
    assert 8 << 20 < max(used) <= 16 << 20


def test_more_files_than_one_batch_holds(kernels):
    data = jpeg(0, 8, 8)
    check(kernels, [data + number.to_bytes(2) for number in range(1100)])


@pytest.mark.parametrize("architecture", [pytest.param("75", marks=pytest.mark.slow), "90"])
def test_nvrtc_compiles_the_kernels(architecture):
    nvrtc = pytest.importorskip("cupy").cuda.nvrtc
    from tests.support.programs import KERNEL_SOURCES
    from warmpix.device.compiler import _ADDED_BY_CUPY
    from warmpix.device.kernel_source import OPTIONS

    for program in KERNEL_SOURCES:
        handle = nvrtc.createProgram(program.source(), "warmpix.cu", (), ())
        try:
            nvrtc.compileProgram(
                handle, [*OPTIONS, *_ADDED_BY_CUPY, f"-arch=sm_{architecture}", "-Xptxas=-v"]
            )
        finally:
            log = nvrtc.getProgramLog(handle)
            print(log)
        assert "warning" not in log
        assert all(name.encode() in nvrtc.getCUBIN(handle) for name in program.kernels())
        assert all(int(n) <= layout.TILE_SHARED_BYTES for n in re.findall(r"(\d+) bytes smem", log))
        nvrtc.destroyProgram(handle)
