"""The commands and their flags, as `--help` lists them, and what `decode` does by default."""

import contextlib
import io
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import warmpix
from tests.release.environment import only_settings
from tests.support.images import exif_with, jpeg, reference_image
from tests.support.server import ROOT
from warmpix.cli import main


def _help(*command):
    text = io.StringIO()
    with (
        only_settings(COLUMNS="10000", NO_COLOR="1"),
        contextlib.redirect_stdout(text),
        contextlib.suppress(SystemExit),
    ):
        main([*command, "--help"])
    return text.getvalue()


def _describe_flags(text):
    bare, count = text.partition("\n")[0], 1  # the usage line, without what is optional
    while count:
        bare, count = re.subn(r"\[[^][]*\]", "", bare)
    flags = {}
    for line in re.findall(r"(?m)^  (-\S*(?: \S+)*)", text):
        choices = re.search(r"\{(.*?)\}", line)
        for flag in re.findall(r"(?:^|, )(-[\w-]+)", line):
            flags[flag] = {"takes a value": bool(re.search(r"[^,] ", line))}
            if choices:
                flags[flag]["choices"] = choices[1].split(",")
            if flag in bare.split():
                flags[flag]["required"] = True
    return {"flags": flags, "words needed": len(bare.split()[2:])}


def _describe_decode():
    data = jpeg(0, exif=exif_with(6))
    upright_and_bilinear = reference_image(data).resize((24, 32), Image.Resampling.BILINEAR)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("in").mkdir()
        Path("in/a.jpg").write_bytes(data)
        with only_settings(WARMPIX_DEVICE="cpu", WARMPIX_CACHE_SIZE="8MiB"):
            statuses = [main(["decode", name, "--resize", "24"]) for name in ("in", "absent.jpg")]
        outputs = [path for path in Path().iterdir() if path.is_file()]
        return {
            "exit status": dict(zip(("good", "bad"), statuses, strict=True)),
            "upright and bilinear": {
                path.name: np.array_equal(np.load(path), upright_and_bilinear) for path in outputs
            },
        }


def describe():
    overview = _help()
    described = {"warmpix": _describe_flags(overview)}
    for command in re.findall(r"(?m)^    ([a-z][\w-]*)", overview):
        described[f"warmpix {command}"] = _describe_flags(_help(command))
    version = [sys.executable, "-m", "warmpix", "--version"]
    printed = subprocess.run(version, cwd=ROOT, capture_output=True, text=True).stdout
    return described | {
        "python -m warmpix --version": printed.replace(warmpix.__version__, "VERSION"),
        "warm's default URL": re.findall(r"http://[\d.]+:\d+", _help("warm")),
        "decode's defaults": _describe_decode(),
    }
