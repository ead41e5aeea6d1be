"""`warmpix decode` on tar shards."""

import gzip
import io
import json
import os
import random
import resource
import signal
import subprocess
import tarfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from tests.support.converting import decode, listing, make, members_of, shard, start
from tests.support.images import assert_same, jpeg, picture, reference, reference_image, save
from tests.support.waiting import wait_until
from warmpix.errors import OutOfMemoryError
from warmpix.sources.tar import BadShardError, TarReader

GOOD = shard({"0.jpg": jpeg(0), "0.cls": b"7", "1.jpg": jpeg(1), "1.cls": b"8"})
TO_JPEG = "-o", "out", "--format", "jpeg", "--failures", "failed.jsonl"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def again(data):
    return save(reference_image(data), quality=95)


def failures():
    lines = map(json.loads, Path("failed.jsonl").read_text().splitlines())
    return sorted((line["source"], line["member"] or "", line["code"]) for line in lines)


def test_images_are_converted_and_other_members_kept_in_order(device, capsys):
    members, expected = {}, []
    for n in range(40):
        image = save(picture(n, 24, 16), "PNG" if n % 8 else "JPEG") if n != 17 else b"junk"
        members |= {f"{n}.left.PNG": image, f"{n}.json": b"%d" % n * n}
        expected += [(f"{n}.left.jpg", again(image))] if n != 17 else []
        expected.append((f"{n}.json", members[f"{n}.json"]))
    make({"in/a/0.tar": shard(members), "in/1.tgz": gzip.compress(GOOD), "in/0.parquet": b"x"})
    assert decode("in", *TO_JPEG, device=device) == 1
    assert listing("out") == ["1.tar", "a/0.tar"]
    assert members_of("out/a/0.tar") == expected
    assert members_of("out/1.tar")[2:] == [("1.jpg", again(jpeg(1))), ("1.cls", b"8")]
    assert failures() == [("in/a/0.tar", "17.left.PNG", "not_an_image")]
    errors = capsys.readouterr().err
    assert "failed: 'in/a/0.tar', member '17.left.PNG': not an image" in errors
    assert "41 converted, 1 failed" in errors


def test_arrays_in_a_named_shard(device, monkeypatch):
    monkeypatch.setattr("warmpix.cli.convert.outputs._PORTION_BYTES", 1)
    make({"a.tar": GOOD})
    assert decode("a.tar", "-o", "b.tar", device=device) == 0
    made = dict(members_of("b.tar"))
    assert list(made) == ["0.npy", "0.cls", "1.npy", "1.cls"]
    assert_same(np.load(io.BytesIO(made["1.npy"])), reference(jpeg(1)))


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_every_kind_of_header(format):
    png, video = save(picture(0), "PNG"), random.Random(0).randbytes(9_000_001)
    stems = "d" * 120 + "/long", "é 猫", os.fsdecode(b"\xff"), "x" * 96, "./dot"
    members = {"d": {"type": tarfile.DIRTYPE}, "._a.png": b"fork", "empty": b"", "v.mp4": video}
    expected = [("d", None), *list(members.items())[1:]]
    for stem in stems:
        members |= {f"{stem}.png": png, f"{stem}.txt": b"words"}
        expected += (f"{stem}.jpg", again(png)), (f"{stem}.txt", b"words")
    for name, kind in ("hard", tarfile.LNKTYPE), ("soft", tarfile.SYMTYPE):
        members[f"{name}.png"] = {"type": kind, "linkname": "é 猫.png"}
        expected.append((f"{name}.jpg", again(png)))
    make({"a.tar": shard(members, format) + GOOD})  # as cat joins them
    assert decode("a.tar", *TO_JPEG) == 0
    assert members_of("out/a.tar")[:-4] == expected
    with tarfile.open("out/a.tar") as tar:
        assert {(int(one.mtime), one.mode) for one in tar} == {(1234, 0o640)}
    listed = subprocess.run(["tar", "tf", "out/a.tar"], capture_output=True, check=True)
    assert len(listed.stdout.splitlines()) == len(expected) + 4


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_no_member_leads_outside(format, tmp_path):
    unsafe = {
        "../up.jpg": jpeg(0),
        "a/../../up.txt": b"x",
        "..\\up.txt": b"x",
        "d" * 120 + "/../../up.txt": b"x",
        "root": {"type": tarfile.SYMTYPE, "linkname": str(tmp_path)},
        "above": {"type": tarfile.SYMTYPE, "linkname": ".."},
        "hard": {"type": tarfile.LNKTYPE, "linkname": "../a.tar"},
        "pipe": {"type": tarfile.FIFOTYPE},
    }
    safe = {"/rooted.jpg": jpeg(0), "//rooted.txt": b"x", "a..b": b"y"}
    make({"a.tar": shard(unsafe | safe, format)})
    assert decode("a.tar", *TO_JPEG) == 1
    assert failures() == sorted(("a.tar", name, "unsafe_member") for name in unsafe)
    assert [name for name, _ in members_of("out/a.tar")] == ["rooted.jpg", "rooted.txt", "a..b"]
    assert listing(".") == ["a.tar", "failed.jsonl", "out/a.tar"]


