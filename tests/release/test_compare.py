"""The comparison notices what would break a user, and lets additions pass."""

import pytest

import warmpix
from tests.release import snapshot
from tests.release.compare import breaks
from tests.release.describe import describe
from tests.release.describe.objects import describe_signature

RELEASED = snapshot.load()["surface"]


def _released(source, size=1, *, exif=True):
    pass


@pytest.mark.parametrize(
    ("today", "expected"),
    [
        (lambda source, size=1, more=0, *, first=0, exif=True: 0, []),
        (lambda source=None, size=1, *, exif=True: 0, []),
        (lambda source, size=1: 0, ["f: 'exif' is gone"]),
        (lambda file, size=1, *, exif=True: 0, ["f: 'source' is gone", "'file' is new and req"]),
        (lambda source, size=2, *, exif=True: 0, ["f > size > default: was '1', is '2'"]),
        (lambda source, size, *, exif=True: 0, ["size: is now required", "'default' is gone"]),
        (lambda source, size=1, *, exif=True, more: 0, ["f: 'more' is new and required"]),
        (lambda source, more=0, size=1, *, exif=True: 0, ["f > size > position: was 1, is 2"]),
        (lambda source, *, size=1, exif=True: 0, ["size > kind: was", "'position' is gone"]),
    ],
)
def test_signatures(today, expected):
    found = list(breaks(describe_signature(_released), describe_signature(today), "f"))
    assert len(found) == len(expected), found
    assert all(words in line for words, line in zip(expected, found, strict=True)), found


@pytest.mark.parametrize(
    ("released", "today", "count"),
    [(["a", "b"], ["c", "b", "a"], 0), (["a", "b"], ["a"], 1), ({}, "str", 1), (0, False, 1)],
)
def test_lists_and_values(released, today, count):
    assert len(list(breaks(released, today))) == count


def test_changes_to_the_real_library_are_noticed(monkeypatch):
    monkeypatch.delattr(warmpix, "StalledError")
    monkeypatch.setattr(warmpix.NotCachedError, "status", 410)
    monkeypatch.setitem(warmpix.Client.add.__kwdefaults__, "exif", False)
    assert set(breaks(RELEASED["library"], describe("library"))) >= {
        "warmpix: 'StalledError' is gone",
        "warmpix > NotCachedError > status: was 404, is 410",
        "warmpix > Client > members > add > method > exif > default: was 'True', is 'False'",
    }
