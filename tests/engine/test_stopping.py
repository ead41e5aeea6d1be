"""What a long call must not hold up, and how it is stopped."""

import faulthandler
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import warmpix
from tests.support.images import assert_same, jpeg, picture, reference, save
from tests.support.waiting import wait_until
from tests.support.workers import before_each_decode
from warmpix.core.interrupts import stopping_when
from warmpix.engine import fallback
from warmpix.frontends.steps.crops import Flip
from warmpix.ops.convert import Conversion

SLOW = [save(picture(seed), "BMP") for seed in range(40)]


@pytest.fixture
def pillow(monkeypatch):
    """Holds each file of SLOW back until `go_on` is set. `begun` lists those that got so far."""

    def hold(worker, data):
        if data in SLOW:
            hold.begun.append(data)
            hold.go_on.wait(60)

    hold.begun, hold.go_on = [], threading.Event()
    before_each_decode(monkeypatch, hold)
    yield hold
    hold.go_on.set()


def test_hits_do_not_wait_for_other_keys_decodes(open_engine, device, pillow, tmp_path):
    engine = open_engine(device, pillow_threads=1)
    (tmp_path / "a.jpg").write_bytes(large := jpeg(1) + bytes(600_000))
    hits = [jpeg(0), large, tmp_path / "a.jpg", save(picture(99), "PNG"), warmpix.Key.of(large)]
    engine.add(hits[:-1])
    with ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(engine.add, SLOW[n::4]) for n in range(4)]
        wait_until(lambda: engine.stats()["misses"] == 3 + len(SLOW))
        assert all(result.cached for hit in hits for result in engine.add(hit))
        assert engine.batch(hits).shape == (5, 48, 64, 3)
        assert not any(call.done() for call in calls)
        pillow.go_on.set()
        assert all(result.stored for call in calls for result in call.result())


def test_hits_need_no_permit_on_the_gpu(kernels):
    files = [jpeg(0), jpeg(1) + bytes(600_000)]
    kernels.add(files)
    permits = kernels._runtime.permits
    while not permits.empty():  # as long calls take them
        permits.get()
    assert all(result.cached for given in (files, files[:1]) for result in kernels.add(given))


def test_calls_take_turns_at_pillow(open_engine, pillow):
    engine = open_engine("cpu", pillow_threads=1)
    with ThreadPoolExecutor(2) as threads:
        for files, misses in ((SLOW[1:], len(SLOW) - 1), (SLOW[:1], len(SLOW))):
            threads.submit(engine.add, files)
            wait_until(lambda misses=misses: engine._runtime.fallback._unfinished == misses)
        pillow.go_on.set()
    assert pillow.begun.index(SLOW[0]) <= 2


@pytest.mark.parametrize("how", ["ctrl-c", "given up"])
def test_a_stopped_call_drops_the_files_that_only_it_wants(open_engine, device, pillow, how):
    engine, stopped = open_engine(device, pillow_threads=1), threading.Event()

    def join_and_stop():
        wait_until(lambda: pillow.begun)
        wanted = [data for data in SLOW if data not in pillow.begun][:2]
        joined = threads.submit(engine.read, wanted)
        wait_until(lambda: engine.stats()["coalesced"] == 2)
        os.kill(os.getpid(), signal.SIGINT) if how == "ctrl-c" else stopped.set()
        return wanted, joined

    with ThreadPoolExecutor(2) as threads:
        other = threads.submit(join_and_stop)
        with pytest.raises((KeyboardInterrupt, warmpix.ClosedError)), stopping_when(stopped.is_set):
            engine.batch(SLOW)
        pillow.go_on.set()
        wanted, joined = other.result()
        for data, copy in zip(wanted, joined.result(), strict=True):
            assert_same(copy.numpy(), reference(data))
    wait_until(lambda: not engine._runtime.fallback._unfinished)
    assert (len(pillow.begun), engine.stats()["leased_entries"]) == (3, 0)
    assert all(result.stored for result in engine.add(SLOW))


def test_whoever_joined_a_decode_that_is_given_up_takes_it_over(open_engine, monkeypatch):
    engine = open_engine("emulated")
    kernels, data = engine._runtime.codec.kernels, jpeg(0)
    write_pixels = kernels["write_pixels"]

    def fail_once_joined(*args):
        kernels["write_pixels"] = write_pixels
        joined.append(thread.submit(lambda: engine.get(data).numpy()))
        wait_until(lambda: engine.stats()["coalesced"])
        raise LookupError

    kernels["write_pixels"], joined = fail_once_joined, []
    with ThreadPoolExecutor(1) as thread, pytest.raises(LookupError):
        engine.add(data)
    assert_same(joined[0].result(), reference(data))


def test_resizing_on_the_host_stops_between_images(open_engine):
    engine, asked = open_engine("cpu"), []
    (result,) = engine.add(jpeg(0))
    with pytest.raises(warmpix.ClosedError), stopping_when(lambda: asked.append(1) or asked[3:]):
        engine.batch([result.key] * 100)
    assert (len(asked), engine.stats()["leased_entries"]) == (4, 0)


