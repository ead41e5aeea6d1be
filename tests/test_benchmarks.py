"""The speed benchmark, on `cpu` and made-up files. No speed is asserted."""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import psutil
import pytest
from PIL import Image

from benchmarks.common import batch_size_for, files_of_kind, read_folder
from benchmarks.speed import rows
from benchmarks.speed.inputs import ImageSet, pillow_image
from benchmarks.speed.rounds import Record
from benchmarks.speed.verdicts import judge
from tests.support.images import assert_same, jpeg, picture, save
from tests.support.server import ROOT

SMALL = ["--device", "cpu", "--batch", 2, "--files", 40, "--entries", 60, "--seconds", 0.005]
ROWS = {row.name: row for group in rows.groups(2, 40, 60) for row in group}
OPTIONAL = ("cv2", "timm", "torch", "torchvision", "transformers", "webdataset")
MARKED = (
    "top\n<!-- speed:headlines -->\nstale\n<!-- /speed -->\n"
    "middle\n<!-- speed:rows -->\n<!-- /speed -->\nbottom\n"
)

# Added to a copy of the package: wrong pixels, a crash, and hits in place of misses.
FAULTS = """
import os
from warmpix import Engine

read = Engine.read
Engine.read = lambda self, sources: read(self, sources[::-1])
Engine.batch = lambda *_: os._exit(1)
Engine.clear = lambda self: None
"""


def fill(folder, files, suffix="jpg"):
    folder.mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(files):
        (folder / f"{number:03}.{suffix}").write_bytes(data)
    return folder


def run(module, *args):
    command = [sys.executable, "-m", module, *map(str, args)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def build(folder, addition=""):
    """Another warmpix."""
    shutil.copytree(ROOT / "warmpix", folder / "warmpix")
    with open(folder / "warmpix/__init__.py", "a") as file:
        file.write(addition)
    return folder


def by_name(path):
    return {row["name"]: row for row in json.loads(path.read_text())["rows"]}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    root = tmp_path_factory.mktemp("corpus")
    fill(root / "photos", [jpeg(0), jpeg(1, 48, 64), jpeg(2)])
    fill(root / "large", [jpeg(3, 200, 150)])
    camera = save(Image.new("L", (4000, 2100)), progressive=True)
    fill(root / "web", [jpeg(6), jpeg(7, progressive=True), camera])
    fill(root / "web", [save(picture(4), "PNG")], "png")
    fill(root / "web", [save(picture(5), "WEBP")], "webp")
    for name, mode in ("generated", "RGB"), ("screen", "RGBA"), ("mask", "P"):
        (fill(root / "png", []) / f"{name}-0.png").write_bytes(
            save(picture(6).convert(mode), "PNG")
        )
    return root


@pytest.fixture(scope="module")
def whole_run(corpus, tmp_path_factory):
    """The folder that has its baseline and its results."""
    folder = build(tmp_path_factory.mktemp("run"))
    options = "--baseline", folder, "--rounds", 2, "--timeout", 240, "--out", folder / "speed.json"
    done = run("benchmarks.speed", corpus, *SMALL, *options)
    assert "Traceback" not in done.stderr, done.stderr
    return folder


def test_files_are_chosen_by_kind_and_damaged_ones_are_named(tmp_path, capsys):
    good, progressive = [jpeg(0), save(picture(1).convert("L"))], jpeg(3, progressive=True)
    bad, others = [b"", b"text", jpeg(2)[:-300]], [progressive, save(picture(5).convert("CMYK"))]
    assert read_folder(fill(tmp_path, bad + others + good)) == good
    lines = capsys.readouterr().err.splitlines()
    assert [f"{number:03}.jpg" in line for number, line in enumerate(lines)] == [True] * len(bad)
    assert list(files_of_kind(tmp_path, "progressive")) == [progressive]


@pytest.mark.parametrize(("side", "count", "batch"), [(8, 300, 256), (1100, 20, 14)])
def test_a_set_is_at_most_a_batch_whose_size_follows_the_pixels(tmp_path, side, count, batch):
    files = read_folder(fill(tmp_path, [save(Image.new("RGB", (side, side)))] * count))
    assert len(files) == batch_size_for(files) == batch


@pytest.mark.parametrize("name", ["photos", "png", "webp"])
def test_copies_have_other_bytes_and_the_same_pixels(corpus, tmp_path, name):
    images = ImageSet.load(name, corpus, 4, tmp_path)
    copies = list(map(images.copy, range(8)))
    assert len(set(copies)) == 8
    for number, data in enumerate(copies):
        expected = pillow_image(images.original(number))
        assert_same(np.asarray(pillow_image(data)), np.asarray(expected))


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_row_is_measured(whole_run):
    absent = [f"No module named '{name}'" for name in OPTIONAL if not find_spec(name)]
    found = by_name(whole_run / "speed.json")
    assert list(found) == list(ROWS)
    for name, row in found.items():
        if row["outcome"] == "skipped" and row["problems"][0].endswith(tuple(absent)):
            continue
        peer = ROWS[name].peer
        assert row["outcome"] in ("met", "missed", "no peer"), row["problems"]
        assert row["ours"] is not None
        if peer and peer.contender != "dali":
            assert len(row["ratios"]) == 2, name
        assert (row["baseline"]["ours"] is None) == (ROWS[name].reference[0] is None), name


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_each_build_runs_its_own_package(whole_run):
    versions = json.loads((whole_run / "speed.json").read_text())["versions"]
    assert versions["warmpix"]["folder"] == str(ROOT / "warmpix")
    assert versions["baseline"]["folder"] == str(whole_run / "warmpix")


@pytest.mark.slow
def test_wrong_work_and_a_crash_fail_only_their_rows(corpus, tmp_path):
    out, names = tmp_path / "speed.json", "add-large,read-key,batch-key,get-key"
    options = "--baseline", build(tmp_path, FAULTS), "--rows", names, "--rounds", 1, "--out", out
    done = run("benchmarks.speed", corpus, *SMALL, *options)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1] == "failed: add-large, read-key, batch-key"
    found = by_name(out)
    assert "real misses" in found["add-large"]["problems"][0]
    assert "pixels differ from Pillow's" in found["read-key"]["problems"][0]
    assert "its process died" in found["batch-key"]["problems"][0]
    assert found["get-key"]["ratio"] > 0