def soft(target):
    return {"type": tarfile.SYMTYPE, "linkname": target}


def hard(target):
    return {"type": tarfile.LNKTYPE, "linkname": target}


def unpacked():
    """What GNU tar makes of the copy: the contents of its files, and of those that it links to."""
    os.mkdir("tree")
    subprocess.run(["tar", "xf", "out/a.tar", "-C", "tree"], check=True)
    assert all(path.exists() for path in Path("tree").rglob("*"))
    return {name: Path("tree", name).read_bytes() for name in listing("tree")}


def test_links_keep_their_places_and_what_they_lead_to():
    png, video = save(picture(0), "PNG"), random.Random(0).randbytes(2_500_000)
    new = again(png)
    members = {  # each with its new name, and what is read there
        "train/early.png": (soft("../all/a.png"), "train/early.jpg", new),
        "v.mp4": (video, "v.mp4", video),
        "latest": (soft("train/early.png"), "latest", new),
        "/all/a.png": (png, "all/a.jpg", new),
        "all/hard.png": (hard("/all/a.png"), "all/hard.jpg", new),
        "all/cover": (hard("all/a.png"), "all/cover", new),
        "all/detour.png": (soft("../train/../all/./a.png"), "all/detour.jpg", new),
        "all/twin.png": (hard("train/early.png"), "all/twin.jpg", new),
        "train/all.png": (soft("../all"), "train/all.png", None),
        "through.png": (soft("train/all.png/a.png"), "through.jpg", new),
        "blob": (png, "blob", png),
        "kept.png": (soft("blob"), "kept.png", png),
        "chain.png": (soft("kept.png"), "chain.png", png),
        "set.png/a.txt": (b"x", "set.png/a.txt", b"x"),
        "set": (soft("set.png"), "set", None),
    }
    make({"a.tar": shard({name: given for name, (given, _, _) in members.items()})})
    assert decode("a.tar", *TO_JPEG) == 0
    with tarfile.open("out/a.tar") as tar:
        assert tar.getnames() == [name for _, name, _ in members.values()]
    assert unpacked() == {name: data for _, name, data in members.values() if data}


def test_no_link_is_left_without_its_image_or_with_another():
    links = {
        "early.png": soft("bad.png"),
        "chain": soft("early.png"),
        "through.png": soft("here/bad.png"),
        "other.png": soft("a.png"),
        "b.jpg": soft("b.png"),
        "second": soft("b.jpg"),
        "hard.png": hard("bad.png"),
    }
    files = {"/bad.png": b"junk", "./a.jpg": jpeg(0), "a.png": jpeg(1), "b.png": jpeg(2)}
    make({"a.tar": shard(links | files | {"here": soft(".")})})
    assert decode("a.tar", *TO_JPEG) == 1
    assert unpacked() == {"a.jpg": again(jpeg(0)), "b.jpg": again(jpeg(2))}
    assert [member for _, member, _ in failures()] == sorted([*links, "/bad.png", "a.png"])


