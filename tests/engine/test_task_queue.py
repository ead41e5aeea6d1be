"""A stream of tasks: their stages overlap, and each ends, fails or is given up by itself."""

import gc
import threading
import time
import weakref
from collections import deque
from contextlib import closing

import numpy as np
import pytest

import warmpix
from tests.conftest import GPU
from tests.support.images import any_jpeg, assert_same, jpeg, reference, unfinished
from tests.support.queued import QueuedDevice
from tests.support.waiting import wait_until
from tests.support.workers import before_each_decode
from warmpix.engine.tasks import ReadTask
from warmpix.sources.keys import Options

LARGE = bytes(500_000)  # after a file, so that it is uploaded and hashed on the GPU


@pytest.fixture
def tasks(kernels):
    with closing(kernels.new_queue()) as queue:
        yield queue


def read(tasks, files, kind=ReadTask):
    return tasks.submit(lambda: kind(files, Options(), None), list)


def read_together(tasks, batches):
    """Keeps the queue's thread back until all are submitted."""
    submitted = threading.Event()
    tasks.submit(lambda: (submitted.wait(60), ReadTask([], Options(), None))[1], list)
    futures = [read(tasks, *batch) for batch in batches]
    submitted.set()
    return futures


def check(future, files):
    for copy, data in zip(future.result(60), files, strict=True):
        assert_same(copy.numpy(), reference(data))


def assert_idle(engine):
    gc.collect()
    stats = engine.stats()
    assert (stats["leased_entries"], engine._runtime.permits.qsize()) == (0, 4)


def test_later_tasks_are_on_the_gpu_before_the_first_has_ended(kernels, tasks):
    misses = []

    class Noting(ReadTask):
        def finish(self):
            misses.append(kernels.stats()["misses"])
            return super().finish()

    batches = [[jpeg(seed) + LARGE] for seed in range(4)]
    futures = read_together(tasks, [(files, Noting) for files in batches])
    for future, files in zip(futures, batches, strict=True):
        check(future, files)
    assert misses == [2, 3, 4, 4]


@pytest.mark.parametrize(("groups", "wanted"), [(2, [2]), (4, [1, 1, 2])])
def test_a_tasks_last_two_groups_are_one_chunk(tasks, monkeypatch, groups, wanted):
    monkeypatch.setattr("warmpix.engine.resolution._GROUP_BYTES", len(LARGE))
    files, sizes = [jpeg(seed) + LARGE for seed in range(groups)], []

    class Noting(ReadTask):
        def take(self, chunk):
            sizes.append(len(chunk.rows))
            super().take(chunk)

    check(read(tasks, files, Noting), files)
    assert sizes == wanted


@pytest.mark.parametrize("slow", [unfinished(0), jpeg(0, progressive=True)], ids=["pillow", "gpu"])
def test_a_slow_file_holds_up_only_its_own_task(tasks, held, slow):
    first, later = read(tasks, [slow, jpeg(1)]), [[jpeg(seed)] for seed in range(1, 8)]
    for files in later:
        check(read(tasks, files), files)
    assert not first.done()
    held.set()
    check(first, [slow, jpeg(1)])


@pytest.mark.parametrize("method", ["__init__", "open", "take", "finish", "close"])
def test_a_task_that_fails_leaves_its_files_to_the_others(kernels, tasks, method):
    def fail(*args):
        raise LookupError(method)

    files = [jpeg(seed) + LARGE for seed in range(3)]
    failing = type("Failing", (ReadTask,), {method: fail})
    before, failed, after = read_together(tasks, [(files[:1],), (files, failing), (files,)])
    assert isinstance(failed.exception(60), LookupError)
    check(before, files[:1])
    check(after, files)
    assert_idle(kernels)


def test_a_launch_that_fails_is_its_tasks_error_alone(kernels, tasks):
    launchers, files = kernels._runtime.codec.kernels, [jpeg(0) + LARGE]
    write_pixels = launchers["write_pixels"]

    def fail_once(*args):
        launchers["write_pixels"] = write_pixels
        raise OSError(24, "Too many open files")

    launchers["write_pixels"] = fail_once
    failed, same, bad = read_together(tasks, [(files,), (files,), ([b"no image"],)])
    assert isinstance(failed.exception(60), warmpix.ResourceError)
    assert isinstance(bad.exception(60), warmpix.SourceError)
    check(same, files)
    assert_idle(kernels)


@pytest.mark.parametrize("closed", ["queue", "engine"])
def test_closing_ends_the_tasks_that_wait(kernels, tasks, monkeypatch, closed):
    go_on = threading.Event()
    before_each_decode(monkeypatch, lambda *_: go_on.wait(60))
    futures = [read(tasks, [jpeg(seed), unfinished(seed)]) for seed in range(3)]
    wait_until(lambda: kernels.stats()["entries"] == 3)
    closer = threading.Thread(target=(tasks if closed == "queue" else kernels).close)
    closer.start()
    assert all(isinstance(future.exception(60), warmpix.ClosedError) for future in futures)
    go_on.set()
    closer.join()
    with pytest.raises(warmpix.ClosedError):
        read(tasks, [jpeg(0)]).result(60)
    if closed == "queue":
        assert_idle(kernels)


@pytest.mark.parametrize(("hits", "expected"), [(1, [[0, 1, 2, 3]]), (3, [[1, 2, 3], [0]])])
def test_a_few_hits_share_a_chunk_with_the_misses(kernels, tasks, tmp_path, hits, expected):
    files, chunks = [jpeg(seed) for seed in range(4)], []
    paths = [tmp_path / f"{seed}.jpg" for seed in range(4)]
    for path, data in zip(paths, files, strict=True):
        path.write_bytes(data)
    time.sleep(0.03)  # a file that has only just changed is not remembered
    kernels.add(paths[-hits:])

    class Noting(ReadTask):
        def take(self, chunk):
            chunks.append(chunk.rows.tolist())
            super().take(chunk)

    check(read(tasks, paths, Noting), files)
    assert (chunks, kernels.stats()["hits"]) == (expected, hits)
    assert_idle(kernels)


def test_it_keeps_no_result(tasks):
    kept = weakref.ref(read(tasks, [jpeg(0)]).result(60)[0])
    wait_until(lambda: kept() is None)


@pytest.mark.parametrize("name", ["queued", GPU])
def test_several_queues_give_the_right_bytes_under_eviction(open_engine, name):
    files = [any_jpeg(seed, 32, 24, every=8) + LARGE * (seed % 2) for seed in range(24)]
    engine = open_engine(QueuedDevice() if name == "queued" else name, 6 * 32 * 24 * 3)
    queues, waiting = [engine.new_queue() for _ in range(3)], deque()
    for number, picks in enumerate(np.random.default_rng(0).integers(0, len(files), (45, 4))):
        some = [files[pick] for pick in picks]
        waiting.append((read(queues[number % 3], some), some))
        if len(waiting) > 9:
            check(*waiting.popleft())
    while waiting:
        check(*waiting.popleft())
    for queue in queues:
        queue.close()
    assert engine.stats()["evictions"] > 0
    assert_idle(engine)
