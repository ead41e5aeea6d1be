"""`warmpix run`."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support.images import jpeg
from tests.support.server import ROOT

RUN = "-m", "warmpix", "run"

DESCRIBE = """
import json, os, sys
modules = sorted({"numpy", "torch", "warmpix"} & sys.modules.keys())
own = getattr(sys.modules.get("sitecustomize"), "OWN", False)
spec = __spec__ and __spec__.name
print(json.dumps([sys.argv, sys.path, __name__, __file__, spec, modules, own, sys.flags.optimize]))
raise KeyError(sys.stdin.read())
"""

TRAIN = """
import glob, os, random, sys, time
if sys.argv[1] not in ("cuda", "cpu"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
import numpy as np, torch
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader, IterableDataset

FILES = sorted(glob.glob("*.jpg"))

def tensor(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).float() / 255

class Photos:
    def __init__(self):
        self.generator = random.Random(1)
    def __len__(self):
        return len(FILES)
    def __getitem__(self, n):
        image = Image.open(FILES[n]).convert("RGB")
        if n == 3:
            ImageDraw.Draw(image).line((0, 0, 9, 9))  # needs pixels
        box = random.randrange(9), self.generator.randrange(9), 30, 30
        return tensor(image.crop(box).resize((8, 8))), n % 2

class Packed(IterableDataset):
    def __iter__(self):
        with open("packed", "rb", 0) as file:
            for name in FILES:
                yield tensor(Image.open(io.BytesIO(file.read(os.path.getsize(name)))))

class Timed(Photos):
    def __getitem__(self, n):
        return super().__getitem__(n)[0], time.time_ns()

class Piped(Photos):
    def __getitem__(self, n):
        os.write(self.pipe[1], b"1")
        return super().__getitem__(n)[0], os.read(self.pipe[0], 1)

class Knowing(Photos):
    def __getitem__(self, n):
        image, _ = super().__getitem__(n)
        return {"image": image, "label": int(type(image) is torch.Tensor)}

def train(rank=0, workers=1, device="cpu"):
    torch.manual_seed(0), random.seed(0)
    model = torch.nn.Linear(3 * 8 * 8, 2).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = DataLoader(Photos(), 2, True, num_workers=workers, pin_memory=device != "cpu")
    for epoch in range(2):
        for images, labels in loader:
            print(images.device, file=sys.stderr)
            images, labels = (one.to(device, non_blocking=True) for one in (images, labels))
            loss = torch.nn.functional.cross_entropy(model(images.flatten(1)), labels)
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            print(loss.item().hex())

if __name__ == "__main__":
    import io
    if sys.argv[1] == "train":
        train()
        Piped.pipe = os.pipe()
        print([batch.sum().item() for batch in DataLoader(Packed(), 2)])
        print([len(list(DataLoader(one, 2))) for one in (Timed(), Piped(), range(4))])
    elif sys.argv[1] in ("cuda", "cpu"):
        train(device=sys.argv[1])
    elif sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(train, (0,))
    else:
        try:
            list(DataLoader(Knowing(), 2))
        except BaseException:
            print("caught")
"""


def python(folder, *words, **options):
    paths = os.pathsep.join([str(folder / "site"), str(ROOT)])
    variables = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    options |= {"capture_output": True, "text": True, "timeout": 200}
    return subprocess.run([sys.executable, *words], cwd=folder, env=variables, **options)


@pytest.fixture
def folder(tmp_path):
    pytest.importorskip("torch")
    files = [jpeg(n, 40, 40) for n in range(6)]
    for n, file in enumerate(files):
        (tmp_path / f"{n}.jpg").write_bytes(file)
    (tmp_path / "packed").write_bytes(b"".join(files))
    (tmp_path / "train.py").write_text(TRAIN)
    return tmp_path


@pytest.mark.parametrize("program", [["code/describe.py"], ["-m", "code_.describe"]])
def test_the_program_sees_what_it_would_under_python(tmp_path, program):
    for name in "code", "code_", "site":
        (tmp_path / name).mkdir()
        (tmp_path / name / "describe.py").write_text(DESCRIBE)
    (tmp_path / "site/sitecustomize.py").write_text("OWN = True")
    words = *program, "--report", "-m", "--", "a b", "--help"
    plain, ours = (python(tmp_path, "-O", *run, *words, input="given") for run in ((), RUN))
    assert (ours.returncode, ours.stdout, ours.stderr) == (1, plain.stdout, plain.stderr)
    assert json.loads(ours.stdout)[-3:] == [[], True, 1]
    assert "KeyError: 'given'" in ours.stderr


def test_the_exit_status_and_signals_are_the_programs(tmp_path):
    (tmp_path / "ends.py").write_text("raise SystemExit(7)")
    (tmp_path / "killed.py").write_text("import os; os.kill(os.getpid(), 15)")
    assert python(tmp_path, *RUN, "ends.py").returncode == 7
    assert python(tmp_path, *RUN, "killed.py").returncode == -signal.SIGTERM
    assert python(tmp_path, *RUN, "sh", "-c", "exit 5").returncode == 5
    assert "needs a script" in python(tmp_path, *RUN, "--report").stderr


def test_training_has_the_same_losses_and_is_reported_and_checked(folder):
    plain = python(folder, "train.py", "train", check=True)
    ours = python(folder, *RUN, "--report", "--check", "train.py", "train")
    assert (ours.returncode, ours.stdout) == (0, plain.stdout), ours.stderr
    assert len(set(plain.stdout.splitlines())) == 8
    line = next(n for n, text in enumerate(TRAIN.split("\n"), 1) if "needs pixels" in text)
    for said in (
        rf"Photos \(6 samples\): 12 images, 2 on the host\n.* 2  train\.py:{line} ImageDraw",
        r"check: the loader of Photos.*batches: 2 equal\n",
        r"check: the loader of Packed: batches: 2 equal\n",
        r"check: the loader of Timed.*batches: 2 not checked: two plain runs differ",
        r"check: the loader of Piped.*batches: 2 not checked: .*pipes and sockets",
    ):
        assert re.search(said, ours.stderr), ours.stderr
    assert "range" not in ours.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_beside_a_gpu_images_come_where_the_model_is(folder, device):
    plain = python(folder, "train.py", device, check=True)
    ours = python(folder, *RUN, "--check", "train.py", device)
    assert (ours.returncode, ours.stdout) == (0, plain.stdout), ours.stderr
    assert re.findall("^(cuda|cpu)", ours.stderr, re.MULTILINE) == [device] * 6
    assert "batches: 2 equal" in ours.stderr


def test_a_difference_fails_the_check_even_if_the_program_catches_everything(folder):
    ours = python(folder, *RUN, "--check", "train.py", "differ")
    assert (ours.returncode, ours.stdout) == (1, "caught\n")
    assert re.search(r"Knowing.*DIFFERENT.*batch\['label'\] has 2 other values", ours.stderr)


@pytest.mark.slow
def test_it_reaches_the_pythons_that_a_launcher_and_its_ranks_start(folder):
    launch = "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", "0"
    ours = python(folder, *RUN, "--report", *launch, "train.py", "spawn")
    assert ours.returncode == 0, ours.stderr
    assert "warmpix (rank 0): the loader of Photos (6 samples): 12 images" in ours.stderr
