"""The PNG kernels against the engine's own Pillow path, which other tests hold to Pillow."""

import itertools
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import warmpix
from tests.support.images import assert_same, corpus, exif_with, jpeg, picture, reference, save
from tests.support.png_writer import (
    FORMS,
    GREY,
    GREY_ALPHA,
    PALETTE,
    RGB,
    RGBA,
    chunks_of,
    deflate,
    exif_chunk,
    joined,
    stream_of,
    with_chunks,
    with_stream,
    write_png,
    xmp_chunk,
)
from tests.support.queued import QueuedDevice, open_engine_on
from tests.support.waiting import wait_until
from warmpix.codecs.png import layout
from warmpix.errors import OutOfMemoryError

PHOTO = save(picture(0, 40, 30), "PNG")
STREAM = stream_of(PHOTO)
RAW = zlib.decompress(STREAM)
BLENDED = {"background": (250, 9, 99)}
OPTIONS = pytest.mark.parametrize(
    "options", [{}, BLENDED, {"mode": "unchanged"}], ids=["plain", "background", "unchanged"]
)


@pytest.fixture(scope="module")
def host():
    with warmpix.Engine("cpu", "256MiB", pillow_threads=1) as engine:
        yield engine


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def check(kernels, host):
    """Asserts that files end as on the host, and that just so many go to Pillow, by reason."""

    def check(files, fallbacks=None, engine=kernels, **options):
        host.clear()
        stats = [dict(one.stats()) for one in (engine, host)]
        both = zip(engine.add(files, **options), host.add(files, **options), strict=True)
        for number, (ours, theirs) in enumerate(both):
            assert str(ours.error) == str(theirs.error), number
            if theirs.error is None:
                got, expected = engine.get(ours.key).numpy(), host.get(theirs.key).numpy()
                assert_same(got, expected, f"in file {number}")
                assert ours.decoder.endswith("high_byte") == theirs.decoder.endswith("high_byte")

        def new(name, one, before):
            counts = {k: n - before[name].get(k, 0) for k, n in one.stats()[name].items()}
            return {kind: count for kind, count in counts.items() if count}

        assert new("fallbacks", engine, stats[0]) == (fallbacks or {})
        losses = "lossy_conversions"
        assert new(losses, engine, stats[0]) == new(losses, host, stats[1])

    return check


