"""Pins a release: `python -m tests.release.record COMMIT`. Needs torch and Ray."""

import argparse
import json
import tempfile
from pathlib import Path

from tests.release import snapshot
from tests.release.install import find_commit, install, run_beside


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="a commit or a tag")
    commit = find_commit(parser.parse_args().commit)
    with tempfile.TemporaryDirectory() as folder:
        install(commit, folder)
        snapshot.save(commit, json.loads(run_beside(Path(folder), "tests.release.describe")))


if __name__ == "__main__":
    main()
