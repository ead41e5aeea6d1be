"""Each native function does what its Python reference does, and the engine works without them."""

import _signal
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import warmpix.engine.engine  # which brings every native function
from benchmarks.replay import Replay, rows_of
from tests.support.alarms import handling, ring
from tests.support.emulated import COMPILER
from tests.support.images import jpeg
from tests.support.programs import KERNEL_SOURCES
from tests.support.server import ROOT
from warmpix.cache.index import Index
from warmpix.device import files
from warmpix.native import REFERENCES, helper
from warmpix.ops import seeds
from warmpix.ops.resize import views
from warmpix.sources import keys

WITHOUT_HELPER = """
import sys
sys.modules["warmpix.native._helper"] = None
import pytest
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.fixture
def compared(monkeypatch):
    """Runs both versions at each call of a native function, on equal arrays. Gives their names."""
    if helper is None:
        pytest.skip("the helper was not built")
    called = set()

    def both(name):
        def call(*arguments):
            copies = [a.copy() if isinstance(a, np.ndarray) else a for a in arguments]
            expected, got = REFERENCES[name](*copies), getattr(helper, name)(*arguments)
            assert got == (expected or 0), name
            for copy, array in zip(copies, arguments, strict=True):
                if isinstance(array, np.ndarray):
                    assert copy.tobytes() == array.tobytes(), name
            called.add(name)
            return got

        return call

    for name, reference in REFERENCES.items():
        if name.islower() and name not in ("wake_workers", "keeping_native_handler"):
            monkeypatch.setattr(sys.modules[reference.__module__], name, both(name))
    for place in ("cache.tally", "cache.lay_out", "space.pixel_bytes_of"):
        monkeypatch.setattr(f"warmpix.cache.{place}", both(place.partition(".")[2]))
    return called


@pytest.mark.parametrize("policy", ["lru", "s3fifo"])
def test_the_caches_functions(compared, policy):
    rng, replay = np.random.default_rng(0), Replay(policy, 1 << 19)
    sizes = (3 * rng.lognormal(6, 1.5, 2000).clip(1, 60_000).astype(int)).tolist()
    for _ in range(300):
        keys = rng.integers(len(sizes), size=rng.integers(1, 30)).tolist()
        replay.access(keys, sizes)
        replay.cache.set_pinned(rows_of(keys[:1]), rng.random() < 0.1)
        replay.cache.remove(rows_of(keys[-1:]))
    assert compared == {
        n
        for n in REFERENCES
        if n.startswith(("index", "queue", "regions", "tally", "lay_out", "pixel"))
    }


def test_an_index_is_a_set(compared):
    rng, index, model = np.random.default_rng(0), Index(2, 3), {}
    keys = rng.integers(-20, 20, (500, 3))
    for _ in range(200):
        rows = rng.integers(len(keys), size=20)
        expected = [model.setdefault(tuple(keys[row, :2]), row) for row in rows]
        assert index.add(keys, rows)[0].tolist() == expected
        index.remove(keys, gone := rng.integers(len(keys), size=30))
        model = {key: row for key, row in model.items() if row not in gone}
        found, _ = index.find(keys, keys[:, :2].copy())
        assert found.tolist() == [model.get(tuple(key[:2]), -1) for key in keys]
        assert index.count == len(model)


@pytest.mark.parametrize("pass_rule", range(3))
def test_the_views_functions(compared, monkeypatch, pass_rule):
    monkeypatch.setattr(views, "_PASS_RULE", pass_rule)
    rng = np.random.default_rng(pass_rule)
    for _ in range(100):
        sides = np.exp(rng.uniform(0, 9, (200, 2))).astype(np.int64)
        side, pair, crop = int(rng.integers(1, 500)), *rng.integers(1, 500, (2, 2)).tolist()
        spec = warmpix.Transform(
            resize=[None, side, pair][rng.integers(3)],
            crop=[None, crop][rng.integers(2)],
            crop_rounding=str(rng.choice(["even", "floor", "truncate"])),
            filter=str(rng.choice(list(views.SUPPORTS))),
        )
        boxes = warmpix.RandomBoxes(rng.integers(1 << 63, size=200), (0.01, 2), (0.3, 2)).draw(
            sides
        )
        images = np.column_stack([np.arange(200), sides, rng.integers(5, size=200)])
        for given in (None, None), (boxes - (50, 50, -9, -9), None), (boxes, sides[::-1].copy()):
            planned, _ = views.plan(images, spec, *given)
            planned["arithmetic"] = rng.integers(4, size=200)
            views.lay_out(planned)
            edges = np.sort(rng.random((200, 2, 2)), axis=1) * planned["axes"]["box"][:, None]
            views.set_regions(planned, edges.reshape(-1, 4))
            views.lay_out(planned)
    assert compared == {"plan_views", "schedule_views", "draw_boxes", "fill_words"}


@pytest.mark.parametrize(("count", "items"), [(0, 5), (5, 0), (1, 1), (40, 300)])
def test_uniform_numbers(compared, count, items):
    words = np.random.default_rng(0).integers(1 << 64, size=(items, 2), dtype=np.uint64)
    assert seeds.uniform(words[:, 0], count).shape == (count, items)
    assert seeds.words_from(words[:, 1], count, skipped=3).shape == (count, items)
    assert compared == {"fill_words"}


def test_keys_from_text(compared):
    good = "0123456789abcdef" * 4
    texts = [good[:9] + chr(code) + good[10:] for code in (*range(256), 0xD800)]
    texts += [warmpix.Key(good), good[1:], good + "0", "é" * 32, "", good.encode(), None, 7]
    assert keys.parse_keys(texts).any(axis=1).sum() == 17
    assert keys.parse_keys([]).shape == (0, 4)
    assert compared == {"fill_keys"}


def test_results(compared, open_engine):
    results = open_engine("emulated").add([jpeg(0), jpeg(0), jpeg(1, 300, 9, progressive=True)])
    assert [type(result.key) for result in results] == [warmpix.Key] * 3
    assert "make_results" in compared


@pytest.mark.parametrize("length", [1, 63, 64, 65, 128, 200])
def test_derived_keys(compared, length):
    digests = np.random.default_rng(0).integers(-(1 << 63), 1 << 63, (50, 4))
    for some in digests, digests[:0]:
        keys.derive_keys(np.zeros_like(some), some, b"x" * length)
    assert "derive_keys" in compared


def test_the_stat_signatures_of_files(tmp_path):
    names = ["a", "é 猫", os.fsdecode(b"\xff")]
    for name in names:
        (tmp_path / name).write_text(name, errors="replace")
    paths = [str(tmp_path / name) for name in (*names, "", "a/b", "absent")] * 20
    for given, failures in ((paths, 60), (["a\0b", "\ud800"], 2), ([], 0)):
        statuses, job = files.stat_paths(given, 7, threads=4)
        expected = np.empty_like(statuses)
        assert REFERENCES["StatJob"](given, expected, 7, 1).synchronize() == failures
        assert job.synchronize() == job.synchronize() == failures
        assert statuses.tolist() == expected.tolist()
    for _ in range(100):  # dropped while its threads are at work
        files.stat_paths(paths * 10, 7, threads=4)


@pytest.mark.parametrize("get_handler", [_signal.getsignal, signal.getsignal])
@pytest.mark.skipif(helper is None, reason="the helper was not built")
def test_the_signals_that_have_handlers(get_handler):
    numbers = tuple(_signal.valid_signals())
    with handling(signal.SIGRTMAX, ring):
        found = helper.handled_signals(get_handler, numbers)
        assert found == REFERENCES["handled_signals"](get_handler, numbers)
    assert {signal.SIGINT, signal.SIGRTMAX} <= set(found)


def test_the_engine_without_the_helper():
    tests = [f"{ROOT}/tests/engine/{name}" for name in ("test_engine.py", "test_stopping.py")]
    command = [sys.executable, "-c", WITHOUT_HELPER, "-q", "-m", "not gpu", "-k", "not cpu", *tests]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_host_lays_structs_out_as_the_compiler_does():
    from tests.support.emulated import SHIM
    from warmpix.codecs import ingest
    from warmpix.codecs.jpeg import layout
    from warmpix.codecs.jpeg.encoding.recipes import ENCODER_SOURCE
    from warmpix.codecs.png.layout import DECODE_SOURCE

    names = {
        layout.KERNEL_SOURCE: [*layout.BYTES, "Summary", "JpegFrame"],
        DECODE_SOURCE: ["PngFrame", "PngJob", "PngOutput"],
        ingest.HASH_SOURCE: ["Hash"],
        ENCODER_SOURCE: ["Picture", "Recipe", "Tables"],
        views.KERNEL_SOURCE: ["View", "Axis", "Op", "Chain", "Piece", "Erasure", "Conversion"],
    }
    assert names.keys() <= set(KERNEL_SOURCES)
    for program, structs in names.items():
        checks = []
        for name in structs:
            dtype = program.struct(name)
            checks.append(f"static_assert(sizeof({name}) == {dtype.itemsize});")
            for member, (_, offset) in dtype.fields.items():
                checks.append(f"static_assert(__builtin_offsetof({name}, {member}) == {offset});")
        source = "\n".join([SHIM.read_text(), program.source(), *checks])
        command = [COMPILER, "-std=c++17", "-fsyntax-only", "-x", "c++", "-"]
        subprocess.run(command, input=source, text=True, check=True)