def bits(*fields):
    """Packs (value, width) pairs as deflate does. A str is a Huffman code, its first bit first."""
    text = "".join(f if isinstance(f, str) else f"{f[0]:0{f[1]}b}"[::-1] for f in fields)
    return int(text[::-1], 2).to_bytes(-(-len(text) // 8), "little")


def stored(data):
    """A stored block that is not the last."""
    return bits((0, 8), (len(data), 16), (len(data) ^ 0xFFFF, 16)) + data


def grey_of(blocks, raw, height=1):
    """A grey file that is to inflate to `raw`, from these deflate blocks."""
    blank = write_png(np.random.default_rng(0), len(raw) // height - 1, height, GREY)
    return with_stream(blank, b"\x78\x01" + blocks + zlib.adler32(raw).to_bytes(4))


@OPTIONS
def test_every_colour_type_and_depth_interlaced_or_not(check, rng, options):
    forms = itertools.product(FORMS, (False, True))
    files = [write_png(rng, 37 - n % 9, 9 + n, *form, how) for n, (form, how) in enumerate(forms)]
    check(files, {"too_deep": 8} if "mode" in options else {}, **options)


@pytest.mark.parametrize("form", [(GREY, 1), (RGB, 8)])
def test_interlaced_images_so_small_that_passes_are_empty(check, rng, form):
    sizes = itertools.product((1, 2, 3, 5, 9), repeat=2)
    check([write_png(rng, *size, *form, interlaced=True) for size in sizes])


def test_the_wavefront_at_the_edges_of_its_tiles_and_bands(check, rng):
    sizes = (1, 300), (2, 33), (33, 32), (34, 257), (31, 530), (520, 260), (1100, 2)
    check([write_png(rng, *size, GREY) for size in sizes])


def test_deep_grey_is_unchanged_if_it_fits_a_byte(kernels, check, rng):
    samples = rng.integers(0, 256, (70, 70, 1))
    fits = write_png(rng, 70, 70, GREY, 16, samples=samples)
    samples[-1, -1] = 256
    check(
        [fits, write_png(rng, 70, 70, GREY, 16, samples=samples)], {"too_deep": 1}, mode="unchanged"
    )
    assert kernels.stats()["entries"] == 1


@OPTIONS
def test_transparent_colours_and_palette_entries(check, rng, options):
    files = []
    for (colour, depth), key in itertools.product(FORMS, (0, 1, 0x101)):
        few = rng.choice([0, 1, 0x100, 0x101], (9, 11, 1)) % (1 << depth)
        body = key.to_bytes(2) * (3 if colour & RGB and colour != PALETTE else 1)
        if (depth > 1 or not key) and (depth < 16 or "mode" not in options):
            data = write_png(rng, 11, 9, colour, depth, samples=few)
            files.append(with_chunks(data, [(b"tRNS", body)]))
    mask = write_png(rng, 40, 40, PALETTE)
    files += [with_chunks(mask, [(b"tRNS", body)]) for body in (b"\xff\0\xff", rng.bytes(256))]
    check(files, **options)


@OPTIONS
def test_an_index_past_the_palette(check, rng, options):
    header, (_, palette), *rest = chunks_of(write_png(rng, 30, 30, PALETTE))
    check([joined([header, (b"PLTE", palette[:300]), (b"tRNS", b"\7\7"), *rest])], **options)


@pytest.mark.parametrize("background", [(0, 255, 128), (1, 254, 77)])
def test_every_level_at_every_alpha_is_blended_as_by_pillow(check, rng, background):
    samples = np.dstack(np.meshgrid(range(256), range(256)))
    check([write_png(rng, 256, 256, GREY_ALPHA, samples=samples)], background=background)


@pytest.mark.usefixtures("either_way")
def test_any_split_into_chunks_among_other_files(check):
    splits = [], [0, 0, 1, 0], [1] * len(STREAM), [len(STREAM) - 2], [len(STREAM), 0], [7] * 300
    files = [with_stream(PHOTO, STREAM, sizes) for sizes in splits]
    files += [PHOTO + b"junk", with_stream(PHOTO, STREAM + b"junk")]
    others = [jpeg(0), jpeg(1, progressive=True), save(picture(2), "BMP")]
    check([others[0], *files, *others[1:]], {"not_jpeg": 1})


def test_every_way_to_deflate(check, rng):
    samples = np.asarray(picture(1, 150, 110, noise=20))
    strategies = zlib.Z_FILTERED, zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE, zlib.Z_FIXED
    ways = [
        *({"level": level} for level in (0, 1, 9)),
        *({"strategy": strategy, "memory": 9} for strategy in strategies),
        *({"memory": 3}, {"window": 9}, {"flush_every": 1000}),
    ]
    check([write_png(rng, 150, 110, samples=samples, **how) for how in ways])


def test_files_of_several_spans(check, rng):
    side = int((2.2 * layout.SPAN_CELLS / 3) ** 0.5)
    stripes = np.tile(rng.integers(0, 256, (3, 7, 3)), (side, side, 1))[:side, :side]
    files = [write_png(rng, side, side, samples=stripes, level=level) for level in (0, 9)]
    exact = write_png(rng, 511, layout.SPAN_CELLS // 512, GREY)
    check([*files, exact, save(Image.new("RGB", (side, side), "white"), "PNG")])


def test_streams_that_zlib_reads_and_never_writes(check, rng):
    start = b"".join(b"\0" + rng.bytes(336) for _ in range(98))[:32768]
    farthest = bits(
        (3, 3), "11000101", "11101", (8191, 13), "0000000"
    )  # 258 bytes from 32,768 back
    lengths = [0, 0, 1, *[0] * 12, 2, 0, 2]  # 18 is "0", 1 is "10" and 2 is "11"
    one_distance = bits(
        *((5, 3), (1, 5), (0, 5), (14, 4), *((length, 3) for length in lengths)),
        *("10", "0", (127, 7), "0", (106, 7), "11", "11", "10"),  # 0, the end, and a length of 3
        *("0", "11", "0", "10"),
    )
    empty_blocks = stored(b"") * 9 + stored(b"\0abc") + bits((2, 3), "0" * 7, (3, 3), "0" * 7)
    check(
        [
            grey_of(stored(start) + farthest, start + start[:258], height=98),
            grey_of(one_distance, bytes(4)),
            grey_of(empty_blocks, b"\0abc"),
        ]
    )


@pytest.mark.parametrize("options", [{}, {"exif": False}, {"store_size": 5}, {"mode": "unchanged"}])
def test_orientation(check, rng, options):
    data, exif = write_png(rng, 13, 9, RGBA, interlaced=True), exif_chunk(exif_with(6))
    blank = exif_chunk(Image.Exif().tobytes())
    xmp = xmp_chunk(b'tiff:Orientation= <tiff:Orientation>7< tiff:Orientation="2"')
    files = [with_chunks(data, [exif_chunk(exif_with(turn))]) for turn in range(10)]
    files += [with_chunks(data, after=[chunk]) for chunk in (exif, xmp)]
    files += [with_chunks(data, [xmp], [chunk]) for chunk in (exif, blank)]
    check(files, **options)


def test_orientation_that_only_pillow_can_read(check):
    profile = b"Raw profile type exif\0\0" + zlib.compress(b"\n\n\n" + exif_with(6).hex().encode())
    packed = b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(b'tiff:Orientation="6"')
    odd = [
        [(b"zTXt", profile)],
        [(b"iTXt", packed)],
        [(b"tEXt", b"exif\0" + exif_with(6))],
        [exif_chunk(exif_with(3)), exif_chunk(exif_with(6))],
    ]
    files = [with_chunks(PHOTO, chunks) for chunks in odd]
    check(files, {"odd_orientation": len(files)})
    check(files, exif=False)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize("allow_truncated", [False, True])
def test_checksums_count_where_they_do_for_pillow(check, rng, allow_truncated):
    notes = [(b"prVt", rng.bytes(size)) for size in (0, 60, 61, 2044, 2045, 9999)]
    late = with_chunks(PHOTO, after=notes[1:2])
    unchecked = [flipped(PHOTO, len(PHOTO) - 13), flipped(late, len(late) - 20)]
    check([with_chunks(PHOTO, notes), *unchecked], allow_truncated=allow_truncated)
    adler = flipped(STREAM, len(STREAM) - 1)
    checked = [flipped(PHOTO, 30), flipped(with_chunks(PHOTO, notes[-1:]), 5000)]
    checked += [with_stream(PHOTO, adler, sizes) for sizes in ([], [len(adler) - 4])]
    check(checked, {"bad_checksum": 4}, allow_truncated=allow_truncated)


@pytest.mark.parametrize("options", [{}, {"allow_truncated": True}])
def test_doubtful_files_go_to_pillow(check, rng, options):
    header, *rest = chunks_of(with_stream(PHOTO, STREAM, [99]))
    too_far = bits((3, 3), "00110000", "0000001", "00001", "0000000")
    cases = {
        "odd_chunk": [
            joined([header, rest[0], (b"tEXt", b"a\0b"), *rest[1:]]),
            with_chunks(PHOTO, [(b"tEXt", b"interlace\0yes")]),
            with_chunks(PHOTO, after=[(b"tRNS", bytes(6))]),
            with_chunks(PHOTO, after=[(b"pHYs", b"")]),
        ],
        "cut_short": [PHOTO[:-12], PHOTO[:-900], with_stream(PHOTO, STREAM[:-2])],
        "animated": [save(picture(0), "PNG", save_all=True, append_images=[picture(1)])],
        "large_metadata": [
            with_chunks(PHOTO, [(b"zTXt", b"a\0\0" + deflate(rng.bytes(70_000)))]),
            with_chunks(PHOTO, after=[(b"prVt", b"")] * 1024),
        ],
        "bad_deflate": [with_stream(PHOTO, flipped(STREAM, 0)), grey_of(too_far, bytes(4))],
        "wrong_size": [with_stream(PHOTO, deflate(raw)) for raw in (RAW[:-121], RAW + b"\0")],
        "bad_filter": [with_stream(PHOTO, deflate(RAW[:-121] + b"\5" + RAW[-120:]))],
    }
    files = list(itertools.chain(*cases.values()))
    check(files, {reason: len(theirs) for reason, theirs in cases.items()}, **options)


def test_transparency_that_pillow_reads_its_own_way(check, rng):
    files = [
        with_chunks(write_png(rng, 9, 9, PALETTE, 2), [(b"tRNS", b"\xff\0\n")]),
        with_chunks(write_png(rng, 9, 9, GREY, 1), [(b"tRNS", b"\0\1")]),
    ]
    check(files)
    check(files, {"odd_chunk": 2}, **BLENDED)


def test_files_on_which_the_gpu_would_be_far_slower_go_to_pillow(check):
    end = bits((3, 3), "0" * 7)
    many_blocks = grey_of(stored(b"") * 100_000 + stored(b"\0abc") + end, b"\0abc")
    # Codes of one length never fall into step, once one of another has shifted them.
    raw = b"\1\xff" + ((b"\1" + b"%" * 99) * 300)[2:]
    codes = (f"{byte + 48:08b}" if byte < 144 else f"{byte + 256:09b}" for byte in raw)
    out_of_step = grey_of(bits((3, 3), *codes, "0" * 7), raw, height=300)
    thin = [save(Image.new("L", size), "PNG") for size in ((1, 60_000), (200_000, 1))]
    check([many_blocks, out_of_step, *thin], {"slow_to_inflate": 2, "slow_shape": 2})


def test_limits_hold_before_anything_is_inflated(open_engine):
    engine = open_engine("emulated", max_pixels=1 << 20)
    (kind, header), *rest = chunks_of(PHOTO)
    claims = [(w.to_bytes(4) + h.to_bytes(4)) for w, h in ((1025, 1024), ((1 << 31) - 1,) * 2)]
    files = [joined([(kind, claim + header[8:]), *rest]) for claim in claims]
    files.append(with_stream(save(Image.new("RGB", (1024, 1024)), "PNG"), STREAM[:99]))
    assert [r.error.code for r in engine.add(files)][:2] == ["too_large"] * 2
    assert engine.stats()["fallbacks"] == {"too_large": 2, "wrong_size": 1}
    assert not engine._runtime.png.kernels


def test_a_batch_is_cut_to_the_scratch_budget(open_engine, kernel_device, check):
    engine = open_engine(kernel_device, scratch_budget="1MiB")
    device, sizes = engine._runtime.device, []
    allocate = device.allocate
    device.allocate = lambda size, stream: sizes.append(size) or allocate(size, stream)
    files = [save(Image.new("RGB", (70, 60), (n, 0, 0)), "PNG") for n in range(24)]
    check(files, engine=engine)
    assert max(sizes) < (1 << 20) / 7 < sum(sizes) / 5
    check([save(Image.new("RGB", (320, 320)), "PNG")], engine=engine)  # over the budget alone
    assert engine.stats()["scratch_used_bytes"] == 0


def test_a_round_that_does_not_fit_is_halved(kernels, check, rng, monkeypatch):
    executor = kernels._runtime.executor
    resize = executor.resize

    def one_at_a_time(images, *args):
        if len(images) > 1:
            raise OutOfMemoryError("a lack made by the test")
        resize(images, *args)

    monkeypatch.setattr(executor, "resize", one_at_a_time)
    check([write_png(rng, 20 + n, 20) for n in range(3)], store_size=9)


def test_without_memory_for_its_scratch_a_file_goes_to_pillow(check, monkeypatch):
    def refuse(*args):
        raise OutOfMemoryError("a lack made by the test")

    monkeypatch.setattr("warmpix.codecs.png.codec.DecodePass", refuse)
    check([PHOTO], {"out_of_memory": 1})


@pytest.mark.parametrize("delay", ["compile", "inflate"])
def test_jpegs_do_not_wait_and_nothing_is_published_early(open_engine, monkeypatch, delay):
    engine, go_on = open_engine("emulated"), threading.Event()
    if delay == "compile":
        load = engine.backend.load
        monkeypatch.setattr(engine.backend, "load", lambda code: go_on.wait(60) and load(code))
    else:
        engine.add(save(picture(1), "PNG"))
        monkeypatch.setattr("warmpix.codecs.png.codec.await_flag", lambda *_: go_on.wait(60))
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(engine.read, [PHOTO, jpeg(0)])
        wait_until(lambda: warmpix.Key.of(jpeg(0)) in engine)
        assert warmpix.Key.of(PHOTO) not in engine
        go_on.set()
        assert_same(call.result()[0].numpy(), reference(PHOTO))


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("seed", range(3))
def test_streams_may_run_in_any_order(monkeypatch, rng, seed):
    """That device runs work only while the host waits, and poisons memory that is freed."""
    monkeypatch.setattr("warmpix.codecs.png.codec.await_flag", lambda *_: 0)
    with open_engine_on(QueuedDevice(seed), "16MiB", pillow_threads=1) as engine:
        for _ in range(2):
            files = [write_png(rng, 20, 20, *form) for form in ((PALETTE, 4), (RGB, 8))]
            bad = with_stream(files[1], flipped(stream_of(files[1]), 0))
            results = engine.add([*files, bad, jpeg(seed)])
            assert [result.decoder for result in results] == ["cuda", "cuda", None, "cuda"]
            for data in files:
                assert_same(engine.get(data).numpy(), reference(data))


@OPTIONS
def test_every_valid_png_of_the_corpus_takes_the_kernels(kernels, host, options):
    """PngSuite's names begin with x if the file is damaged, and end with its depth."""
    rows = [row for row in corpus("png") + corpus("web") if row["file"].endswith(".png")]
    files = [row["data"] for row in rows]
    both = zip(rows, kernels.add(files, **options), host.add(files, **options), strict=True)
    for row, ours, theirs in both:
        name = row["file"]
        assert str(ours.error) == str(theirs.error), name
        if theirs.error is None:
            assert ours.decoder == theirs.decoder.replace("pillow", "cuda"), name
            assert_same(kernels.get(ours.key).numpy(), host.get(theirs.key).numpy(), name)
        else:
            assert name.startswith("suite-x") or (name.endswith("16.png") and "mode" in options)