@pytest.mark.slow
def test_a_contender_that_hangs_is_ended(corpus, tmp_path):
    hang = f"\nimport os, time\nopen({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid()))\n"
    options = "--baseline", build(tmp_path, f"{hang}time.sleep(600)\n"), "--timeout", 5
    out = tmp_path / "speed.json"
    done = run("benchmarks.speed", corpus, *SMALL, *options, "--rows", "get-key", "--out", out)
    assert done.returncode == 1
    assert "`start` took more than 5 s" in by_name(out)["get-key"]["problems"][-1]
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_bad_arguments_are_named_before_anything_is_timed(corpus, tmp_path):
    out = tmp_path / "speed.json"
    for args, cause in (
        ([corpus, "--rows", "png,pgn"], "no row is called 'pgn'"),
        ([corpus, "--rounds", 0], "--rounds"),
        ([corpus, "--baseline", tmp_path], "holds no warmpix"),
        ([tmp_path / "missing", "--rows", "png"], "no png images under"),
    ):
        done = run("benchmarks.speed", *args, "--device", "cpu", "--out", out)
        assert done.returncode
        assert cause in done.stderr.splitlines()[-1]
        assert "Traceback" not in done.stderr
    assert not out.exists()


def verdict(name, ours, peer, **more):
    row = ROWS[name]
    sides = (row.ours, ours), (row.peer, peer)
    return judge(row, {s: Record([{row.figure: v} | more for v in values]) for s, values in sides})


def test_a_row_is_judged_by_the_median_of_its_rounds_ratios():
    found = verdict("png", [10, 20, 90], [20, 10, 200])
    assert (found["ratio"], found["outcome"]) == (0.5, "missed")  # the medians' ratio is 1
    assert verdict("png", [150, 150, 1], [10, 10, 10])["outcome"] == "met"


def test_one_long_call_misses_the_target():
    found = verdict("scale-longest", [1, 300, 1], [1, 1, 1])
    assert (found["ours"], found["outcome"]) == (300, "missed")