def test_links_do_not_add_up_to_a_way_out():
    unsafe = {
        "a/far": soft("../../x"),
        "back": soft("../tree/a"),
        "through": soft("a/top/.."),
        "cased": soft("A/TOP/.."),
        "a/top/below": soft(".."),
        "moved": hard("a/top"),
        "hidden": hard("a/top/a/top"),
        "stripped": hard("q/z/../a/top"),
        "renamed": soft("a/l.jpg/.."),
        "becomes": hard("a/l.gif"),
        "a/slash/": soft("../.."),
        "a/windows": soft("..\\..\\x"),
    }
    safe = {"a/top": soft(".."), "a/l.png": soft("../x.png"), "loop": soft("loop/loop")}
    make({"a.tar": shard(unsafe | safe)})
    assert decode("a.tar", *TO_JPEG) == 1
    assert failures() == sorted(("a.tar", name, "unsafe_member") for name in unsafe)


def test_extended_records_stay_with_every_kind_of_member():
    records = {"SCHILY.xattr.user.label": "cat", "mtime": "1.25"}
    kinds = {"d": tarfile.DIRTYPE, "a.txt": tarfile.REGTYPE, "link": tarfile.SYMTYPE}
    members = {name: {"type": kind, "pax_headers": records} for name, kind in kinds.items()}
    make({"a.tar": shard(members)})
    assert decode("a.tar", *TO_JPEG) == 0
    with tarfile.open("out/a.tar") as tar:
        assert [one.pax_headers for one in tar] == [records] * 3


@pytest.mark.parametrize("format", ["jpeg", "npy"])
def test_a_shortage_of_memory_costs_a_shard_no_image(format, monkeypatch):
    make({"a.tar": GOOD})
    flags = "a.tar", *TO_JPEG, "--format", format, "--resume"
    with monkeypatch.context() as patch:
        patch.setattr("warmpix.cache.cache.Cache.writing", Mock(side_effect=OutOfMemoryError("x")))
        assert decode(*flags) == 1
    assert (listing("out"), failures()) == ([], [("a.tar", "", "out_of_memory")])
    assert decode(*flags) == 0
    assert len(members_of("out/a.tar")) == 4


def test_members_that_fail_alone():
    link = {"type": tarfile.LNKTYPE, "linkname": "empty.jpg"}
    members = {"a.jpg": jpeg(0), "a.png": jpeg(1), "empty.jpg": b"", "link.jpg": link}
    make({"a.tar": shard(members | {"large.jpg": bytes(20_001), "z.txt": bytes(20_001)})})
    assert decode("a.tar", *TO_JPEG, "--max-file-size", "20000") == 1
    assert members_of("out/a.tar") == [("a.jpg", again(jpeg(0))), ("z.txt", bytes(20_001))]
    codes = {member: code for _, member, code in failures()}
    assert codes == {
        "a.png": "not_written",
        "empty.jpg": "empty",
        "large.jpg": "too_large",
        "link.jpg": "not_written",
    }


def test_a_bad_shard_gives_no_output_and_costs_no_other(capsys):
    second = tarfile.open(fileobj=io.BytesIO(GOOD)).getmembers()[2].offset  # noqa: SIM115
    bad = {
        "between.tar": (GOOD[:second], "is truncated"),
        "within.tar": (GOOD[: second + 2000], "is truncated"),
        "header.tar": (GOOD[:second] + b"?" + GOOD[second + 1 :], "is damaged"),
        "empty.tar": (b"", "not a tar"),
        "page.tar": (b"<html>" * 200, "not a tar"),
        "zipped.tar.gz": (gzip.compress(GOOD)[:-9], "cut or damaged"),
    }
    make({name: data for name, (data, _) in bad.items()} | {"good.tar": GOOD})
    assert decode(*bad, "gone.tar", "good.tar", *TO_JPEG) == 1
    assert listing("out") == ["good.tar"]
    lines = capsys.readouterr().err.splitlines()
    for line, (name, (_, words)) in zip(lines, bad.items(), strict=False):
        assert line.startswith(f"failed: {name!r}: ")
        assert words in line
    assert lines[-1].startswith("2 converted, 7 failed")


