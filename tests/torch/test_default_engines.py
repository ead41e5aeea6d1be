"""How much device memory the loaders and Processor take when nothing is set."""

import gc
import itertools
import json
import math
import re
import subprocess
import sys
import weakref

import pytest

import warmpix
from benchmarks.common import fresh_batch
from tests.support.datasets import FILES, FIXED, Pairs, Stream, assert_equal, expected
from tests.support.emulated import EmulatedDevice
from tests.support.images import jpeg, reference
from tests.support.own_data import opened
from tests.support.server import ROOT
from warmpix.torch import IMAGENET, DataLoader, Processor, default_engines, defer
from warmpix.torch.outputs import SideStreams

MiB = 1 << 20
SET_BYTES = sum(math.prod(reference(data).shape) for data in FILES)


class Card(EmulatedDevice):
    """Has `left` bytes beside the model, of which the cache takes its own."""

    left = 1 << 30

    def spare_memory(self):
        return self.left - sum(map(len, self._reserved.values()))


@pytest.fixture
def card(monkeypatch):
    """The GPU that default engines open."""
    card = Card()
    monkeypatch.setattr(default_engines, "_shared", {})
    monkeypatch.setattr(default_engines, "find_gpu", lambda name: 0)
    monkeypatch.setattr("warmpix.engine.engine.open_device", lambda *_: card)
    return card


def loader_of(files=FILES, batch_size=2, **options):
    return DataLoader(Pairs(defer(FIXED), files), batch_size, **options)


def stats(loader):
    return loader._maker._share.engine.stats()


def run(loader, steps):
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    for images, labels in itertools.islice(epochs, steps):
        if loader.dataset.__dict__.get("sources", FILES) is FILES:
            assert_equal(images, expected(labels))


def decodes_in_an_epoch(loader):
    before = stats(loader)["decodes"]
    run(loader, len(loader))
    return stats(loader)["decodes"] - before


def test_a_set_that_fits_is_cached_once_the_model_has_run(card):
    loader = loader_of(shuffle=True, seed=0)
    run(loader, 3)
    assert stats(loader)["capacity_bytes"] == 0
    run(loader, 14)
    assert SET_BYTES < stats(loader)["capacity_bytes"] < 1.3 * SET_BYTES
    assert decodes_in_an_epoch(loader) == 0


def test_a_recorded_set_is_cached_too(card):
    loader = DataLoader(Pairs(lambda file: FIXED(opened(file))), 2)
    run(loader, 21)
    assert SET_BYTES < stats(loader)["capacity_bytes"] < 1.3 * SET_BYTES
    assert decodes_in_an_epoch(loader) == 0


def test_a_set_that_takes_much_of_the_spare_memory_waits_longer(card):
    card.left, loader = 3 * SET_BYTES, loader_of()
    run(loader, 31)
    assert stats(loader)["capacity_bytes"] == 0
    run(loader, 1)
    assert stats(loader)["capacity_bytes"] > SET_BYTES


def test_a_set_that_does_not_fit_beside_the_model_takes_no_cache(card):
    loader = loader_of()
    run(loader, 2)
    card.left = 2 * SET_BYTES  # as the model's first steps leave it
    run(loader, 40)
    assert stats(loader)["capacity_bytes"] == 0
    assert decodes_in_an_epoch(loader) == len(FILES)


def test_a_stream_takes_no_cache(card):
    run(loader := DataLoader(Stream(defer(FIXED)), 2), 40)
    assert stats(loader)["capacity_bytes"] == 0


def test_only_the_part_that_a_sampler_lists_must_fit(card):
    run(loader := loader_of(FILES * 1000, sampler=range(len(FILES))), 8)
    assert SET_BYTES < stats(loader)["capacity_bytes"] < 1.3 * SET_BYTES


