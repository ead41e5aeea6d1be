"""The record of the release: its commit, and each part of its public surface."""

import json
from pathlib import Path

FILE = Path(__file__).with_name("snapshot.json")


def load():
    return json.loads(FILE.read_text())


def save(commit, surface):
    FILE.write_text(json.dumps({"commit": commit, "surface": surface}, indent=1) + "\n")
