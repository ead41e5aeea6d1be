"""`warmpix decode`."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import warmpix
from tests.support.converting import decode, listing, make, start
from tests.support.images import (
    assert_same,
    assert_same_bytes,
    exif_with,
    jpeg,
    picture,
    reference,
    reference_image,
    save,
)
from tests.support.masks import opened, png_in, unchanged, values_of
from tests.support.pipeline import transformed
from tests.support.waiting import wait_until
from warmpix.cli.convert import outputs

TURNED = jpeg(1, 50, 30, exif=exif_with(6))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_tree_is_mirrored_and_bad_files_are_named(device, capsys):
    good = {"in/a.b.JPG": TURNED, "in/d/é 猫.png": save(picture(2), "PNG"), "lone": jpeg(3)}
    make(good | {"in/cut.jpg": TURNED[:700], "in/notes.txt": b"x", "none/notes.txt": b"x"})
    assert decode("in", "lone", "lone", "gone.jpg", "none", "-o", "out", device=device) == 1
    assert listing("out") == ["a.b.npy", "d/é 猫.npy", "lone.npy"]
    for name, data in zip(listing("out"), good.values(), strict=True):
        assert_same(np.load(f"out/{name}"), reference(data))
    errors = capsys.readouterr().err
    assert "'in/cut.jpg': the JPEG is truncated" in errors
    assert "'gone.jpg': No such file" in errors
    assert "'none' holds no" in errors
    assert "passed over 2 file(s): 2 .txt" in errors
    assert "3 converted, 3 failed" in errors


def test_formats_and_transforms(capsysbinary):
    odd = os.fsdecode(b"\xff.jpg")
    make({"a.jpg": TURNED, odd: TURNED})
    assert decode("a.jpg", "--resize=20", "--crop=12,16", "--filter=BICUBIC ", "-o=x/b.png") == 0
    spec = warmpix.Transform(resize=20, crop=(12, 16), filter="bicubic")
    assert_same(np.asarray(Image.open("x/b.png")), transformed(TURNED, spec))
    assert decode(odd, "--format", "raw", "--no-exif") == 0
    raw = Path(odd).with_suffix(".raw").read_bytes()
    assert_same_bytes(raw, reference(TURNED, exif=False).tobytes())
    assert capsysbinary.readouterr().out == b"30,50,3\t\xff.raw\n"


@pytest.mark.parametrize("output", ["in", "link", "hard"])
def test_inputs_are_never_overwritten(output, capsys):
    original = save(picture(2), "PNG")
    make({"in/a.jpg": TURNED, "in/a.png": original, "in/b.jpg": TURNED})
    os.symlink("in", "link")
    os.mkdir("hard")
    os.link("in/a.png", "hard/a.png")
    assert decode("in", "-o", output, "--format", "png") == 1
    assert Path("in/a.png").read_bytes() == original
    assert capsys.readouterr().err.count("it is an input") == 2
    assert_same(np.asarray(Image.open(f"{output}/b.png")), reference(TURNED))


def test_the_first_of_two_inputs_keeps_an_output_and_old_outputs_are_replaced(capsys):
    make({"x/a.jpg": TURNED, "y/a.jpeg": jpeg(2), "out/a.npy": b"stale"})
    assert decode("x", "y", "-o", "out") == 1
    assert listing("out") == ["a.npy"]
    assert_same(np.load("out/a.npy"), reference(TURNED))
    expected = "'y/a.jpeg': cannot write 'out/a.npy': it is the output of 'x/a.jpg'"
    assert expected in capsys.readouterr().err


def test_an_input_that_fails_keeps_its_output_for_a_resumed_job(capsys):
    make({"x/a.jpg": b"junk", "y/a.jpg": jpeg(2)})
    assert decode("x", "y", "-o", "out") == 1
    assert "'y/a.jpg': cannot write 'out/a.npy': it is kept for 'x/" in capsys.readouterr().err
    make({"x/a.jpg": TURNED})
    assert decode("x", "y", "-o", "out", "--resume") == 1
    assert_same(np.load("out/a.npy"), reference(TURNED))


def test_two_names_for_one_output(capsys):
    make({"in/a/x.jpg": TURNED, "in/b/x.jpg": jpeg(2), "in/b/X.jpg": jpeg(3), "out/a/y": b"y"})
    os.symlink("a", "out/b")
    for flags in [], ["--resume"]:
        assert decode("in", "-o", "out", *flags) == 1
        assert listing("out/a") == ["X.npy", "x.npy", "y"]
        assert_same(np.load("out/a/x.npy"), reference(TURNED))
        assert "'out/b/x.npy': it is the output of 'in/a/x.jpg'" in capsys.readouterr().err


@pytest.mark.parametrize("cache_size", ["0", "30000"])
def test_more_images_than_a_portion_or_the_cache_holds(device, cache_size, monkeypatch):
    monkeypatch.setattr(outputs, "_PORTION_BYTES", 20_000)
    make({f"in/{n}.jpg": jpeg(n) for n in range(24)} | {"in/11b.jpg": b"junk"})
    flags = "--cache-size", cache_size, "--pillow-threads", "1"
    assert decode("in", "-o", "out", *flags, device=device) == 1
    for n in range(24):
        assert_same(np.load(f"out/{n}.npy"), reference(jpeg(n)))


def test_fit_only_shrinks_and_a_bad_file_takes_no_others_place(device):
    files = {f"in/{n}.jpg": jpeg(n, 20 + 5 * n, 30) for n in range(12)}
    make(files | {"in/0b.jpg": b"junk", "in/2b.jpg": b""})
    flags = "--fit", "40", "--format", "jpeg", "--pillow-threads", "1"
    assert decode("in", "-o", "out", *flags, device=device) == 1
    assert len(listing("out")) == len(files)
    for name, data in files.items():
        image = reference_image(data)
        image.thumbnail((40, 40), Image.Resampling.BILINEAR, reducing_gap=None)
        assert_same_bytes(Path("out", Path(name).name).read_bytes(), save(image, quality=95))


@pytest.mark.parametrize("limit", ["--max-work=1000000", "--max-output-size=40000"])
def test_limits_hold_for_each_file_and_not_for_a_step(limit):
    make({f"in/{n}.jpg": jpeg(n, 10, 10) for n in range(32)})
    flags = "--resize", "100", "--format", "jpeg", "--pillow-threads", "1"
    assert decode("in", "-o", "out", *flags, limit) == 0


def test_a_file_is_not_tried_again_for_the_words_of_its_error(monkeypatch):
    make({f"{n}.jpg": jpeg(n) for n in range(15)})
    encode, sizes = warmpix.Engine.encode, []

    def counting(engine, sources, *arguments, **options):
        sizes.append(len(sources))
        return encode(engine, sources, *arguments, **options)

    monkeypatch.setattr(warmpix.Engine, "encode", counting)
    flags = "-o", "out", "--format", "jpeg", "--pillow-threads", "1"
    assert decode("max_work.jpg", *listing("."), *flags) == 1
    assert sizes == [4] * 4


def test_resume_keeps_what_is_finished_and_tries_failures_again(capsys):
    make({"in/a.jpg": TURNED, "in/b.jpg": b"junk", "in/c.jpg": TURNED, "in/d.jpg": b"junk"})
    make({"out/a.npy": b"finished", "out/c.npy": b""})
    flags = "in", "-o", "out", "--resume", "--failures", "logs/failed.jsonl"
    assert decode(*flags) == 1
    assert "1 converted, 2 failed, 1 output(s) kept" in capsys.readouterr().err
    make({"in/b.jpg": TURNED})
    assert decode(*flags) == 1
    (failure,) = map(json.loads, Path("logs/failed.jsonl").read_text().splitlines())
    assert list(failure.values())[:3] == ["in/d.jpg", None, "not_an_image"]
    assert Path("out/a.npy").read_bytes() == b"finished"
    for name in "bc":
        assert_same(np.load(f"out/{name}.npy"), reference(TURNED))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.jpg", "a.jpg", "-o", "b.png"], "names one file"),
        (["a.jpg", "-o", "b.png", "--format", "raw"], "--format is raw"),
        (["a.jpg", "-o", "b.gif"], "cannot write a .gif file"),
        (["a.jpg", "--resize", "0"], "resize must be from 1"),
        (["a.jpg", "-o", "a.jpg/out"], "cannot write 'a.jpg/out/a.npy': Not a directory"),
        (["a.jpg", "--max-pixels", "100"], "max_pixels is 100"),
        (["a.jpg", "--resize", "60000,60000"], "max_output_size"),
        (["a.jpg", "--resize", "60000,60000", "-o", "b.jpg"], "max_pixels"),
        (["a.jpg", "--resize", "9", "--fit", "9"], "fit decides the size"),
        (["a.jpg", "-o", "b.tar"], "a .tar is made of a shard alone"),
        (["a.jpg", "--failures", "a.jpg"], "--failures would overwrite 'a.jpg'"),
        (["a.jpg", "--failures", "."], "cannot write '.': Is a directory"),
        (["a.jpg", "--format", "raw", "--resume"], "the shapes of kept raw files"),
        ([""], "failed: "),
    ],
)
def test_refusals_name_their_cause_and_leave_nothing(arguments, message, capsys):
    make({"a.jpg": TURNED})
    assert decode(*arguments) == 1
    assert message in capsys.readouterr().err
    assert listing(".") == ["a.jpg"]


def test_jpeg_output():
    make({"in/a.png": save(picture(1), "PNG")})
    assert decode("in", "-o", "out", "--format", "jpeg") == 0
    assert decode("in/a.png", "-o", "out/b.JPEG", "--format", "jpg", "--quality", "40") == 0
    for name, quality in (("a.jpg", 95), ("b.JPEG", 40)):
        assert_same_bytes(Path("out", name).read_bytes(), save(picture(1), quality=quality))


def test_the_options_that_decide_pixels():
    clear = picture(1).convert("RGBA")
    clear.putalpha(0)
    make({"in/clear.png": save(clear, "PNG"), "in/cut.jpg": jpeg(2)[:-300]})
    assert decode("in", "-o", "out", "--allow-truncated", "--background", "1,2,3") == 0
    assert (np.load("out/clear.npy") == (1, 2, 3)).all()
    assert_same(np.load("out/cut.npy"), reference(jpeg(2)[:-300] + b"\xff\xd9"))


def test_a_second_run_does_not_read_the_output_of_the_first(capsys):
    make({"a.jpg": TURNED})
    for output in ("out", "out", os.path.abspath("out"), "d/../out/"):
        os.makedirs("d", exist_ok=True)
        assert decode(".", "-o", output, "--format", "png") == 0
        assert listing(".") == ["a.jpg", "out/a.png"]
    assert "1 in the output folder" in capsys.readouterr().err
    assert decode("a.jpg", "out", "-o", "out", "--format", "png") == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_only_whole_files(number):
    make({f"in/{n}.jpg": jpeg(n, 32, 32) for n in range(400)})
    with start("in", "--resize", "700", "--format", "png", "-o", "out") as process:
        wait_until(lambda: listing("out"))
        process.send_signal(number)
        assert process.wait(60) == (-number if number == signal.SIGKILL else 128 + number)
    for name in listing("out"):
        assert reference(Path("out", name).read_bytes()).shape == (700, 700, 3)


def test_unchanged_files_keep_their_channels(device, capsys):
    make(files := {f"in/{mode}.png": png_in(mode, 0) for mode in ("L", "P", "LA", "RGBA")})
    flags = "in", "--mode", "unchanged", "--resize", "20,30", "--format"
    assert decode(*flags, "png", "-o", "out", device=device) == 0
    for name, data in files.items():
        expected = values_of(opened(data).resize((30, 20), Image.Resampling.BILINEAR))
        assert_same(unchanged(Path("out", Path(name).name).read_bytes()), expected)
    assert decode(*flags, "jpeg", "-o", "lossy", device=device) == 1
    assert sorted(os.listdir("lossy")) == ["L.jpg", "P.jpg"]
    assert capsys.readouterr().err.count("has an alpha channel") == 2