@pytest.mark.parametrize(
    ("ours", "dali", "pace", "outcome"),
    [
        (0.9, 0.8, 1, "met"),
        (0.8, 0.7, 1, "missed"),
        (0.9, 0.95, 1, "missed"),
        (1, 0.8, 0.5, "missed"),
    ],
)
def test_the_loop_needs_its_share_the_lead_and_the_pace(ours, dali, pace, outcome):
    assert verdict("loop", [ours], [dali], pace=pace)["outcome"] == outcome


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_tables_replace_what_is_between_their_markers(whole_run, tmp_path):
    results = json.loads((whole_run / "speed.json").read_text())
    first, second, page = tmp_path / "1.json", tmp_path / "2.json", tmp_path / "page.md"
    failed = verdict("folder-default", [1], [1]) | {"outcome": "failed"}
    first.write_text(json.dumps(results | {"rows": [failed, verdict("get-key", [3], [2])]}))
    second.write_text(
        json.dumps(results | {"rows": [verdict("folder-default", [12_345], [10_000])]})
    )
    page.write_text(MARKED)

    done = run("benchmarks.speed.tables", first, "--pages", page)
    assert (done.stderr, page.read_text()) == ("there are no figures for folder-default\n", MARKED)

    for _ in range(2):
        assert not run("benchmarks.speed.tables", first, second, "--pages", page).returncode
    headlines, everything = page.read_text().split("middle\n")
    assert "stale" not in headlines
    assert headlines.count("nothing set | 12,300/s | DALI: 10,000/s | 1.23x |\n") == 1
    assert "`get`" not in headlines
    assert everything.count("| 1.23x | 1.23 to 1.23 |\n") == 1
    assert everything.count("`get` by key | 3.00/s |  |  |  |\n") == 1
    assert (headlines[:4], everything[-7:]) == ("top\n", "bottom\n")


@pytest.mark.slow
def test_training_with_timms_recipe(corpus):
    pytest.importorskip("timm")
    flags = ["--device", "cpu", "--batch", 2, "--side", 32, "--steps", 2, "--files", 12]
    done = run("benchmarks.training", corpus / "photos", "--recipe", *flags, "--curve-steps", 4)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("of preloaded") == 2
    assert "the spread of torch's seeds" in done.stdout


@pytest.mark.slow
def test_training_under_warmpix_run(corpus):
    pytest.importorskip("torchvision")
    flags = ["--device", "cpu", "--batch", 2, "--side", 32, "--steps", 1, "--files", 12]
    done = run("benchmarks.training", corpus / "photos", "--run", *flags)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("of preloaded") == 2
    assert done.stdout.endswith("12 images, 0 on the host, and the first batches equal torch's\n")


@pytest.mark.slow
def test_service(corpus, tmp_path):
    flags = ["--device", "cpu", "--workers", 1, "--rounds", 1, "--seconds", 1.5]
    done = run("benchmarks.service", corpus / "photos", *flags, "--baseline", build(tmp_path))
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert [line.split(",")[0] for line in lines] == ["1 workers"] * 6 + ["one connection"] * 4
    assert all("; baseline " in line for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize("faulty", ["add", "read", "batch"])
def test_stress_counts_its_reads_and_notices_wrong_ones(faulty):
    """One call gives its images in reverse. It makes no use of `add`."""
    is_sound = faulty == "add"
    program = [
        "import warmpix, benchmarks.stress",
        f"real = warmpix.Engine.{faulty}",
        f"warmpix.Engine.{faulty} = lambda e, files, *a, **k: real(e, files[::-1], *a, **k)",
        "benchmarks.stress.main()",
    ]
    command = [sys.executable, "-c", "\n".join(program), "3900", "--device=cpu", "--images=60"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.startswith("4,000 reads checked, 2,000 of them in batches"), done.stderr
    assert (done.returncode, ", 0 wrong bytes" in done.stdout) == (not is_sound, is_sound)


@pytest.mark.slow
def test_processors(corpus):
    for library in ("torchvision", "transformers"):
        pytest.importorskip(library)
    flags = ["--device", "cpu", "--batch", 4, "--rounds", 2, "--seconds", 0.005]
    done = run("benchmarks.processors", corpus, *flags)
    assert done.returncode == 0, done.stderr
    for model in ("CLIP", "Qwen2-VL"):
        assert f"{model}, 6 in a row: warmpix " in done.stdout
        assert f"{model}, launches with decoding: 0 for 1 images, 0 for 4 images" in done.stdout
