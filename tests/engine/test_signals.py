"""A signal handler may raise at any moment. Its exception arrives, and nothing is left behind."""

import _thread
import gc
import operator
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

import warmpix
from tests.support.alarms import Rang, handling, interrupt_each_step, ring, ringing_after
from tests.support.images import any_jpeg, assert_same, jpeg, picture, reference, save
from tests.support.server import ROOT
from tests.support.workers import before_each_decode
from warmpix.core.signals import Deferred, is_from_handler

FILES = [any_jpeg(seed) for seed in range(6)]


def assert_whole(engine):
    for data, copy in zip(FILES, engine.read(FILES), strict=True):
        assert_same(copy.numpy(), reference(data))
    del copy
    gc.collect()
    assert engine.stats()["leased_entries"] == 0


@pytest.mark.parametrize("number", [signal.SIGALRM, signal.SIGUSR1])
def test_an_exception_at_any_moment_arrives_and_leaves_the_engine_whole(engine, number):
    spec = warmpix.Transform(resize=(8, 8))
    engine.add(FILES)

    def work():
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            for data in FILES:
                np.from_dlpack(engine.get(warmpix.Key.of(data)), device="cpu")
            engine.remove(engine.batch(FILES, spec).results[0].key)

    for delay in np.random.default_rng(0).uniform(0, 0.005, 60):
        with pytest.raises(Rang), ringing_after(delay, number):
            work()
    assert_whole(engine)


@pytest.mark.parametrize("beside", [[], [signal.SIGHUP], [signal.SIGWINCH]])
def test_each_step_of_a_lease_may_be_interrupted(engine, beside):
    key = engine.add(FILES)[0].key
    assert interrupt_each_step(lambda: engine.get(key).release(), beside) > 50
    assert_whole(engine)


def dropped_with_a_signal_due(things):
    """No instruction runs between the signal's arrival and the finalizers."""
    list(map(operator.call, [_thread.interrupt_main, things.clear]))


@pytest.mark.parametrize("method", ["get", "read", "batch"])
@pytest.mark.parametrize("exported", [False, True])
def test_ctrl_c_is_not_lost_in_a_finalizer(engine, method, exported):
    engine.add(FILES)
    used = engine.stats()["scratch_used_bytes"]
    things = [getattr(engine, method)(FILES[0]) for _ in range(3)]
    if exported:
        things = [(one[0] if method == "read" else one).__dlpack__() for one in things]
    with pytest.raises(KeyboardInterrupt):
        dropped_with_a_signal_due(things)
    stats = engine.stats()
    assert (things, stats["leased_entries"], stats["scratch_used_bytes"]) == ([], 0, used)


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_ctrl_c_is_not_lost_when_an_engine_is_dropped(name):
    before = set(threading.enumerate())
    things = [warmpix.Engine(name, "1MiB")]
    with pytest.raises(KeyboardInterrupt):
        dropped_with_a_signal_due(things)
    assert set(threading.enumerate()) <= before


DEEP = """
import warmpix
from tests.support.images import jpeg
engine = warmpix.Engine("cpu")
leases = [engine.get(jpeg(0)) for _ in range(30)]

def overflow():
    try:
        overflow()
    except RecursionError:
        if leases:
            del leases[0]
            raise

overflow()
engine.read(jpeg(1))
"""


def test_a_finalizer_at_the_recursion_limit_does_not_hang():
    command = [sys.executable, "-c", DEEP]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True, timeout=30)


@contextmanager
def pillow_held(monkeypatch, then):
    """Pillow's decodes call `then` on their thread, and wait for the end of the scope."""
    go_on = threading.Event()
    before_each_decode(monkeypatch, lambda *args: go_on.is_set() or (then(), go_on.wait(20)))
    started = time.monotonic()
    try:
        yield
    finally:
        go_on.set()
    assert time.monotonic() - started < 15


