"""Files that appear whole or not at all."""

import errno
import os
import resource
import shutil
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from tests.support.converting import make
from warmpix.core import drafts
from warmpix.core.threads import ThreadPool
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


def test_a_writer_of_many_files_leaves_a_draft_that_another_has_taken_over():
    data, errors = bytes(32 << 20), np.zeros(1, np.int64)

    def take_over(n):
        """Tells whether it came in time. Without its target's folder, the draft has a name."""
        os.makedirs(f"{n}/drafts")
        os.chdir(str(n))
        make({"others/a": b"half"})
        writing = pool.submit(drafts.publish_files, ["late/a"], ["drafts/a"], [data], errors)
        with suppress(FileNotFoundError):
            while not (writing.done() or any(map(os.path.getsize, Path("drafts").iterdir()))):
                pass
        os.rename("drafts", "former")  # removing the file would wait for the write
        os.rename("others", "drafts")
        os.mkdir("late")
        with suppress(FileNotFoundError):
            if os.path.getsize("former/a") < len(data):
                return True
        writing.result()
        shutil.rmtree(".", ignore_errors=True)
        os.chdir("..")
        return False

    with ThreadPool("writer", 1) as pool:
        assert any(map(take_over, range(200)))
    assert (errors[0], os.listdir("late")) == (errno.EBUSY, [])
    assert Path("drafts/a").read_bytes() == b"half"


def test_a_draft_that_is_not_published_leaves_its_target():
    Path("a").write_bytes(b"before")
    with drafts.Draft("a") as draft:
        draft.file.write(bytes(100_000))
    assert (os.listdir(), Path("a").read_bytes()) == (["a"], b"before")
