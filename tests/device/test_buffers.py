"""Host buffers, the staging pool, and transfers through it."""

import ctypes
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import warmpix
from tests.support.images import assert_same, assert_same_bytes, jpeg, picture, reference, save
from tests.support.queued import QueuedDevice
from warmpix.core.segments import Segment
from warmpix.device import Completions, HostBuffer, Sizing, Transfers
from warmpix.device.base import address_of
from warmpix.device.staging import Slot, StagingPool
from warmpix.native import REFERENCES

DEFAULT = Sizing(1.1, 0.9)


def capacities(buffer, sizes):
    return [buffer.resize(size).size == size and buffer.capacity for size in sizes]


def test_a_pageable_buffer_grows_and_shrinks():
    sizes = [1000, 1001, 990, 989, 5000]
    assert capacities(HostBuffer(DEFAULT), sizes) == [1000, 1100, 1100, 989, 5000]
    assert capacities(HostBuffer(Sizing(4, 0)), [10, 11, 1]) == [10, 40, 40]
    assert capacities(HostBuffer(Sizing(1, 1)), [10, 11, 10]) == [10, 11, 10]


def test_a_pinned_buffer_never_shrinks():
    buffer = HostBuffer(Sizing(2, 0.9), lambda size: np.empty(size, np.uint8), limit=3000)
    assert capacities(buffer, [1000, 1001, 1, 2001]) == [1000, 2000, 2000, 3000]


def test_files_are_read_into_a_buffer_that_follows_the_settings(open_engine, tmp_path, monkeypatch):
    monkeypatch.setenv("WARMPIX_BUFFER_GROWTH_FACTOR", "3")
    engine = open_engine("cpu", host_buffer_shrink_threshold=0.5)
    seen = []
    for size in (10_000, 11_000, 16_000, 14_000):
        (tmp_path / "file").write_bytes(jpeg(0).ljust(size, b"\0"))
        engine.add(tmp_path / "file")
        seen.append(engine.stats()["file_buffer_bytes"])
    assert seen == [10_000, 30_000, 30_000, 14_000]


@pytest.fixture
def staging():
    device = QueuedDevice()
    with closing(Completions(device)) as completions:
        yield device, StagingPool(device, completions, DEFAULT, 8192, 1024)


def exhaust(device, pool):
    for _ in range(pool.slot_count):
        pool.release_after([pool.acquire(1024)], device.default_stream)


def wait_for_waiters(pool, count):
    while pool.waits < count:
        threading.Event().wait(0.002)


def test_a_full_pool_blocks_until_the_stream_has_passed_a_slot(staging):
    device, pool = staging
    exhaust(device, pool)
    with ThreadPoolExecutor(1) as thread:
        waiter = thread.submit(pool.acquire, 10)
        wait_for_waiters(pool, 1)
        assert not waiter.done()
        device.advance(1)
        assert waiter.result(30).size == 10
    assert (pool.in_use, pool.capacity) == (4, 4096)


def test_a_stalled_stream_does_not_keep_back_the_slots_of_others(staging):
    device, pool = staging
    stalled = device.new_stream()
    device.stall(stalled)
    pool.release_after([pool.acquire(1)], stalled)
    for _ in range(20):
        pool.release_after([pool.acquire(1)], device.default_stream)
        device.advance()
    while pool.in_use > 1:
        threading.Event().wait(0.002)
    assert pool.in_use == 1


def test_only_a_fatal_error_stops_the_completions(caplog):
    device, seen = QueuedDevice(), queue.SimpleQueue()
    with closing(Completions(device)) as completions:
        completions.on_fault.append(seen.put)
        flaky, steady = (device.new_stream().record() for _ in range(2))
        flaky.done = mock.Mock(side_effect=[warmpix.DeviceError("for a moment")] * 3 + [True])
        completions.watch(flaky, lambda: seen.put("flaky"))
        completions.watch(steady, lambda: 1 / 0)
        completions.watch(steady, lambda: seen.put("steady"))
        device.advance()
        assert {seen.get(timeout=30), seen.get(timeout=30)} == {"flaky", "steady"}
        assert device.fault is None
        assert "for a moment" in caplog.text
        steady.done = mock.Mock(side_effect=warmpix.DeviceFaultError("for good"))
        completions.watch(steady)
        assert seen.get(timeout=30) is device.fault
        assert "for good" in str(device.fault)


def test_releasing_what_was_not_acquired_does_nothing(staging):
    _, pool = staging
    stale = pool.acquire(1)
    pool.release(stale)
    pool.acquire(1)
    for slot in (None, Slot(HostBuffer(Sizing(1, 1)), 1), stale):
        pool.release(slot)
    assert pool.in_use == 1


@pytest.mark.parametrize("error", [warmpix.ClosedError, warmpix.DeviceFaultError])
def test_shutdown_and_faults_wake_every_waiter(staging, error):
    device, pool = staging
    exhaust(device, pool)
    with ThreadPoolExecutor(3) as threads:
        waiters = [threads.submit(pool.acquire, 1) for _ in range(3)]
        wait_for_waiters(pool, 3)
        (pool.close if error is warmpix.ClosedError else device.fail)()
        assert all(isinstance(waiter.exception(30), error) for waiter in waiters)


