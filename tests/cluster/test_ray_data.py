"""examples/ray_data.py, with two actors on an embedded Ray."""

import gzip
import json
import os
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from PIL import Image

from tests.conftest import GPU
from tests.support.converting import make, members_of, shard
from tests.support.images import jpeg, picture, reference_image, save
from tests.support.server import ROOT

pytest.importorskip("ray")
pytest.importorskip("pandas")
parquet = pytest.importorskip("pyarrow.parquet")
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("device", ["cpu", GPU])]

IMAGES = {f"{n}.jpg": jpeg(n, 20 + 9 * n, 50) for n in range(9)}
IMAGES |= {"9.PNG": save(picture(9), "PNG"), "10.webp": save(picture(10), "WEBP")}
NAMES = list(IMAGES)


def samples(names):
    pairs = [
        ((name, IMAGES[name]), (f"{key_of(name)}.bin", b"%s\0" % name.encode())) for name in names
    ]
    return dict(member for pair in pairs for member in pair)


def key_of(name):
    return name.partition(".")[0]


def run(job, device, folder, *flags):
    """Runs the example on shards with bad samples, and a cut one. Its output is in `folder`/out."""
    shards = {
        "a.tar": shard(samples(NAMES[:5]) | {"cut.jpg": jpeg(0)[:-300], "cut.txt": b"x"}),
        "b.tar": shard({"lone.txt": b"x", "m\udce9.jpg": jpeg(0)} | samples(NAMES[5:])),
        "c.tar.gz": gzip.compress(shard({"junk.png": b"junk", "../up.jpg": jpeg(0)})),
        "d.tar": shard({"last.jpg": bytes(512)}, tarfile.USTAR_FORMAT)[:1024],
        "a.parquet": b"not a shard",
    }
    make({folder / "in" / name: data for name, data in shards.items()})
    variables = os.environ | {"PYTHONPATH": str(ROOT), "WARMPIX_DEVICE": device}
    variables.pop("RAY_ADDRESS", None)
    command = [sys.executable, ROOT / "examples/ray_data.py", job, "in", (folder / "out").as_uri()]
    command += ["--actors", "2", "--batch-size", "4", *flags]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert (done.returncode, "6 failure(s)" in done.stderr) == (1, True), done.stderr[-5000:]
    (listed,) = (folder / "out/_failures").iterdir()
    rows = list(map(json.loads, listed.read_text().splitlines()))
    assert [(os.path.basename(row["shard"]), row["key"], row["code"]) for row in rows] == [
        ("a.tar", "cut", "truncated"),
        ("b.tar", "lone", "empty"),
        ("b.tar", "m\\udce9", "bad_member"),
        ("c.tar.gz", "../up", "bad_member"),
        ("c.tar.gz", "junk", "not_an_image"),
        ("d.tar", "last", "bad_shard"),
    ]


def test_resizing(device, tmp_path):
    run("resize", device, tmp_path, "--fit", "40")
    expected = {name: data for name, data in samples(NAMES).items() if name not in IMAGES}
    for name, data in IMAGES.items():
        image = reference_image(data)
        image.thumbnail((40, 40), Image.Resampling.BILINEAR, reducing_gap=None)
        expected[f"{key_of(name)}.jpg"] = save(image, quality=90)
    members = [member for path in tmp_path.glob("out/*.tar") for member in members_of(path)]
    assert sorted(members) == sorted(expected.items())


def test_embedding(device, tmp_path):
    torch, transformers = map(pytest.importorskip, ["torch", "transformers"])
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    model = transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).eval()
    processor = transformers.BitImageProcessor(size={"shortest_edge": 32}, crop_size=28)
    for part in model, processor:
        part.save_pretrained(tmp_path / "model")
    run("embed", device, tmp_path, "--model", str(tmp_path / "model"))
    rows = parquet.read_table(tmp_path / "out").to_pylist()
    rows.sort(key=lambda row: int(row["key"]))
    assert [row["key"] for row in rows] == list(map(key_of, NAMES))
    with torch.inference_mode():
        inputs = processor(list(map(reference_image, IMAGES.values())), return_tensors="pt")
        expected = model(**inputs).pooler_output.numpy()
    tolerance = 1e-5 if device == "cpu" else 1e-2  # a GPU's convolutions use TF32
    np.testing.assert_allclose([row["embedding"] for row in rows], expected, atol=tolerance)
