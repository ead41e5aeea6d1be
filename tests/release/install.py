"""Puts a released warmpix in a folder, where it runs in place of today's."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.server import ROOT


class UnavailableError(Exception):
    pass


def _run(purpose, *command):
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    except OSError as error:
        raise UnavailableError(f"cannot {purpose}: {error}") from None
    except subprocess.CalledProcessError as error:
        raise UnavailableError(f"cannot {purpose}: {error.stderr.strip()[-1000:]}") from None


def find_commit(name):
    purpose = f"find commit {name} in the git history"
    return _run(purpose, "git", "rev-parse", "--verify", f"{name}^{{commit}}").strip()


def install(commit, folder):
    """Without its dependencies, for which today's stand in."""
    with tempfile.TemporaryDirectory() as scratch:
        archive = Path(scratch, "release.tar.gz")
        options = ["--prefix", "release/", "--output", archive]
        _run("export the release", "git", "archive", *options, find_commit(commit))
        options = ["--quiet", "--no-deps", "--retries", "1", "--target", folder]
        _run("install the release", sys.executable, "-m", "pip", "install", *options, archive)


def run_beside(folder, module, *arguments):
    """Runs one of today's test modules on the warmpix in `folder`, and returns what it printed.

    Servers that it starts are of that warmpix too.
    """
    if not (folder / "tests").exists():
        (folder / "tests").symlink_to(ROOT / "tests")
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    return done.stdout


def check_origin():
    """For a module that `run_beside` started: none of today's warmpix has been imported."""
    expected = Path("warmpix").resolve()
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "warmpix":
            assert Path(module.__file__).resolve().is_relative_to(expected), module