def test_damaged_headers_give_a_named_error():
    draw, refused = random.Random(0), 0
    whole = shard({"é.txt": b"x", "l" * 120: {"type": tarfile.SYMTYPE, "linkname": "k" * 120}})
    for _ in range(1000):
        data = bytearray(whole[:4608])
        at = draw.choice([0, 512, 1024, 2048, 2560, 3072]) + draw.randrange(draw.choice([40, 400]))
        data[at] = draw.choice(b"\0\x80\xff-019 =LKSgx")
        if (first := at - at % 512) not in (512, 2560):  # a header: mend its checksum
            data[first + 148 : first + 156] = b" " * 8
            data[first + 148 : first + 155] = b"%06o\0" % sum(data[first : first + 512])
        make({"a.tar": data})
        try:
            for member in (reader := TarReader("a.tar")):
                member.header_as(f"{member.name}é", 0, member.link)
        except BadShardError:
            refused += 1
        reader.close()
    assert 20 < refused < 980


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "it is an input"),
        (["-o", "b.png"], "cannot become"),
        (["-o", "b.tgz"], "shards are written as .tar"),
        (["-o", "out", "--format", "raw"], "use npy"),
        (["-o", "a.tar/out"], "Not a directory"),
    ],
)
def test_refusals(flags, words, capsys):
    make({"a.tar": GOOD})
    assert decode("a.tar", *flags) == 1
    assert words in capsys.readouterr().err
    assert (listing("."), Path("a.tar").read_bytes()) == (["a.tar"], GOOD)


def test_a_folder_of_images_keeps_its_archives_out(capsys):
    make({"in/a.jpg": jpeg(0), "in/backup.tar": GOOD})
    assert decode("in", "-o", "out") == 0
    assert listing("out") == ["a.npy"]
    assert "1 tar beside images" in capsys.readouterr().err


def test_a_shard_that_cannot_be_written_whole_is_not_there():
    make({"a.tar": shard({f"{n}.txt": bytes(1 << 20) for n in range(12)}), "b.tar": GOOD})
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5 << 20, before[1]))
    try:
        assert decode("a.tar", "b.tar", *TO_JPEG) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (listing("out"), failures()) == (["b.tar"], [("a.tar", "", "not_written")])


def test_a_killed_job_is_resumed_and_loses_no_failure(capsys):
    first = shard({"good.jpg": jpeg(0), "bad.jpg": b"junk"})
    second = shard({"worse.jpg": b"junk"} | {f"{n}.txt": bytes(1 << 20) for n in range(12)})
    make({"a.tar": first})
    os.mkfifo("b.tar")  # so that the job stops in the middle of it
    with start("a.tar", "b.tar", *TO_JPEG) as process, open("b.tar", "wb") as pipe:
        pipe.write(second[: 11 << 20])
        opened = Path(f"/proc/{process.pid}/fd")
        wait_until(lambda: listing("out").count("a.tar") and has_draft(opened))
        process.send_signal(signal.SIGKILL)
    assert "b.tar" not in listing("out")
    os.unlink("b.tar")
    make({"b.tar": second})
    finished = os.stat("out/a.tar")
    with open("failed.jsonl", "a") as file:
        file.write('{"source": "b.tar", "member": "x.jpg", "code": "", "detail": ""}\n{"sour')
    assert decode("./a.tar", "b.tar", *TO_JPEG, "--resume") == 1
    assert (listing("out"), os.stat("out/a.tar")) == (["a.tar", "b.tar"], finished)
    assert len(members_of("out/b.tar")) == 12
    assert [member for _, member, _ in failures()] == ["bad.jpg", "worse.jpg"]
    assert "1 failed, 1 output(s) kept, 1 earlier failure(s)" in capsys.readouterr().err


def has_draft(descriptors):
    with suppress(FileNotFoundError):
        return any(
            "/out/" in os.readlink(one) and one.stat().st_size > 1 << 20
            for one in descriptors.iterdir()
        )
