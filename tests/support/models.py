"""What the comparisons with other libraries' preprocessing share."""

import contextlib
import importlib.util
import io
import os
import zlib
from pathlib import Path

import pytest
from PIL import Image, ImageOps

from tests.support.images import corpus, exif_with, jpeg, picture, save

FLOATS = ["float16", "bfloat16", "float32", "float64"]

_STRIDE = 60  # of the corpus's files, an emulated run takes one in so many
_AT_ONCE = 16
_LARGEST_EMULATED = 300_000  # bytes


def _translucent(mode):
    image = picture(7, 45, 52, noise=60)
    image.putalpha(picture(8, 45, 52, noise=90).getchannel(0))
    return save(image.convert(mode), "PNG")


MADE = [
    *(jpeg(n, *size, quality=95) for n, size in enumerate([(131, 90), (57, 143), (64, 64)])),
    jpeg(3, 15, 21),
    jpeg(4, 290, 61, progressive=True, exif=exif_with(6)),
    save(picture(5, 80, 77).convert("L")),
    save(picture(6, 83, 50, noise=120), "PNG"),
    *map(_translucent, ["RGBA", "LA", "P"]),
]


def opened(data):
    """Upright, and in the file's own mode."""
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data)))


def corpus_batches(device, name):
    """All of `photos` and `web` on a GPU. Elsewhere a few of them, which depend on `name`."""
    files = [row["data"] for folder in ("photos", "web") for row in corpus(folder)]
    if device != "cuda:0":
        small = [data for data in files if len(data) <= _LARGEST_EMULATED]
        files = small[zlib.crc32(name.encode()) % _STRIDE :: _STRIDE]
    return [files[first : first + _AT_ONCE] for first in range(0, len(files), _AT_ONCE)]


def import_torch():
    torch = pytest.importorskip("torch")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
    return torch


@contextlib.contextmanager
def default_dtype(name):
    import torch

    before = torch.get_default_dtype()
    torch.set_default_dtype(getattr(torch, name))
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def resize_v2_through_floats(monkeypatch):
    """As older releases of torchvision do on some processors."""
    monkeypatch.setattr(
        "torchvision.transforms.v2.functional._geometry._do_native_uint8_resize_on_cpu",
        lambda interpolation: False,
    )


def published(repository, name):
    """The path of a file of the Hugging Face hub. Skips the test if it cannot be had."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download(repository, name)
    except OSError as error:
        if os.environ.get("WARMPIX_REQUIRE_HUB"):
            raise
        pytest.skip(f"{repository} cannot be had from the hub: {type(error).__name__}")


def folder_of(package):
    """Finds a package without importing it: in WARMPIX_PEERS, or else among those installed."""
    if peers := os.environ.get("WARMPIX_PEERS"):
        return Path(peers) / package
    if (spec := importlib.util.find_spec(package)) is None:
        pytest.skip(f"{package} is not installed, and WARMPIX_PEERS is not set")
    return Path(spec.origin).parent


def assert_same_tensor(got, expected, note=""):
    """Bit for bit, so also in the sign of a zero."""
    import torch

    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), note
    bits = getattr(torch, f"int{8 * got.element_size()}")
    wrong = int((got.view(bits) != expected.to(got.device).view(bits)).sum())
    assert wrong == 0, f"{wrong} values differ {note}"