def test_a_second_loader_adds_to_the_cache_and_a_rebuilt_one_does_not(card):
    others = [jpeg(100 + n, 60, 60) for n in range(8)]
    run(first := loader_of(shuffle=True, seed=0), 14)
    alone, capacities = stats(first)["capacity_bytes"], set()
    for _ in range(3):
        run(second := loader_of(others), 8)
        capacities.add(stats(second)["capacity_bytes"])
        assert decodes_in_an_epoch(second) == 0
        del second
        gc.collect()
    assert len(capacities) == 1
    assert capacities.pop() > alone + 8 * 60 * 60 * 3
    assert decodes_in_an_epoch(first) == 0
    first._maker._share.engine.close()
    assert not card._reserved


def test_a_cache_that_cannot_be_had_after_all_is_done_without(card, monkeypatch):
    def refuse(size):
        raise MemoryError

    run(loader := loader_of(), 1)
    monkeypatch.setattr(card, "reserve", refuse)
    run(loader, 14)
    assert stats(loader)["capacity_bytes"] == 0


def test_variables_and_a_given_engine_are_obeyed(card, monkeypatch, open_engine):
    engine = open_engine("emulated", 1024)
    run(loader_of(engine=engine), 8)
    assert engine.stats()["capacity_bytes"] == 1024
    monkeypatch.setenv("WARMPIX_CACHE_SIZE", "2048")
    monkeypatch.setenv("WARMPIX_SCRATCH_BUDGET", "2GiB")
    run(loader := loader_of(), 8)
    assert [stats(loader)[f"{name}_bytes"] for name in ("capacity", "scratch_budget")] == [
        2048,
        2048 * MiB,
    ]


def test_a_processors_engine_is_small(card):
    transformers = pytest.importorskip("transformers")
    found = Processor(transformers.CLIPImageProcessor()).engine.stats()
    assert found["capacity_bytes"] + 2 * found["scratch_budget_bytes"] <= 1024 * MiB


def test_the_host_keeps_its_usual_cache():
    with default_engines.SharedEngine("cpu").engine as engine, warmpix.Engine("cpu") as usual:
        assert engine.settings == usual.settings


@pytest.mark.slow
def test_what_is_allocated_at_batch_256_leaves_a_margin_to_the_bound(card, monkeypatch):
    """Only the kernels that size the work are run. The margin is for frees that are still queued
    on a GPU, and for the batch that the model has yet to read."""
    sizes, peaks, load, empty = {}, [0], card.load, SideStreams.empty

    def note(address, size):
        sizes[address] = size
        peaks.append(sum(list(sizes.values())))
        return address

    def noted_empty(self, like):
        tensor = empty(self, like)
        weakref.finalize(tensor, sizes.pop, note(tensor.data_ptr(), tensor.nbytes))
        return tensor

    def sizing_kernels(program):
        is_needed = re.compile("header|hash|blake").search
        return {n: k if is_needed(n) else lambda *a, **o: None for n, k in load(program).items()}

    allocate, free, card.load, card.left = card.allocate, card.free, sizing_kernels, 0
    card.allocate = lambda size, stream: note(allocate(size, stream), size)
    card.free = lambda address, stream: (sizes.pop(address), free(address, stream))
    monkeypatch.setattr(SideStreams, "empty", noted_empty)
    photo = jpeg(0, 500, 375, quality=90, subsampling=0)
    assert 90_000 < len(photo) < 140_000  # as in ImageNet
    loader = DataLoader(Pairs(defer(IMAGENET), fresh_batch([photo], 6 * 256)), 256, seed=0)
    for _ in loader:
        pass
    assert stats(loader)["decodes_by_decoder"] == {"cuda": 6 * 256}
    assert 3 * 147 < max(peaks) / MiB < 1536 - 147 - 256


@pytest.mark.gpu
def test_a_loader_takes_at_most_one_and_a_half_gib(tmp_path):
    """By the benchmark's measurement, on files of ImageNet's size."""
    (tmp_path / "photos").mkdir()
    for n in range(32):
        (tmp_path / f"photos/{n}.jpg").write_bytes(jpeg(n, 500, 375, quality=90, subsampling=0))
    options = "--rows", "device-memory", "--rounds", "2", "--out", tmp_path / "out.json"
    subprocess.run(
        [sys.executable, "-m", "benchmarks.speed", tmp_path, *options], cwd=ROOT, check=True
    )
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert 3 * 147 / 1024 < row["ours"] <= 1.5
