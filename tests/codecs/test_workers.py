"""The processes that run Pillow."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from PIL import Image

import warmpix
from tests.support.images import assert_same, jpeg, picture, reference, save
from tests.support.server import ROOT
from tests.support.waiting import wait_until
from tests.support.workers import file_of
from warmpix.codecs.pillow.worker import Worker

FILES = [save(picture(seed), "BMP") for seed in range(5)]

PARENT = """
import os, sys, time, warmpix
print("imported", flush=True)
engine = warmpix.Engine("cpu", "1MiB")
engine.add(b"P3 1 1 255 1 2 3")
if (child := os.fork()) == 0:  # it keeps every descriptor open, as a data loader's workers do
    time.sleep(60)
    os._exit(0)
print(child, flush=True)
time.sleep(60)
"""


def await_end(processes):
    deadline = time.monotonic() + 20
    for process in processes:
        try:
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, process
                time.sleep(0.01)
        except psutil.NoSuchProcess:
            pass


@pytest.fixture
def workers(monkeypatch):
    """Each decode's process. A signal in `signals` is sent to the one that has begun that file."""
    decode = Worker.ask

    def watched(worker, job, segment, admit):
        def begun(pixels):
            watched.processes.append(psutil.Process(worker.pid))
            if (data := file_of(job, segment)) in watched.signals:
                os.kill(worker.pid, watched.signals[data])
            admit(pixels)

        return decode(worker, job._replace(unasked_pixels=0), segment, begun)

    watched.processes, watched.signals = [], {}
    monkeypatch.setattr(Worker, "ask", watched)
    return watched


def test_a_file_that_crashes_or_uses_up_the_time_costs_only_itself(open_engine, device, workers):
    engine = open_engine(device, pillow_threads=1, pillow_timeout=0.2)
    workers.signals = {FILES[1]: signal.SIGSEGV}
    slow = b"P6 2000 2000 254 " + bytes(12_000_000)  # Pillow scales each value in Python
    batch = engine.batch([*FILES[:3], slow, FILES[4]], on_error="skip")
    assert "crashed" in str(batch.errors[1])
    assert (batch.errors[3].code, "pillow_timeout" in str(batch.errors[3])) == ("too_large", True)
    assert_same(batch.numpy(), np.stack([reference(data) for data in FILES[::2]]))
    await_end(workers.processes[:1])


@pytest.mark.parametrize("with_launcher", [False, True])
def test_a_frozen_process_is_replaced_and_no_file_blamed(open_engine, workers, with_launcher):
    engine = open_engine("cpu", pillow_threads=1, pillow_timeout=0.5)
    engine.add(FILES[0])
    frozen = workers.processes + [workers.processes[0].parent()] * with_launcher
    for process in frozen:
        process.suspend()
    batch = engine.batch(FILES, on_error="skip")
    assert_same(batch.numpy(), np.stack([reference(data) for data in FILES]))
    await_end(frozen)


def test_time_in_which_a_worker_could_not_run_is_not_the_files(open_engine, workers):
    engine = open_engine("cpu", pillow_threads=1, pillow_timeout=0.2)
    workers.signals = {FILES[0]: signal.SIGSTOP}
    with ThreadPoolExecutor() as threads:
        lease = threads.submit(engine.get, FILES[0])
        wait_until(lambda: workers.processes)
        time.sleep(0.5)
        workers.signals = {}
        with contextlib.suppress(psutil.NoSuchProcess):
            workers.processes[0].resume()
        assert_same(lease.result().numpy(), reference(FILES[0]))


def test_workers_that_keep_freezing_are_not_the_images_fault(open_engine, workers):
    workers.signals = {FILES[0]: signal.SIGSTOP}
    with pytest.raises(warmpix.ResourceError, match="stood still"):
        open_engine("cpu", pillow_timeout=0.2).batch(FILES[0], on_error="skip")


def test_a_worker_that_is_killed_is_not_the_images_fault(open_engine, workers):
    engine = open_engine("cpu", pillow_threads=1)
    workers.signals = {FILES[1]: signal.SIGKILL}
    with pytest.raises(warmpix.ResourceError, match="memory"):
        engine.batch(FILES, on_error="skip")
    assert engine.missing(map(warmpix.Key.of, FILES)) == [warmpix.Key.of(FILES[1])]


