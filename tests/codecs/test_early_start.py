"""After a run of misses the GPU starts on files before their hits and sizes are known."""

import itertools
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from tests.cache.test_hazards import KINDS
from tests.support.images import assert_same, jpeg, picture, reference, save, unfinished
from tests.support.jpeg_writer import write_jpeg
from tests.support.rigs import open_rig
from warmpix.codecs.jpeg.launches import guess_scratch, scratch_sizes

PADDING = {"small": b"", "large": bytes(500_000)}  # hashed on the host, and on the GPU
SIZES = pytest.mark.parametrize("padding", PADDING.values(), ids=PADDING)


def make_it_start_early(engine):
    """Returns the files that it cached, and a count of the launches from then on."""
    known = [jpeg(1000 + seed) for seed in range(8)]
    engine.add(known)
    assert engine._runtime.codec.recent_misses >= 8
    kernels, launches = engine._runtime.codec.kernels, Counter()
    for name, kernel in kernels.items():

        def counted(*args, name=name, kernel=kernel, **options):
            launches[name] += 1
            kernel(*args, **options)

        kernels[name] = counted
    return known, launches


def check(engine, files):
    results = engine.add(files)
    for data, result in zip(files, results, strict=True):
        assert_same(engine.get(result.key).numpy(), reference(data))
    assert engine.stats()["scratch_used_bytes"] == 0
    return [(result.decoder, result.cached) for result in results]


@SIZES
def test_a_batch_of_all_kinds_is_decoded_once(kernels, padding):
    known, launches = make_it_start_early(kernels)
    new, turned = jpeg(0, 200, 150) + padding, jpeg(1, xmp=b'<x tiff:Orientation="8"/>')
    whole = jpeg(2, 200, 200)
    others = [unfinished(3), save(picture(4), "BMP"), whole[:-900] + whole[-2:]]
    assert check(kernels, [known[0], new, *others, new, turned, known[1]]) == [
        *(("cuda", True), ("cuda", False)),
        *[("pillow", False)] * 3,
        *(("cuda", True), ("cuda", False), ("cuda", True)),
    ]
    assert launches["decode_entropy"] == 1
    assert_same(kernels.get(known[0]).numpy(), reference(known[0]))


@SIZES
@pytest.mark.parametrize("lack", ["blocks", "tables", "patches"])
def test_a_guess_that_is_too_small_is_made_good(kernels, padding, lack):
    _, launches = make_it_start_early(kernels)
    make = {
        "blocks": lambda: [save(Image.new("L", (4000, 3000), 9), optimize=True)],
        "tables": lambda: [
            write_jpeg(np.random.default_rng(n), 40, 40, [(1, 1)] * 3, [[0], [1], [2]])
            for n in range(9)
        ],
        "patches": lambda: [save(Image.new("L", (1, 65500), n), optimize=True) for n in range(6)],
    }
    files = [*make[lack](), jpeg(0) + padding]
    assert set(check(kernels, files)) == {("cuda", False)}
    assert launches["decode_entropy"] == 2


@SIZES
def test_hits_end_the_early_starts(kernels, padding):
    data = jpeg(0) + padding
    kernels.add(data)
    _, launches = make_it_start_early(kernels)
    for _ in range(3):
        assert check(kernels, [data]) == [("cuda", True)]
        assert (launches["decode_entropy"], launches["inverse_dct"]) == (1, 0)


@KINDS
def test_an_unexpected_hit_does_not_wait_for_the_work_that_it_started(kind):
    with closing(open_rig(kind, 1 << 20)) as rig:
        engine = rig.engine
        known, launches = make_it_start_early(engine)
        (context,) = engine._runtime.ingest.idle
        rig.stall(context.stream, brief=True)
        assert engine.add(known[0])[0].cached
        assert launches["read_headers"] == 1
        assert rig.still_stalled()


@pytest.mark.parametrize("mebibytes", [11, 13, 15, 17])
def test_a_guess_fails_no_image_that_memory_can_hold(open_engine, monkeypatch, mebibytes):
    """The file needs 10.4 MiB. With less than 17, either the guess or its planes are refused."""
    engine = open_engine("emulated")
    make_it_start_early(engine)
    device = engine._runtime.device
    allocate, refused = device.allocate, []

    def scarce(size, stream):
        if size + device.memory_stats()["scratch_used_bytes"] > mebibytes << 20:
            refused.append(size)
            raise MemoryError
        return allocate(size, stream)

    monkeypatch.setattr(device, "allocate", scarce)
    assert check(engine, [jpeg(0, 1600, 1200, quality=95)]) == [("cuda", False)]
    assert len(refused) == (mebibytes < 17)


def test_a_guess_stays_within_the_budget():
    for files, size, budget in itertools.product((1, 300), (1 << 14, 1 << 25), (1 << 20, 1 << 29)):
        if guess := guess_scratch(files, size, 128, budget):
            assert sum(scratch_sizes(files, guess.counts)) <= budget
    assert guess_scratch(300, 1 << 25, 128, 1 << 29).counts.blocks > (1 << 25) // 12
