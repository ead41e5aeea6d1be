"""Runs `warmpix decode` on files in the working directory."""

import io
import os
import subprocess
import sys
import tarfile
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from tests.support.emulated import EmulatedDevice
from tests.support.server import ROOT
from warmpix.cli import main


def make(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)


def listing(folder):
    return sorted(str(p.relative_to(folder)) for p in Path(folder).rglob("*") if p.is_file())


def decode(*arguments, device="cpu"):
    scope = nullcontext()
    if device == "emulated":
        device = "cpu"
        scope = mock.patch("warmpix.engine.engine.open_device", return_value=EmulatedDevice())
    with scope:
        return main(["decode", "--device", device, "--cache-size", "8MiB", *arguments])


def start(*arguments):
    command = [sys.executable, "-m", "warmpix", "decode", "--device", "cpu", *arguments]
    command[:0] = "env", "--default-signal=HUP"  # the tests may be running under nohup
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)})


def shard(members, format=tarfile.PAX_FORMAT):
    """A tar of contents by name. A dict in their place has a TarInfo's attributes."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as tar:
        for name, given in members.items():
            info = tarfile.TarInfo(name)
            info.mtime, info.mode = 1234.5, 0o640
            if isinstance(given, dict):
                for attribute, value in given.items():
                    setattr(info, attribute, value)
                tar.addfile(info)
            else:
                info.size = len(given)
                tar.addfile(info, io.BytesIO(given))
    return file.getvalue()


def members_of(path):
    """Lists a tar's names with their contents, through links too, as tarfile reads them."""
    with tarfile.open(path) as tar:
        return [(one.name, None if one.isdir() else tar.extractfile(one).read()) for one in tar]
