"""Made-up pictures, the corpus, and what Pillow makes of a file."""

import csv
import io
import os
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps


def picture(seed, width=64, height=48, noise=12):
    """Smooth colour with some grain, which compresses much as a photo does."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(0, 256, (height // 16 + 2, width // 16 + 2, 3), np.uint8)
    smooth = np.asarray(Image.fromarray(coarse).resize((width, height)), np.int16)
    grain = rng.integers(-noise, noise + 1, smooth.shape, np.int16)
    return Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8))


def save(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def jpeg(seed, width=64, height=48, **options):
    return save(picture(seed, width, height), **options)


def unfinished(seed, width=64, height=48, **options):
    """A progressive JPEG without its last scan, which the kernels leave to Pillow."""
    data = jpeg(seed, width, height, progressive=True, **options)
    return data[: data.rindex(b"\xff\xda")] + data[-2:]


def any_jpeg(seed, width=64, height=48, every=3):
    """Of `every` seeds in a row, one gives a file for Pillow, and one a progressive file."""
    if seed % every == 0:
        return unfinished(seed, width, height)
    return jpeg(seed, width, height, progressive=seed % every == 1)


def exif_with(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


def reference_image(data, exif=True):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        image = Image.open(io.BytesIO(data))
        return (ImageOps.exif_transpose(image) if exif else image).convert("RGB")


def reference(data, exif=True):
    return np.asarray(reference_image(data, exif))


def assert_same(got, expected, note=""):
    assert got.shape == expected.shape, note
    assert got.dtype == expected.dtype, note
    wrong = int(np.count_nonzero(got != expected))
    assert wrong == 0, f"{wrong} samples differ {note}"


def assert_same_bytes(got, expected):
    """With `-vv`, pytest takes minutes to explain why `==` fails on an image's bytes."""
    assert_same(np.frombuffer(got, np.uint8), np.frombuffer(expected, np.uint8))


def corpus(folder):
    """Each file's manifest row, with its `data`. Skips the test if there is no corpus."""
    root = os.environ.get("WARMPIX_CORPUS")
    if not root:
        pytest.skip("WARMPIX_CORPUS is not set")
    with (Path(root) / folder / "MANIFEST.tsv").open(encoding="utf-8") as manifest:
        rows = list(csv.DictReader(manifest, delimiter="\t"))
    assert rows
    return [row | {"data": (Path(root) / folder / row["file"]).read_bytes()} for row in rows]