def test_transfers_larger_than_the_pinned_budget(open_engine, device):
    engine = open_engine(device, pinned_budget="1MiB")
    for data in (save(picture(0, 900, 700), "BMP"), jpeg(0, 900, 700, quality=100)):
        assert_same(engine.get(data).numpy(), reference(data))
    assert 0 < engine.stats()["staging_bytes"] <= 1 << 20


@pytest.mark.parametrize("native", [False, True])
@given(
    st.lists(
        st.tuples(st.integers(0, 999), st.sampled_from([1, 65_536, 70_001, 900_000])), max_size=8
    ),
    st.floats(0, 1),
    st.floats(0, 1),
)
def test_packing(native, layout, first, last):
    kind = (
        pytest.importorskip("warmpix.native._helper").Packing if native else REFERENCES["Packing"]
    )
    rng = np.random.default_rng(0)
    whole, offsets, parts = b"", [], []
    for gap, size in layout:
        offsets.append(len(whole) + gap)
        parts.append(rng.bytes(size))
        whole += bytes(gap) + parts[-1]
    start, end = sorted(int(share * len(whole)) for share in (first, last))
    targets = [bytearray(end - start + 17) for _ in range(4)]
    jobs = [
        kind(memoryview(t)[16:-1], start, offsets, parts, n + 1, n != 1)
        for n, t in enumerate(targets)
    ]
    del jobs[-1]  # one that is dropped must leave the queue whole
    for job, target in zip(reversed(jobs), targets[2::-1], strict=True):
        job.synchronize()
        assert_same_bytes(target, bytes(16) + whole[start:end] + b"\0")


@pytest.mark.parametrize("lent_share", [0, 0.5])
def test_answer_memory_is_reused_only_once_its_views_are_gone(open_engine, monkeypatch, lent_share):
    monkeypatch.setattr("warmpix.device.transfers._LENT_SHARE", lent_share)
    transfers = open_engine("cpu")._runtime.transfers
    stream = transfers.device.stream(None)

    def fetch(value):
        source = np.full(500_000, value, np.uint8)
        return transfers.download_many([(address_of(source), source.size)] * 2, 8, stream)[1][8:]

    first, second = fetch(1), fetch(2)
    place = address_of(np.asarray(second))
    del second
    assert address_of(np.asarray(fetch(3))) == place
    assert set(first) == {1}


def test_the_native_launch_passes_what_the_driver_expects():
    launch, seen = pytest.importorskip("warmpix.native._helper").launch, []
    word, words = ctypes.c_uint64, ctypes.POINTER(ctypes.POINTER(ctypes.c_int64))

    @ctypes.CFUNCTYPE(ctypes.c_int, word, *[ctypes.c_uint] * 7, word, words, ctypes.c_void_p)
    def driver(*args):
        *head, parameters, extra = args
        seen.append((*head, [parameters[i][0] for i in range(3)], extra))
        return 719

    address, big = ctypes.cast(driver, ctypes.c_void_p).value, 1 << 47
    assert launch(address, big + 1, 256, big + 2, 70_000, 16, 0, -1, big + 3) == 719
    assert seen == [(big + 1, 70_000, 1, 1, 256, 1, 1, 16, big + 2, [0, -1, big + 3], None)]
    for wrong in ([1] * 4, [1] * 40, [1] * 5 + [1.5]):
        with pytest.raises(TypeError):
            launch(address, *wrong)
    assert len(seen) == 1


def test_downloads_stay_in_slots_only_while_some_can_be_spared(engine):
    transfers, stream = engine._runtime.transfers, engine._runtime.answer_stream
    pool, data = transfers.pools[1], [jpeg(seed, 300, 200) for seed in range(2)]
    leases = [engine.get(file, stream=stream) for file in data]
    held = []
    for turn in range(pool.slot_count):
        parts = [(leases[turn % 2]._address, leases[turn % 2].nbytes)]
        with engine._runtime.device.active():
            held += transfers.download_many(parts, 8, stream)
    assert 0 < pool.in_use < pool.slot_count // 2
    assert all(view[8:] == reference(data[n % 2]).tobytes() for n, view in enumerate(held))
    held.clear()
    with engine._runtime.device.active():
        pool.reclaim()
    assert pool.in_use == 0


@pytest.mark.gpu
def test_a_download_into_page_locked_memory_takes_no_slot(open_engine):
    engine, data = open_engine("cuda:0"), jpeg(0, 300, 200)
    lease, memory = engine.get(data), Segment.new("test", 1 << 20).map()

    def takes_a_slot(start):
        out = memory[start : start + lease.nbytes].reshape(lease.shape)
        out[:] = 0
        with mock.patch.object(Transfers, "_download_piece", autospec=True) as staged:
            lease.numpy(out)
        if not staged.called:
            assert_same(out, reference(data))
        return staged.called

    with engine.backend.page_locked(memory[: 1 << 19]):
        last = (1 << 19) - lease.nbytes
        assert list(map(takes_a_slot, (0, last, last + 1, 1 << 19))) == [False, False, True, True]
    assert takes_a_slot(0)
