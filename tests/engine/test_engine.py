"""Keys, hits, eviction and sources, on every device."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from blake3 import blake3

import warmpix
from tests.support.images import (
    any_jpeg,
    assert_same,
    exif_with,
    jpeg,
    picture,
    reference,
    save,
    unfinished,
)
from tests.support.queued import QueuedDevice
from tests.support.workers import before_each_decode
from warmpix.device.select import why_no_gpu

IMAGE_BYTES = 64 * 48 * 3


def counts(engine, *names):
    stats = engine.stats()
    return tuple(stats[name] for name in names)


def test_miss_then_hit(engine, device):
    data = jpeg(0)
    key, decoder = blake3(data).hexdigest(), "pillow" if device == "cpu" else "cuda"
    assert engine.add([data]) == [(key, (48, 64, 3), False, decoder, True, None)]
    assert engine.add([data]) == [(key, (48, 64, 3), True, decoder, True, None)]
    assert counts(engine, "hits", "misses", "decodes", "used_bytes") == (1, 1, 1, IMAGE_BYTES)
    assert_same(engine.get(key).numpy(), reference(data))
    assert engine.info(key).reads == 2


def test_every_kind_of_source(engine, tmp_path):
    data, path = jpeg(0), tmp_path / "é a.JPG"
    path.write_bytes(data)
    buffers = [bytearray(data), memoryview(data), np.frombuffer(data, np.uint8)]
    copies = engine.read([data, *buffers, path, str(path)]) + engine.read(warmpix.Key.of(data))
    for copy in copies:
        assert_same(copy.numpy(), reference(data))
    assert (len(copies), *counts(engine, "decodes")) == (7, 1)
    assert engine.add([]) == engine.read([]) == []


@pytest.mark.parametrize("format", ["PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_other_formats_land_in_the_same_cache(engine, format):
    data = save(picture(0).convert("RGBA"), format, exif=exif_with(6))
    with engine.get(data) as image:
        assert image.decoder == (engine.decoder if format == "PNG" else "pillow")
        assert_same(image.numpy(), reference(data))
    assert engine.get(data).cached


def test_exif_false_has_its_own_key(engine):
    data = jpeg(0, exif=exif_with(6))
    (upright,), (stored,) = engine.add([data]), engine.add([data], exif=False)
    assert (upright.shape, stored.shape) == ((64, 48, 3), (48, 64, 3))
    assert upright.key != stored.key == warmpix.Key.of(data, exif=False)


def test_an_unchanged_path_is_not_read_again(engine, tmp_path, monkeypatch):
    path = tmp_path / "a.jpg"
    path.write_bytes(jpeg(0))
    time.sleep(0.05)  # a file that has only just changed is read again
    (first,) = engine.add([path])
    with monkeypatch.context() as patch:
        patch.setattr("warmpix.sources.table.SourceTable.files", None)
        assert engine.add([path])[0].cached
    engine.remove(first.key)
    assert_same(engine.get(path).numpy(), reference(jpeg(0)))
    path.write_bytes(jpeg(1, 30, 30))
    assert_same(engine.get(path).numpy(), reference(jpeg(1, 30, 30)))


def test_unreadable_paths_and_unknown_keys(engine, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    paths = [tmp_path / "absent", tmp_path, tmp_path / "pipe", "nul\0", "0" * 64]
    results = engine.add([*paths, warmpix.Key("0" * 64)])
    assert [r.error.code for r in results] == ["unreadable_path"] * 5 + ["not_cached"]
    assert "warmpix.Key" in str(results[4].error)
    with pytest.raises(KeyError):
        engine.get("0" * 64)


def test_lru_evicts_what_was_used_longest_ago(open_engine, device):
    engine = open_engine(device, 3 * IMAGE_BYTES, cache_policy="lru")
    a, b, c = (engine.add(jpeg(seed))[0].key for seed in range(3))
    engine.get(a).numpy()
    (d,) = engine.add(jpeg(3))
    assert engine.missing([a, b, c, d.key]) == [b]
    assert counts(engine, "evictions", "entries") == (1, 3)


@pytest.mark.parametrize("kind", range(3))
def test_an_image_the_cache_cannot_take_is_still_returned(open_engine, device, kind):
    engine = open_engine(device, 2 * IMAGE_BYTES)
    (small,) = engine.add(jpeg(0))
    data = any_jpeg(kind, 200, 200)
    (result,) = engine.add(data)
    assert (result.shape, result.stored) == ((200, 200, 3), False)
    assert_same(engine.get(data).numpy(), reference(data))
    assert engine.keys() == [small.key]


def test_a_read_larger_than_the_cache(open_engine, device):
    engine = open_engine(device, 3 * IMAGE_BYTES)
    files = [jpeg(seed) for seed in range(20)]
    (last,) = engine.add(files[-1])
    for data, copy in zip(files, engine.read([*files[:-1], last.key]), strict=True):
        assert_same(copy.numpy(), reference(data))


def test_one_read_copies_images_of_very_different_sizes(engine):
    sides = [1] * 150 + [300, 1, 104, 105, 9, 10, 200, 1]
    files = [jpeg(seed, side, side) for seed, side in enumerate(sides)]
    keys = [result.key for result in engine.add(files)]
    for data, copy in zip(files[::-1], engine.read(keys[::-1]), strict=True):
        assert_same(copy.numpy(), reference(data))


@pytest.mark.parametrize("cache_size", [0, "1MiB"])
def test_concurrent_misses_decode_once(open_engine, device, cache_size, monkeypatch):
    engine = open_engine(device, cache_size)
    data = unfinished(0)

    def decode_once_all_have_asked(*args):
        while counts(engine, "coalesced") != (7,):
            threading.Event().wait(0.005)

    before_each_decode(monkeypatch, decode_once_all_have_asked)
    with ThreadPoolExecutor(8) as threads:
        for pixels in threads.map(lambda _: engine.get(data).numpy(), range(8)):
            assert_same(pixels, reference(data))
    assert counts(engine, "decodes", "misses", "hits") == (1, 1, 7)


def test_threads_share_an_engine(open_engine, device):
    engine = open_engine(device, 6 * IMAGE_BYTES)
    files = [any_jpeg(seed, 20 + 3 * seed, 48, every=4) for seed in range(24)]
    expected = [reference(data) for data in files]

    def work(seed):
        for picks in np.random.default_rng(seed).integers(len(files), size=(15, 4)):
            for pick, copy in zip(picks, engine.read([files[p] for p in picks]), strict=True):
                assert_same(copy.numpy(), expected[pick])

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))
    hits, misses, decodes, leased = counts(engine, "hits", "misses", "decodes", "leased_entries")
    assert (hits + misses, decodes, leased) == (6 * 15 * 4, misses, 0)


def test_running_out_of_memory_fails_only_the_image_that_does_not_fit(open_engine, monkeypatch):
    engine = open_engine("emulated")
    allocate = engine._runtime.device.allocate

    def scarce(size, stream):
        if size > 1 << 20:
            raise MemoryError
        return allocate(size, stream)

    monkeypatch.setattr(engine._runtime.device, "allocate", scarce)
    files = [jpeg(0), jpeg(1, 1000, 800), jpeg(2)]
    with pytest.raises(warmpix.OutOfMemoryError):
        engine.add(files)
    assert engine.missing(map(warmpix.Key.of, files)) == [warmpix.Key.of(files[1])]
    assert counts(engine, "leased_entries", "scratch_used_bytes") == (0, 0)


def test_a_round_that_runs_out_of_memory_is_over_before_its_halves_begin(monkeypatch):
    with warmpix.Engine(QueuedDevice(), "8MiB") as engine:
        failures = [warmpix.OutOfMemoryError()]

        def run(*args):
            if failures:
                raise failures.pop()

        monkeypatch.setattr(engine._runtime.executor, "run", run)
        files = [jpeg(0, 300, 200), jpeg(1, 900, 700), jpeg(2, 200, 100), jpeg(3, 600, 900)]
        assert [result.decoder for result in engine.add(files, store_size=64)] == ["cuda"] * 4


@pytest.mark.skipif(why_no_gpu() is None, reason="there is a GPU")
def test_without_a_gpu(open_engine):
    assert "host memory, because" in open_engine("auto").description
    with pytest.raises(warmpix.DeviceUnavailableError, match=r"cannot use cuda:0: .*; .*'cpu'"):
        warmpix.Engine("cuda:0")
    with pytest.raises(warmpix.DeviceUnavailableError, match="needs a GPU"):
        warmpix.Engine("cpu", decoder="cuda")


@pytest.mark.gpu
def test_with_a_gpu(open_engine):
    assert open_engine("auto").device == "cuda:0"
    assert open_engine("cuda:0", decoder="pillow").get(jpeg(0)).decoder == "pillow"
    with pytest.raises(warmpix.DeviceUnavailableError, match="CUDA sees"):
        warmpix.Engine("cuda:99")
    with pytest.raises(warmpix.OutOfMemoryError, match="cache_size"):
        warmpix.Engine("cuda:0", "100TiB")
