"""A path gives its file as it is now, on any file system, and a good file does not fail."""

import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import warmpix
from tests.support.images import assert_same, jpeg, picture, reference, save
from tests.support.server import ROOT, Server
from warmpix.device import files

KERNEL_SOURCE = """
import sys
if sys.argv[1] == "python":
    sys.modules["warmpix.native._helper"] = None
import os, pathlib, time, warmpix
from tests.support.images import picture, reference, save

for name in ("whole-seconds", "cached", "interrupted"):
    os.mkdir(folder := f"{sys.argv[2]}/{name}")
    path = pathlib.Path(folder, "a.bmp")
    with warmpix.Engine("cpu", "1MiB") as engine, warmpix.Client(sys.argv[3]) as client:
        for store in (engine, client):
            right = 0
            for seed in range(4):
                path.write_bytes(data := save(picture(seed), "BMP"))  # all of one size
                time.sleep(0.03)
                got = store.batch(path, on_error="skip").numpy()
                right += got.tobytes() == reference(data).tobytes()
            print(name, right)
    if name == "whole-seconds":
        assert path.stat().st_ctime_ns % 10**9 == 0
    if name == "cached":
        path.unlink()
        assert path.exists()
"""


@pytest.fixture(scope="module")
def server():
    with Server("--device", "cpu") as running:
        yield running


@pytest.mark.parametrize("form", ["native", "python"])
def test_other_file_systems(server, tmp_path, form):
    library, source = tmp_path / "file_systems.so", ROOT / "tests/support/file_systems.c"
    subprocess.run(
        [os.environ.get("CC", "cc"), "-shared", "-fPIC", source, "-o", library], check=True
    )
    done = subprocess.run(
        [sys.executable, "-c", KERNEL_SOURCE, form, tmp_path, server.url],
        cwd=ROOT,
        env=os.environ | {"LD_PRELOAD": str(library)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    names = "whole-seconds", "cached", "interrupted"
    assert done.stdout.splitlines() == [f"{name} 4" for name in names for _ in range(2)]


def test_only_a_signature_well_in_the_past_is_trusted():
    second, now = 10**9, 1_700_000_000 * 10**9 + 500_000_000
    fine = [now - second, now - 1000, now + second]
    whole = [(now // second + offset) * second for offset in (-3600, -2, 3600)]
    statuses = np.zeros((6, files.STATUS_WORDS), np.int64)
    statuses[:, files.CTIME] = fine + whole
    assert files.are_settled(statuses, now).tolist() == [True, False, False] * 2


@pytest.fixture
def after_stat(monkeypatch):
    """Gives a list of functions, of which one is called after each stat."""
    stat, steps = files.stat_paths, []

    def stat_and_step(*args):
        found = stat(*args)
        found[1].synchronize()
        if steps:
            steps.pop(0)()
        return found

    monkeypatch.setattr(files, "stat_paths", stat_and_step)
    return steps


def replacing(path, data):
    def replace():
        path.with_suffix(".new").write_bytes(data)
        path.with_suffix(".new").replace(path)

    return replace


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP"])
def test_a_file_that_is_replaced_during_a_call_is_read_again(store, tmp_path, after_stat, kind):
    old, new, other = (save(picture(seed), kind) for seed in range(3))
    (path := tmp_path / "a").write_bytes(old)
    after_stat.append(replacing(path, new))
    assert_same(store.batch([path, other]).numpy(), np.stack([reference(new), reference(other)]))


def test_a_file_that_keeps_changing_fails_alone(store, tmp_path, after_stat):
    (path := tmp_path / "a").write_bytes(jpeg(0))
    after_stat += [replacing(path, jpeg(0) + bytes(n + 1)) for n in range(50)]
    changing, other = store.add([path, jpeg(1)])
    assert "changed while it was being read" in str(changing.error)
    assert other.error is None


def test_a_cached_file_that_is_deleted_is_not_served(store, tmp_path):
    (path := tmp_path / "a").write_bytes(jpeg(0))
    time.sleep(0.03)
    store.add(path)
    path.unlink()
    assert isinstance(store.add(path)[0].error, warmpix.UnreadablePathError)


def test_what_is_no_regular_file_is_named_and_not_waited_for(open_engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    with socket.socket(socket.AF_UNIX) as bound:
        bound.bind("socket")
        results = open_engine("cpu").add(["pipe", "socket", ".", os.devnull])
    assert ["not a regular file" in str(result.error) for result in results] == [True] * 4


def test_a_file_that_a_file_server_has_lent_out_is_waited_for(open_engine, tmp_path):
    (path := tmp_path / "a").write_bytes(jpeg(0))
    program = (
        "import fcntl, signal, sys\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])\n"
        "fcntl.fcntl(file := open(sys.argv[1], 'r+b'), fcntl.F_SETLEASE, fcntl.F_WRLCK)\n"
        "print(flush=True)\n"
        "signal.sigtimedwait([signal.SIGIO], 30)"
    )
    with subprocess.Popen([sys.executable, "-c", program, path], stdout=subprocess.PIPE) as server:
        if not server.stdout.readline():
            pytest.skip("this file system has no leases")
        assert_same(open_engine("cpu").get(path).numpy(), reference(jpeg(0)))