@pytest.mark.parametrize("kind", [TimeoutError, MemoryError, warmpix.UnreadablePathError])
def test_a_waiting_call_ends_with_the_handlers_own_exception(engine, monkeypatch, kind):
    error = kind("the handler's")

    def handler(number, frame):
        assert frame is not None
        raise error

    held = pillow_held(monkeypatch, lambda: os.kill(os.getpid(), signal.SIGUSR1))
    with handling(signal.SIGUSR1, handler), held, pytest.raises(kind) as raised:
        engine.batch([save(picture(0), "BMP")], on_error="skip")
    assert raised.value is error


def test_a_handler_may_close_the_engine_whose_call_it_interrupts(open_engine, monkeypatch):
    before, engine = set(threading.enumerate()), open_engine("cpu")
    held = pillow_held(monkeypatch, lambda: os.kill(os.getpid(), signal.SIGUSR1))
    with (
        handling(signal.SIGUSR1, lambda *args: engine.close()),
        held,
        pytest.raises(warmpix.ClosedError),
    ):
        engine.batch([save(picture(0), "PNG")])
    for thread in set(threading.enumerate()) - before:
        thread.join(20)
        assert not thread.is_alive()


def test_a_handler_that_runs_in_a_wait_for_staging_holds_no_other_thread_up(open_engine):
    engine, given_back = open_engine("emulated"), []
    pool = engine._runtime.transfers.pools[0]
    slots = [pool.acquire(1) for _ in range(pool.slot_count)]

    def handler(number, frame):
        other = threading.Thread(target=pool.release, args=slots)
        other.start()
        other.join(5)
        given_back.append(not other.is_alive())

    with handling(signal.SIGUSR1, handler), Deferred():
        signal.raise_signal(signal.SIGUSR1)
        pool.release(pool.acquire(1))
    assert given_back == [True]


def test_a_file_that_blocks_is_interrupted_and_not_blamed(open_engine):
    engine, (reading, writing) = open_engine("cpu"), os.pipe()
    with (
        open(reading, "rb") as file,
        open(writing, "wb"),
        pytest.raises(Rang),
        ringing_after(0.05),
    ):
        engine.batch([jpeg(0), file], on_error="skip")


def test_a_signal_that_repeats_waits_for_a_safe_point_too(open_engine):
    engine, steps = open_engine("cpu"), []

    def out(shape):
        for number in (signal.SIGUSR1, signal.SIGINT) * 3:
            signal.raise_signal(number)
        steps.append("went on")
        return np.empty(shape, np.uint8)

    with (
        handling(signal.SIGUSR1, lambda *args: steps.append("handled")),
        pytest.raises(KeyboardInterrupt),
    ):
        engine.batch(jpeg(0), out=out)
    assert steps == ["went on", "handled"]


def test_a_second_ctrl_c_ends_a_call_that_is_stuck(open_engine):
    steps = []

    def stuck(shape):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
            steps.append("went on")
            time.sleep(1.05)

    with pytest.raises(KeyboardInterrupt):
        open_engine("cpu").batch(jpeg(0), out=stuck)
    assert steps == ["went on"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_a_call_has_the_programs_handlers(open_engine):
    statuses = []

    def fork(shape):
        if (child := os.fork()) == 0:
            os._exit(signal.getsignal(signal.SIGINT) is not signal.default_int_handler)
        statuses.append(os.waitpid(child, 0)[1])
        return np.empty(shape, np.uint8)

    open_engine("cpu").batch(jpeg(0), out=fork)
    assert statuses == [0]


@pytest.mark.parametrize("handler", [ring, lambda *args: 1 / 0])
def test_a_handlers_exception_can_be_told_from_others(open_engine, handler):
    engine = open_engine("cpu")

    def out(shape):
        signal.raise_signal(signal.SIGUSR1)
        return np.empty(shape, np.uint8)

    def verdict(call):
        with pytest.raises((Rang, ZeroDivisionError)) as raised:
            call()
        return is_from_handler(raised.value)

    with handling(signal.SIGUSR1, handler):
        assert verdict(lambda: out(1))
        assert verdict(lambda: engine.batch(jpeg(0), out=out))
        assert not verdict(lambda: handler(signal.SIGUSR1, None))
