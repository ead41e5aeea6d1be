"""Files that appear whole or not at all."""

import errno
import os
import resource
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import pytest

from warmpix.core import drafts
from warmpix.native import REFERENCES


@pytest.fixture(params=["native", "reference", "named", "no links"], autouse=True)
def way(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if request.param != "native":
        monkeypatch.setattr(drafts, "publish_files", REFERENCES["publish_files"])
    if request.param == "named":  # as on NFS: opening the folder fails
        monkeypatch.setattr(drafts, "_UNNAMED", os.O_DIRECTORY | os.O_RDWR)
    if request.param == "no links":
        monkeypatch.setattr(os, "link", Mock(side_effect=OSError(errno.EXDEV, "refused")))


def test_files_are_made_and_replaced_and_fail_alone():
    long = "é" * 127
    Path("old").write_bytes(b"before")
    Path(drafts.draft_path("new")).write_bytes(b"what a killed process left")
    os.mkdir("folder")
    targets = ["new", "old", "a/b/c", long, "folder", "old/below", long + "xx", "large"]
    files = [name.encode() for name in targets[:-1]] + [bytes(5 << 20)]
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, before[1]))
    try:
        failed = drafts.write_files(targets, files)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    numbers = {place: error.errno for place, error in failed.items()}
    assert numbers == {4: errno.EISDIR, 5: errno.ENOTDIR, 6: errno.ENAMETOOLONG, 7: errno.EFBIG}
    assert sorted(os.listdir()) == ["a", "folder", "new", "old", long]
    assert [Path(target).read_text() for target in targets[:4]] == targets[:4]
    Path("usual").touch()
    assert os.stat("new").st_mode == os.stat("usual").st_mode


def test_one_writer_never_publishes_what_another_has_half_written():
    with drafts.Draft("a") as first, drafts.Draft("a") as second:
        first.file.write(b"first")
        with suppress(OSError):
            first.publish()
        assert not os.path.exists("a") or Path("a").read_bytes() == b"first"
        first.close()
        second.file.write(b"second")
        second.publish()
    assert (os.listdir(), Path("a").read_bytes()) == (["a"], b"second")


def test_a_draft_that_is_not_published_leaves_its_target():
    Path("a").write_bytes(b"before")
    with drafts.Draft("a") as draft:
        draft.file.write(bytes(100_000))
    assert (os.listdir(), Path("a").read_bytes()) == (["a"], b"before")