def test_a_file_whose_worker_is_killed_once_is_decoded_again(open_engine, workers):
    class Once(dict):
        __getitem__ = dict.pop

    workers.signals = Once({FILES[0]: signal.SIGKILL})
    assert_same(open_engine("cpu").get(FILES[0]).numpy(), reference(FILES[0]))
    assert len({process.pid for process in workers.processes}) == 2


@pytest.mark.parametrize(
    ("options", "rooms"),
    [
        ({"progressive": True, "subsampling": 0}, (20, 50)),
        ({"format": "WEBP"}, (20,)),  # which needs little more than its pixels, 26 MiB
        ({"format": "WEBP", "lossless": True}, (20, 50)),
        ({"format": "AVIF", "speed": 10}, (20, 50)),
    ],
)
def test_a_worker_without_memory_is_not_the_images_fault(open_engine, workers, options, rooms):
    engine, data = (
        open_engine("cpu", pillow_threads=1),
        save(Image.new("RGB", (3000, 3000)), **options),
    )
    engine.add(FILES[0])
    (worker,) = workers.processes
    for mebibytes in rooms:
        most = worker.memory_info().vms + (mebibytes << 20)
        worker.rlimit(psutil.RLIMIT_AS, (most, psutil.RLIM_INFINITY))
        with pytest.raises(warmpix.ResourceError, match="memory"):
            engine.batch(data, on_error="skip")


def test_a_python_without_memfd_create(open_engine, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    engine = open_engine("cpu")
    assert_same(engine.get(FILES[0]).numpy(), reference(FILES[0]))
    assert engine.encode(FILES[0]) == [save(Image.fromarray(reference(FILES[0])))]


@pytest.mark.parametrize("victim", ["worker", "launcher"])
def test_a_process_that_dies_while_idle_costs_nothing(open_engine, workers, victim):
    engine = open_engine("cpu", pillow_threads=1)
    engine.add(FILES[0])
    (worker,) = workers.processes
    killed = worker if victim == "worker" else worker.parent()
    killed.kill()
    await_end([worker, killed])
    assert_same(engine.get(FILES[1]).numpy(), reference(FILES[1]))


def test_workers_take_turns_past_max_pixels_in_flight(open_engine, monkeypatch):
    decode, inside, counts = Worker.ask, [], []

    def counted(worker, job, segment, admit):
        def admitted(pixels):
            admit(pixels)
            inside.append(worker)
            counts.append(len(inside))
            time.sleep(0.02)

        decoded = decode(worker, job, segment, admitted)
        inside.remove(worker)
        return decoded

    monkeypatch.setattr(Worker, "ask", counted)
    engine = open_engine("cpu", pillow_threads=8, max_pixels_in_flight=3 * 64 * 48)
    results = engine.add([*map(jpeg, range(12)), jpeg(0, 200, 200)])
    assert all(result.stored for result in results)
    assert max(counts) <= 2


def test_workers_end_with_their_engine(open_engine, workers):
    engine = open_engine("cpu")
    engine.add(FILES)
    engine.close()
    assert len(workers.processes) == len(FILES)
    await_end(workers.processes)


def test_none_outlives_its_parent_or_imports_its_main_module(tmp_path):
    (tmp_path / "main.py").write_text(PARENT)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, tmp_path / "main.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as parent:
        assert parent.stdout.readline() == b"imported\n"
        forked = psutil.Process(int(parent.stdout.readline()))
        ours = set(psutil.Process(parent.pid).children(recursive=True)) - {forked}
        assert len(ours) == 2
        for process in ours:
            if not process.children():
                process.suspend()  # as if it were stuck in a decoder
        parent.kill()
        parent.wait()
        try:
            await_end(ours)
        finally:
            forked.kill()


IN_A_FOLDER_THAT_GOES = """
import os, sys, warmpix
with warmpix.Engine("cpu", "1MiB") as engine:
    os.chdir(sys.argv[1])
    if sys.argv[2] == "after a decode":
        engine.get(b"P3 1 1 255 1 2 3")
    os.rmdir(sys.argv[1])
    print(engine.get(b"P3 1 1 255 4 5 6").numpy().tolist())
"""


@pytest.mark.parametrize("when", ["at once", "after a decode"])
def test_the_working_directory_may_be_deleted(tmp_path, when):
    (folder := tmp_path / "work").mkdir()
    command = [sys.executable, "-c", IN_A_FOLDER_THAT_GOES, folder, when]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "[[[4, 5, 6]]]\n"
