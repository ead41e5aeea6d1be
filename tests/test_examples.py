"""The examples, run as their docstrings say."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.images import jpeg
from tests.support.models import MADE, assert_same_tensor, import_torch, opened, published
from tests.support.server import ROOT

torch = import_torch()
pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")


def test_embedding_a_folder_gives_the_models_own_embeddings(tmp_path):
    for name in ("config.json", "preprocessor_config.json", "model.safetensors"):
        published(model := "facebook/dinov2-small", name)
    files = {"a.jpg": jpeg(0, 507, 380), "b.png": MADE[7], "c.jpg": b"junk", "d/e.jpg": MADE[4]}
    folder, out = tmp_path / "images", tmp_path / "embeddings.npz"
    (folder / "d").mkdir(parents=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)

    variables = {"PYTHONPATH": str(ROOT), "WARMPIX_DEVICE": "cpu"}
    variables["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    done = subprocess.run(
        [sys.executable, ROOT / "examples/embed_folder.py", folder, out, "--batch-size", "2"],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "4/4" in done.stderr
    assert f"skipped {folder / 'c.jpg'}: " in done.stderr

    saved = np.load(out)
    paths = list(map(Path, saved["paths"]))
    assert paths == [folder / name for name in files if name != "c.jpg"]
    processor = transformers.AutoImageProcessor.from_pretrained(model)
    inputs = processor([opened(path.read_bytes()) for path in paths], return_tensors="pt")
    network = transformers.AutoModel.from_pretrained(model)
    with torch.inference_mode():  # in the example's batches, since their size changes the sums
        expected = [network(part).pooler_output for part in inputs["pixel_values"].split(2)]
    assert_same_tensor(torch.from_numpy(saved["embeddings"]), torch.cat(expected))


def test_training_runs_with_either_loader(tmp_path):
    for number in range(5):
        path = tmp_path / "images" / str(number % 2) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg(number))
    ours = (ROOT / "examples/train_resnet18.py").read_text()
    theirs = ours.replace("from warmpix.torch import DataLoader  # was: ", "")
    assert theirs != ours
    for program in ours, theirs:
        command = [sys.executable, "-c", program, tmp_path / "images", "--epochs", "1"]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert done.stdout.startswith("epoch 0: loss ")
        assert "nan" not in done.stdout


def test_a_question_about_a_photo_gets_the_models_own_answer(tmp_path):
    """With a photo's tiles left out, which would take a CPU a minute."""
    for name in ("config.json", "preprocessor_config.json", "model.safetensors"):
        published("HuggingFaceTB/SmolVLM-256M-Instruct", name)
    (photo := tmp_path / "photo.jpg").write_bytes(MADE[4])
    ours = (ROOT / "examples/ask_photo.py").read_text()
    theirs = ours.replace("processor = Processor(processor)", "pass")
    assert theirs != ours
    answers = []
    for program in ours, theirs:
        exec(program, example := {"__name__": "example"})
        answers.append(example["answer"](str(photo), "What is this?", tokens=6, has_tiles=False))
    assert answers[0] == answers[1] != ""
