"""What the comparison makes of a user's folders. No speed is asserted."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from PIL import Image

from benchmarks import compare
from benchmarks.common import batch_size_for, read_folder
from tests.support.images import jpeg, picture, save
from tests.support.server import ROOT


def fill(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(files):
        (folder / f"{number:03}.jpg").write_bytes(data)
    return folder


def run(*args, **environment):
    command = [sys.executable, "-m", "benchmarks.compare", *map(str, args)]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


def test_files_that_a_peer_could_not_decode_are_named_and_skipped(tmp_path, capsys):
    good = [jpeg(0), save(picture(1).convert("L"))]
    bad = [b"", b"text", jpeg(2)[:-300], jpeg(3, progressive=True), save(picture(4), "PNG")]
    bad.append(save(picture(5).convert("CMYK")))
    assert read_folder(fill(tmp_path, bad + good)) == good
    lines = capsys.readouterr().err.splitlines()
    assert [f"{number:03}.jpg" in line for number, line in enumerate(lines)] == [True] * len(bad)


@pytest.mark.parametrize(("side", "count", "batch"), [(8, 300, 256), (1100, 20, 14)])
def test_a_set_is_at_most_a_batch_whose_size_follows_the_pixels(tmp_path, side, count, batch):
    files = read_folder(fill(tmp_path, [save(Image.new("RGB", (side, side)))] * count))
    assert len(files) == batch_size_for(files) == batch


def test_folders_of_one_name_stay_apart(tmp_path):
    first, second = fill(tmp_path / "a/val", [jpeg(0)]), fill(tmp_path / "b/val", [jpeg(1)])
    sets = compare.read_sets([first, second])
    assert list(sets) == [str(first), str(second), f"{first} 4:2:0"]
    assert sets[str(second)].files == [jpeg(1)]


def test_bad_arguments_are_named_before_anything_runs(tmp_path):
    photos, out = fill(tmp_path / "photos", [jpeg(0)]), tmp_path / "out"
    for args, cause in (
        ([photos, "--only", "pilow"], "no contender is called 'pilow'"),
        ([photos, fill(tmp_path / "empty", [])], "no usable JPEG files under"),
        ([tmp_path / "missing"], "missing"),
    ):
        done = run(*args, "--out", out)
        assert done.returncode
        assert cause in done.stderr.splitlines()[-1]
        assert "Traceback" not in done.stderr
    assert not out.exists()


def test_a_contender_that_fails_is_recorded_and_the_others_are_kept(tmp_path):
    (tmp_path / "nvjpeg.py").write_text("raise RuntimeError('broken')")
    (tmp_path / "torch.py").write_text("raise ImportError('not installed')")
    photos, names = fill(tmp_path / "$_$", [jpeg(0)]), "pynvjpeg,torchvision,pillow"
    done = run(photos, "--out", tmp_path, "--only", names, PYTHONPATH=str(tmp_path))
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "pynvjpeg failed")
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results["contenders"].values()) == ["failed", "absent", "finished"]
    assert [row["set"] for row in results["rows"]] == ["$_$", "$_$ 4:2:0"]
    assert (tmp_path / "chart.svg").exists() == bool(find_spec("matplotlib"))
