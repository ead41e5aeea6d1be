import asyncio
import gc
import subprocess
import sys
import threading
import time
import weakref

import pytest

import warmpix
from tests.support.images import jpeg, picture, save, unfinished
from tests.support.server import ROOT
from tests.support.workers import before_each_decode
from warmpix.api.store import Payload, Want
from warmpix.service.local.batcher import Batcher
from warmpix.sources.keys import Options

NOTHING = Want(Payload.NOTHING)


def test_requests_that_arrive_while_the_workers_are_busy_form_one_batch(open_engine, monkeypatch):
    engine = open_engine("emulated")
    submit, sizes = engine.start, []
    entered, go_on = threading.Semaphore(0), threading.Event()

    def slow_submit(task):
        sizes.append(len(task.sources))
        entered.release()
        go_on.wait(60)
        return submit(task)

    monkeypatch.setattr(engine, "start", slow_submit)
    batcher = Batcher(engine)

    async def scenario():
        tasks = []
        for seed in range(12):
            tasks.append(
                asyncio.create_task(batcher.submit([jpeg(seed, 8 + seed)], Options(), NOTHING))
            )
            await asyncio.sleep(0.001)
            if seed < 2:  # the second passes the slow first
                assert await asyncio.to_thread(entered.acquire, timeout=30)
        go_on.set()
        return [outcomes[0][0].shape[1] for outcomes in await asyncio.gather(*tasks)]

    assert asyncio.run(scenario()) == list(range(8, 20))
    batcher.close()
    assert sizes == [1, 1, 10]


def test_a_second_batch_starts_only_when_the_first_has_become_slow(open_engine, monkeypatch):
    engine = open_engine("cpu")
    submit, sizes, go_on = engine.start, [], threading.Event()

    def held_submit(task):
        sizes.append(len(task.sources))
        go_on.wait(60)
        return submit(task)

    monkeypatch.setattr(engine, "start", held_submit)
    monkeypatch.setattr("warmpix.service.local.pacing._SLOW_SECONDS", 60)
    batcher = Batcher(engine)

    async def scenario():
        tasks = []
        for seed in range(6):
            tasks.append(asyncio.create_task(batcher.submit([jpeg(seed)], Options(), NOTHING)))
            await asyncio.sleep(0.01)
            while not sizes:
                await asyncio.sleep(0.01)
        assert sizes == [1]
        go_on.set()
        await asyncio.gather(*tasks)

    asyncio.run(scenario())
    batcher.close()
    assert sizes == [1, 5]


def test_later_requests_do_not_overtake_one_that_waits(open_engine, monkeypatch):
    engine = open_engine("cpu")
    submit, order = engine.start, []

    def slow_submit(task):
        order.extend(task.sources)
        time.sleep(0.002)
        return submit(task)

    monkeypatch.setattr(engine, "start", slow_submit)
    monkeypatch.setattr("warmpix.service.local.pacing._SLOW_SECONDS", 60)
    batcher, files = Batcher(engine), [jpeg(seed, 8, 8) for seed in range(200)]

    async def scenario():
        tasks = []
        for data in files:
            tasks.append(asyncio.create_task(batcher.submit([data], Options(), NOTHING)))
            await asyncio.sleep(0.0005)
        await asyncio.gather(*tasks)

    asyncio.run(scenario())
    batcher.close()
    assert order == files


def test_one_event_loop_may_follow_another(open_engine):
    """As under a TestClient, which has one for each request."""
    batcher = Batcher(open_engine("emulated"))

    async def width_of(width):
        asked = batcher.submit([jpeg(0, width)], Options(), NOTHING)
        return (await asyncio.wait_for(asked, 30))[0][0].shape[1]

    assert [asyncio.run(width_of(width)) for width in range(8, 14)] == list(range(8, 14))
    batcher.close()


@pytest.mark.parametrize("count", [1, 20])
def test_a_batch_that_cannot_be_put_together_fails_alone(open_engine, monkeypatch, count):
    batcher = Batcher(open_engine("cpu"))

    def no_memory(*args):
        raise MemoryError

    async def ask():
        return await asyncio.wait_for(batcher.submit([jpeg(0)] * count, Options(), NOTHING), 30)

    with monkeypatch.context() as patch:
        patch.setattr("warmpix.service.local.batcher.Unchanging", no_memory)
        for _ in range(3):
            with pytest.raises(MemoryError):
                asyncio.run(ask())
    assert [result.shape for result, _ in asyncio.run(ask())] == [(48, 64, 3)] * count
    batcher.close()


def test_its_threads_do_not_keep_an_engine_alive():
    engine = warmpix.Engine("cpu", "1MiB")
    kept = weakref.ref(engine)
    asyncio.run(Batcher(engine).submit([jpeg(0)], Options(), NOTHING))
    del engine
    deadline = time.monotonic() + 30
    while kept() and time.monotonic() < deadline:
        gc.collect()
    assert kept() is None


def test_slow_files_hold_up_neither_their_batch_nor_the_loop(open_engine, monkeypatch):
    go_on, engine = threading.Event(), open_engine("emulated")
    monkeypatch.setattr("warmpix.codecs.jpeg.progressive.await_flag", lambda *_: go_on.wait(60))
    monkeypatch.setattr("warmpix.codecs.png.codec.await_flag", lambda *_: go_on.wait(60))
    before_each_decode(monkeypatch, lambda *args: go_on.wait(60))
    batcher = Batcher(engine)

    async def scenario():
        files = [
            unfinished(0),
            jpeg(1, progressive=True),
            save(picture(4), "PNG"),
            jpeg(2),
            jpeg(3),
        ]
        tasks = [asyncio.create_task(batcher.submit([data], Options(), NOTHING)) for data in files]
        await asyncio.gather(*tasks[3:])
        assert not any(task.done() for task in tasks[:3])
        go_on.set()
        return [outcomes[0][0].decoder for outcomes in await asyncio.gather(*tasks)]

    assert asyncio.run(scenario()) == ["pillow", *["cuda"] * 4]
    batcher.close()


AFTER_THE_MAIN_THREAD = """
import asyncio, threading, warmpix
from tests.service.test_batcher import NOTHING, Batcher, Options, jpeg

engine = warmpix.Engine("cpu", "1MiB")
batcher, key = Batcher(engine), engine.add(jpeg(0))[0].key

def serve():
    threading.main_thread().join()
    print(asyncio.run(batcher.submit([key], Options(), NOTHING))[0][0].cached)

threading.Thread(target=serve).start()
"""


def test_it_serves_a_thread_that_outlives_the_main_one():
    command = [sys.executable, "-c", AFTER_THE_MAIN_THREAD]
    assert subprocess.check_output(command, cwd=ROOT, text=True, timeout=60) == "True\n"
