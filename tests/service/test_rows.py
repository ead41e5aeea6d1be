"""A worker's single images, over a real channel to a batcher in this process."""

import asyncio
import functools
import pickle
import socket
import sys
import threading
from collections import Counter
from contextlib import asynccontextmanager

import numpy as np
import pytest

from tests.support.images import assert_same, jpeg, reference, unfinished
from tests.support.pipeline import transformed
from tests.support.waiting import wait_until
from warmpix import Key, NotCachedError, OverloadedError, Transform
from warmpix.api.store import Delivery
from warmpix.core.interrupts import sleep
from warmpix.core.segments import Segment
from warmpix.service.load import Load
from warmpix.service.local.store import LocalStore
from warmpix.service.workers.arena import Arena
from warmpix.service.workers.calls import CallTarget
from warmpix.service.workers.rows import RowChannel
from warmpix.service.workers.store import RemoteStore, WorkerChannel
from warmpix.sources.keys import Options

SPEC = Transform(resize=20, crop=16)


@pytest.fixture
def store(open_engine):
    opened = LocalStore(open_engine("emulated"))
    yield opened
    opened.close()


@functools.cache
def answers_arena():
    """The one that all of an engine's workers read."""
    return Arena(Segment.new("tested", 32 << 20), 0)


@asynccontextmanager
async def worker_of(store, load=None):
    """A worker's store, with the socket that it reads as `line`. It can send only rows."""
    (line, theirs), sides = socket.socketpair(), socket.socketpair(type=socket.SOCK_SEQPACKET)
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    uploads, answers = Arena(Segment.new("tested", 16 << 20), 0), answers_arena()
    target = CallTarget(store, load or Load(1 << 30), answers, {})
    far = RowChannel(theirs, sides[0], uploads.segment.map(), target)
    rows = WorkerChannel(sides[1], answers.segment.map(), uploads)
    await rows.open(line)
    remote = RemoteStore(None, rows, store.settings)
    remote.far, remote.line = far, rows._transport
    yield remote
    remote.line.close()
    await rows.lost.wait()
    wait_until(lambda: theirs.fileno() < 0)


async def ask(worker, source, spec=SPEC, options=Options()):  # noqa: B008
    async with asyncio.timeout(60):
        return (await worker.image(source, options, spec, Delivery())).array.numpy().copy()


def test_rows_of_all_kinds_and_workers_get_their_own_answers(store):
    files, small = [jpeg(0), jpeg(1, 70, 50), unfinished(2)], Options(store_size=16)
    store.engine.add(files[0])

    async def scenario():
        async with worker_of(store) as one, worker_of(store) as other:
            asks = [ask(w, f, spec) for w in (one, other) for f in files for spec in (SPEC, None)]
            asks += [ask(one, Key.of(files[0])), ask(one, files[0], None, small)]
            return await asyncio.gather(*asks, ask(other, Key.of(b"")), return_exceptions=True)

    *pairs, by_key, reduced, absent = asyncio.run(scenario())
    for data, made, whole in zip(files * 2, pairs[::2], pairs[1::2], strict=True):
        assert_same(made, transformed(data, SPEC))
        assert_same(whole, reference(data))
    assert_same(by_key, pairs[0])
    assert (reduced.shape, type(absent)) == ((16, 21, 3), NotCachedError)


@pytest.mark.parametrize("options", [Options(), Options(store_size=30)])
def test_the_engine_does_not_look_at_the_file_of_a_hit(store, monkeypatch, options):
    async def scenario():
        async with worker_of(store) as worker:
            first = await ask(worker, jpeg(0), SPEC, options)
            monkeypatch.setattr("warmpix.engine.resolve.Group", None)
            assert_same(await ask(worker, jpeg(0), SPEC, options), first)

    asyncio.run(scenario())
    assert [store.engine.stats()[name] for name in ("misses", "hits")] == [1, 1]


def test_one_thread_serves_hits_with_few_calls_for_each(open_engine):
    engine, calls, data = open_engine("emulated"), Counter(), jpeg(0)
    engine.add(data)

    def count(frame, event, argument):
        calls[threading.get_ident()] += event == "call"

    threading.setprofile(count)
    try:
        store = LocalStore(engine)
    finally:
        threading.setprofile(sys.getprofile())

    async def calls_for(worker, requests):
        await asyncio.sleep(0.1)
        calls.clear()
        await asyncio.gather(*(ask(worker, data) for _ in range(requests)))
        await asyncio.sleep(0.1)
        return sorted(calls.values())

    async def scenario():
        async with worker_of(store) as worker:
            return [await calls_for(worker, requests) for requests in (1, 1, 101)]

    _, (*others, alone), (*_, many) = asyncio.run(scenario())
    store.close()
    assert sum(others) < alone / 4  # the look for slow batches
    assert many - alone < 100 * 12


def test_a_worker_that_does_not_read_holds_up_no_other_and_loses_nothing(store):
    data = jpeg(0)

    async def scenario():
        async with worker_of(store) as deaf, worker_of(store) as other:
            deaf.line.pause_reading()
            asks = asyncio.gather(*(ask(deaf, data, None) for _ in range(400)))
            while not deaf.far._unsent:
                await asyncio.sleep(0.01)
            assert_same(await ask(other, data, None), reference(data))
            deaf.line.resume_reading()
            return await asks

    for image in asyncio.run(scenario()):
        assert_same(image, reference(data))


@pytest.mark.parametrize("how", ["cancelled", "ended"])
def test_a_slow_batch_is_passed_and_stops_once_nobody_waits(store, monkeypatch, how):
    start, slow, events = store.engine.start, Key.of(b"slow"), []

    def start_or_hang(task):
        if task.sources[0] == slow:
            events.append("began")
            try:
                while True:
                    sleep(0.01)
            finally:
                events.append("stopped")
        return start(task)

    async def scenario():
        async with worker_of(store) as one, worker_of(store) as other:
            hanging = asyncio.create_task(ask(one, slow))
            await asyncio.to_thread(wait_until, lambda: events)
            assert_same(await ask(other, jpeg(0), None), reference(jpeg(0)))
            assert events == ["began"]
            hanging.cancel() if how == "cancelled" else one.line.close()
            await asyncio.gather(hanging, return_exceptions=True)
            await asyncio.to_thread(wait_until, lambda: "stopped" in events)

    monkeypatch.setattr(store.engine, "start", start_or_hang)
    asyncio.run(scenario())


def test_a_batch_past_the_limit_is_admitted_row_by_row(store):
    data, load = jpeg(0, 100, 100), Load(45_000)

    async def scenario():
        async with worker_of(store, load) as worker:
            asks = (ask(worker, data, None) for _ in range(8))
            return await asyncio.gather(*asks, return_exceptions=True)

    store.engine.add(data)
    assert [type(got) for got in asyncio.run(scenario())].count(OverloadedError) == 5
    assert load.stats()["pixels_in_flight"] == 0


def test_a_scrape_sees_what_was_still_to_be_counted_when_it_came(monkeypatch):
    """A worker counts its answers on the loop's next turn, and may read its sockets before that."""
    counted, sent = [], []
    monkeypatch.setattr("warmpix.service.workers.store.collect_own", counted.copy)

    async def scrape(side):
        channel = WorkerChannel(side, np.empty(0, np.uint8), None)
        channel.send = lambda name, report: sent.append(pickle.loads(report))
        asyncio.get_running_loop().call_soon(counted.append, "answer")
        channel.data_received(channel.frame([("report",)]))
        await asyncio.sleep(0)

    with socket.socket(socket.AF_UNIX) as side:
        asyncio.run(scrape(side))
    assert sent == [["answer"]]
