"""Commands whose standard streams cannot be written."""

import os
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import pytest

import warmpix
from tests.support.converting import decode, listing, make
from tests.support.images import jpeg
from tests.support.server import ROOT
from warmpix.cli import main

RAW = "decode", "--device", "cpu", "--cache-size", "8MiB", "--format", "raw", "in"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make({"in/a.jpg": jpeg(0)})


@contextmanager
def broken(name, reason, buffering=-1):
    """Closing the stream raises if it holds what it could not write, as Python's exit does."""
    if reason == "Broken pipe":
        reader, file = os.pipe()
        os.close(reader)
    else:
        file = "/dev/full"
    with open(file, "w", buffering) as stream, mock.patch.object(sys, name, stream):
        yield


@pytest.mark.parametrize(("reason", "buffering"), [("No space left", -1), ("Broken pipe", 1)])
@pytest.mark.parametrize(
    "words",
    [RAW, ["--version"], ["decode", "-h"], ["doctor"], ["preset", "a"], ["warm", "in"]],
    ids=lambda words: " ".join(words[:2]),
)
def test_lost_output_is_a_clear_error(words, reason, buffering, capsys, monkeypatch):
    monkeypatch.setattr("warmpix.cli.presets._from_timm", lambda _: warmpix.Transform(resize=8))
    monkeypatch.setattr(warmpix, "Client", lambda _: warmpix.Engine("cpu", "8MiB"))
    with broken("stdout", reason, buffering):
        assert main(words) == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith(f"warmpix: cannot write to standard output: {reason}")


def test_nothing_more_is_reported_at_exit():
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": ""}
    command = sys.executable, "-m", "warmpix", *RAW
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, env=environment)
    assert done.stderr == b"warmpix: cannot write to standard output: No space left on device\n"
    assert done.returncode == 1


@pytest.mark.parametrize("reason", ["No space left", "Broken pipe"])
@pytest.mark.parametrize(("name", "status"), [("0.txt", 0), ("0.jpg", 1), ("b.tar", 0)])
def test_lost_messages_do_not_stop_a_job(reason, name, status):
    make({f"in/{name}": b"junk"})
    with broken("stderr", reason, 1):
        assert decode("in", "-o", "out", "--failures", "failed") == status
    assert (listing("out"), bool(os.path.getsize("failed"))) == (["a.npy"], bool(status))