def test_drawing_stops_between_the_items_own_steps(open_engine, monkeypatch):
    engine, drawn = open_engine("cpu"), []
    monkeypatch.setattr(Flip, "draw", lambda *_: drawn.append(1))
    (result,) = engine.add(jpeg(0))
    with pytest.raises(warmpix.ClosedError), stopping_when(lambda: drawn[2:]):
        engine.batch([result.key] * 100, steps=[[{"step": "flip"}]] * 100)
    assert (len(drawn), engine.stats()["leased_entries"]) == (3, 0)


def test_close_ends_a_decode_that_would_never_end(open_engine, monkeypatch):
    engine = open_engine("cpu", pillow_threads=1)
    engine.add(jpeg(0))
    begun = threading.Event()
    before_each_decode(monkeypatch, lambda w, _: (os.kill(w.pid, signal.SIGSTOP), begun.set()))
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(engine.add, SLOW)
        assert begun.wait(30)
        engine.close()
        assert isinstance(call.exception(), warmpix.ClosedError)


def test_leaving_a_loader_stops_its_batches(open_engine, pillow):
    torch_side = pytest.importorskip("warmpix.torch")
    engine = open_engine("cpu", pillow_threads=2)
    samples = [(data, 0) for data in (jpeg(0), SLOW[0])]
    batches = iter(torch_side.ImageLoader(samples, engine, 1))
    next(batches)
    wait_until(lambda: pillow.begun)
    batches.close()
    assert warmpix.Key.of(SLOW[0]) not in engine


def test_calls_keep_a_native_handler_of_sigint(open_engine, tmp_path):
    engine = open_engine("cpu")
    with (tmp_path / "trace").open("w") as trace:
        faulthandler.register(signal.SIGINT, trace)  # it stands in front of Python's
        try:
            engine.get(jpeg(0)).release()
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            pass
        finally:
            faulthandler.unregister(signal.SIGINT)
    assert "test_calls_keep_a_native_handler" in (tmp_path / "trace").read_text()


def test_a_path_that_vanishes_fails_only_who_gave_it(open_engine, pillow, tmp_path):
    engine, data = open_engine("cpu", pillow_threads=1), save(picture(99), "PNG")
    (path := tmp_path / "private.png").write_bytes(data)
    with ThreadPoolExecutor(3) as threads:
        threads.submit(engine.add, SLOW[0])
        wait_until(lambda: pillow.begun)
        by_path = threads.submit(engine.add, path)
        wait_until(lambda: engine._runtime.fallback._unfinished == 2)
        by_bytes = threads.submit(engine.read, data)
        wait_until(lambda: engine.stats()["coalesced"])
        path.unlink()
        pillow.go_on.set()
    assert isinstance(by_path.result()[0].error, warmpix.UnreadablePathError)
    assert_same(by_bytes.result()[0].numpy(), reference(data))


@pytest.fixture
def resizing(monkeypatch):
    """Holds transforming on the host back until `go_on` is set. `begun` lists the threads."""
    in_order = Conversion.in_order

    def hold(*args):
        hold.begun.append(threading.get_ident())
        hold.go_on.wait(60)
        return in_order(*args)

    hold.begun, hold.go_on = [], threading.Event()
    monkeypatch.setattr(Conversion, "in_order", hold)
    yield hold
    hold.go_on.set()


def test_decoding_waits_for_a_batch_that_falls_behind(open_engine, resizing, monkeypatch):
    monkeypatch.setattr(fallback, "_MOST_UNTAKEN", 2 * 48 * 64 * 3)
    engine = open_engine("cpu", pillow_threads=1)
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(engine.batch, SLOW)
        wait_until(lambda: resizing.begun)
        for seed in range(len(SLOW)):  # its files would have had a turn after each of these
            assert engine.add(jpeg(seed))[0].stored
        assert engine.stats()["decodes"] <= len(SLOW) + 6
        resizing.go_on.set()
    assert_same(call.result().numpy(), np.stack([reference(data) for data in SLOW]))
    assert not engine._runtime.fallback._untaken


def test_resizing_on_the_host_holds_up_neither_misses_nor_close(open_engine, resizing):
    engine = open_engine("cpu")
    engine.add(jpeg(0))
    with ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(engine.batch, [jpeg(0)] * 50) for _ in range(3)]
        wait_until(lambda: len(resizing.begun) == 3)
        assert engine.add(jpeg(1))[0].stored
        threads.submit(engine.close)
        wait_until(lambda: engine._runtime.gate.closed)
        resizing.go_on.set()
    assert all(isinstance(call.exception(), warmpix.ClosedError) for call in calls)
    assert len(resizing.begun) == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_handler_that_raises_never_runs_inside_the_cache(open_engine, monkeypatch, number):
    engine, locked = open_engine("cpu"), []
    cache, (result,) = engine._runtime.cache, engine.add(jpeg(0))

    def leave(*args):
        locked.append(cache._lock.locked())
        raise SystemExit

    monkeypatch.setattr(cache._policy, "touch", lambda slots: signal.raise_signal(number))
    former = signal.signal(number, leave)
    try:
        with pytest.raises(SystemExit):
            engine.add(result.key)
        assert signal.getsignal(number) is leave
    finally:
        signal.signal(number, former)
    assert (locked, engine.stats()["leased_entries"]) == ([False], 0)
