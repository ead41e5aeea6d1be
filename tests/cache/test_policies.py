"""Admission, eviction and placement, replayed against the real cache."""

import numpy as np
import pytest

import warmpix
from benchmarks.replay import Replay, epochs, mixed_sizes, rows_of, zipf
from tests.support.images import assert_same, jpeg, reference

EQUAL = [256] * 10_000


def test_lru_matches_its_definition():
    trace, model, replay = zipf(np.random.default_rng(0), 200, 3000), [], Replay("lru", 30 * 256)
    for key in trace:
        assert replay.access([key], EQUAL) == (key in model)
        model = [*(other for other in model if other != key), key][-30:]


@pytest.mark.parametrize(("policy", "survivors"), [("lru", 0), ("s3fifo", 1)])
def test_a_scan_flushes_lru_but_not_s3fifo(policy, survivors):
    replay, popular = Replay(policy, 100 * 256), list(range(50))
    replay.hit_rate([*popular, *popular, *range(1000, 2000)], EQUAL)
    assert replay.hit_rate(popular, EQUAL) == survivors


def test_s3fifo_trusts_a_key_that_comes_back():
    replay = Replay("s3fifo", 100 * 256)
    assert replay.hit_rate([0, *range(100, 220), 0, *range(1000, 2000)], EQUAL) == 0
    assert replay.access([0], EQUAL) == 1


@pytest.mark.parametrize(("policy", "low", "high"), [("threshold", 0.45, 0.55), ("lru", 0.1, 0.2)])
def test_reshuffled_epochs_over_twice_the_cache(policy, low, high):
    rng = np.random.default_rng(0)
    sizes = mixed_sizes(rng, 1000, giants=0)
    assert low <= Replay(policy, sum(sizes) // 2).hit_rate(epochs(rng, 1000, 20), sizes) <= high


def test_threshold_admits_from_the_threshold_until_full():
    replay = Replay("threshold", 2048, threshold=501)
    replay.hit_rate(range(5), [498, 501, 1024, 1024, 512])
    assert replay.stored() == [1, 2, 4]
    assert replay.cache.stats()["evictions"] == 0


def test_largest_surveys_a_pass_and_then_keeps_the_largest_that_fit():
    sizes = [256 * units for units in (3, 9, 1, 40, 7, 2, 8)]
    replay = Replay("largest", 256 * 25)
    replay.hit_rate(range(7), sizes)
    assert replay.stored() == []
    for _ in range(3):
        replay.hit_rate(range(7), sizes)
        assert sorted(sizes[key] // 256 for key in replay.stored()) == [1, 7, 8, 9]


@pytest.mark.parametrize("policy", ["lru", "s3fifo"])
@pytest.mark.parametrize("batch", [1, 50])
def test_the_blob_stays_full_under_churn_of_mixed_sizes(policy, batch):
    rng = np.random.default_rng(0)
    sizes, trace = mixed_sizes(rng, 20_000), zipf(rng, 20_000, 20_000, 0.7)
    replay = Replay(policy, 2 << 30)
    for at in range(0, len(trace), batch):
        replay.access(trace[at : at + batch], sizes)
        assert at < 8000 or replay.occupancy() >= 0.85
    assert replay.cache.stats()["rejections"] == 0


def test_nothing_is_evicted_for_an_image_that_cannot_fit_between_pins():
    replay = Replay("lru", 10 * 256)
    sizes = [*[256] * 10, 6 * 256, 5 * 256]
    replay.hit_rate(range(10), sizes)
    replay.cache.set_pinned(rows_of([4]), True)
    replay.access([10], sizes)
    assert replay.stored() == list(range(10))
    replay.access([11], sizes)
    assert {4, 11} <= set(replay.stored())


@pytest.mark.parametrize("policy", ["lru", "s3fifo"])
@pytest.mark.parametrize("batch", [1, 101])
@pytest.mark.parametrize("unpinned", [0, 12])
def test_only_what_makes_room_is_evicted_between_pins(policy, batch, unpinned):
    """Every second entry is pinned, but for the last few."""
    count, replay = 4000, Replay(policy, 4000 * 768)
    sizes = [*[768] * count, *[7680] * 100, 768]
    for key in range(count):
        replay.access([key], sizes)
        if key % 2 and key < count - unpinned:
            replay.cache.set_pinned(rows_of([key]), True)
    for first in range(count, len(sizes), batch):
        replay.access(range(first, first + batch), sizes)
    large = [key for key in replay.stored() if sizes[key] > 768]
    assert len(large) == (unpinned > 0)
    assert len(set(range(count)) - set(replay.stored())) <= unpinned + 1


def test_a_giant_among_scattered_victims_evicts_little_more_than_its_size():
    count, replay = 4000, Replay("lru", 4000 * 768)
    sizes = [*[768] * count, 20 * 768]
    replay.access(range(count), sizes)
    replay.access(np.random.default_rng(0).permutation(count).tolist(), sizes)
    replay.access([count], sizes)
    assert count in replay.stored()
    assert replay.cache.stats()["evictions"] <= 40


@pytest.mark.parametrize("policy", ["lru", "s3fifo"])
def test_pin_unpin_remove_and_clear(open_engine, policy):
    engine = open_engine("cpu", 2 * 64 * 48 * 3, cache_policy=policy)

    def churn():
        for seed in range(1, 6):
            assert engine.add(jpeg(seed))[0].stored

    key = engine.add(jpeg(0))[0].key
    engine.pin(key)
    engine.pin(key)
    churn()
    assert engine.info(key) == (key, (48, 64, 3), "pillow", 0, True)
    assert (engine.stats()["pinned_entries"], engine.stats()["leased_entries"]) == (1, 0)
    engine.unpin(key)
    for _ in range(3):
        churn()
    assert key not in engine
    for call in (engine.pin, engine.unpin, engine.info):
        with pytest.raises(warmpix.NotCachedError):
            call(key)
    with engine.get(jpeg(0)) as lease:
        engine.pin(key)
        assert (engine.remove(key), engine.remove(key)) == (True, False)
        churn()
        assert_same(lease.numpy(), reference(jpeg(0)))
    engine.pin(engine.keys()[0])
    engine.clear()
    stats = engine.stats()
    assert (stats["entries"], stats["pinned_entries"], stats["used_bytes"]) == (0, 0, 0)
    assert stats["free_bytes"] == stats["capacity_bytes"]


def test_a_second_try_at_one_file_does_not_end_the_survey(open_engine):
    engine = open_engine("emulated", 200 * 200 * 3 + 256, cache_policy="largest")
    damaged = jpeg(0, 100, 100)[:-500] + b"\xff\xd9"  # the kernels give up on it; Pillow does not
    for _ in range(2):
        results = [engine.add(data)[0] for data in (damaged, jpeg(1, 200, 200))]
    assert [result.stored for result in results] == [False, True]


@pytest.mark.parametrize("policy", ["lru", "s3fifo"])
def test_reading_pinned_entries_leaves_the_order_of_eviction(open_engine, policy):
    engine, files = open_engine("cpu", 20 * 48 * 64 * 3, cache_policy=policy), map(jpeg, range(99))

    def add(count):
        return [engine.add(next(files))[0].key for _ in range(count)]

    pinned = add(4)
    for key in pinned:
        engine.pin(key)
    add(40)
    engine.read(pinned)
    keys = add(50)
    assert engine.missing(keys[:20] + keys[-10:] + pinned) == keys[:20]
