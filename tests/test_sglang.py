"""The plug-in for SGLang: its loader alone, and under SGLang's own plug-in loader."""

import base64
import gc
import importlib
import io
import sys
import tomllib
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from tests.support.emulated import EmulatedDevice
from tests.support.images import exif_with, jpeg, picture, save
from tests.support.models import MADE, folder_of, import_torch, opened
from tests.support.server import ROOT
from warmpix.sglang import ImageLoader, working_bytes

torch = import_torch()

MiB = 1 << 20
OPAQUE = [
    *MADE[:7],
    *(save(picture(1, 40, 30), kind) for kind in ("WEBP", "GIF", "BMP", "TIFF")),
    save(picture(2, 40, 30).convert("CMYK")),
    save(picture(3, 40, 30), "PNG", exif=exif_with(8)),
]
DEEP = save(Image.fromarray(np.full((9, 9), 0x80FF, np.uint16)), "PNG")
BAD = [b"", b"junk", MADE[0][:-900]]


def assert_is(tensor, image):
    assert np.array_equal(tensor.cpu().permute(1, 2, 0).numpy(), np.array(image.convert("RGB")))


@pytest.fixture
def loader_with():
    def make(cap, device):
        loaders.append(ImageLoader(cap, EmulatedDevice() if device == "emulated" else device))
        return loaders[-1]

    loaders = []
    yield make
    for loader in loaders:
        loader.engine.close()


def test_threads_get_pillows_pixels_and_only_bad_files_fail(loader_with, device):
    loader, others = loader_with(256 * MiB, device), [*BAD, *MADE[7:], DEEP]
    room = loader.left
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(loader.load, [*others, *OPAQUE]))
    assert results[: len(others)] == [None] * len(others)
    for tensor, data in zip(results[len(others) :], OPAQUE, strict=True):
        assert str(tensor.device) == loader.engine.device
        assert_is(tensor, opened(data))
    assert_is(loader.load(MADE[4], exif=False), Image.open(io.BytesIO(MADE[4])))
    del results, tensor
    gc.collect()
    assert loader.left == room


def test_images_that_are_alive_count_against_the_cap(loader_with, device):
    loader, data = loader_with(16 * MiB, device), jpeg(0, 640, 480)
    views = []
    while (tensor := loader.load(data)) is not None and len(views) < 20:
        views.append(tensor[:1])
    assert 0 < len(views) * 3 * 640 * 480 < 12 * MiB - working_bytes(640 * 480, len(data)) + MiB
    assert loader.load(data) is None
    views.clear()
    gc.collect()
    assert_is(loader.load(data), opened(data))


@pytest.mark.parametrize(
    "make",
    [
        lambda image: save(image, quality=100, subsampling=0),
        lambda image: save(image.convert("CMYK"), quality=100, progressive=True),
        lambda image: save(image, quality=1, progressive=True, subsampling=0, exif=exif_with(6)),
        lambda image: save(image, "PNG"),
        lambda image: save(image.resize((4000, 1))),
        lambda image: save(image.resize((1, 4000)), progressive=True),
    ],
)
def test_a_decode_takes_no_more_than_is_set_aside(make):
    data, card, sizes, peaks = make(picture(0, 700, 500, noise=120)), EmulatedDevice(), {}, []
    loader = ImageLoader(1 << 30, card)
    with loader.engine:
        allocate, free = card.allocate, card.free

        def noted(size, stream):
            sizes[address := allocate(size, stream)] = size
            peaks.append(sum(list(sizes.values())))
            return address

        card.allocate = noted
        card.free = lambda address, stream: (sizes.pop(address, 0), free(address, stream))
        pixels = loader.load(data)[0].numel()
    assert 3 * pixels <= max(peaks) <= working_bytes(pixels, len(data))


def _module(name, **members):
    module = types.ModuleType(name)
    vars(module).update(members)
    return module


@pytest.fixture
def start_sglang(tmp_path, monkeypatch):
    """Runs SGLang's plug-in loader, and gives its `media_io`. What stands in for its package's
    `__init__` and its `utils` spares the many packages that those import."""
    folder = folder_of("sglang")
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (info := tmp_path / "warmpix-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: warmpix\nVersion: 0\n")
    lines = [f"{name} = {value}" for name, value in points["sglang.srt.plugins"].items()]
    (info / "entry_points.txt").write_text("\n".join(["[sglang.srt.plugins]", *lines]))
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path, str(folder.parent)])
    monkeypatch.setenv("WARMPIX_DEVICE", "cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    stubs = [
        _module("sglang", __path__=[str(folder)]),
        _module("sglang.srt.utils", __path__=[str(folder / "srt/utils")]),
        _module("sglang.srt.utils.device", is_cuda=lambda: False, is_npu=lambda: False),
    ]

    def start(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        sys.modules.update({stub.__name__: stub for stub in stubs})
        importlib.import_module("sglang.srt.plugins").load_plugins()
        return importlib.import_module("sglang.srt.multimodal.media_io")

    yield start
    for name in [name for name in sys.modules if name.partition(".")[0] == "sglang"]:
        del sys.modules[name]


def test_it_is_off_unless_it_is_named(start_sglang, monkeypatch):
    monkeypatch.delenv("SGLANG_PLUGINS", raising=False)
    assert isinstance(start_sglang().load_image(MADE[0])[0], Image.Image)


def test_sglang_loads_through_it(start_sglang, tmp_path):
    media = start_sglang(SGLANG_PLUGINS="other, warmpix")
    (path := tmp_path / "a.jpg").write_bytes(MADE[4])
    text = base64.b64encode(MADE[4]).decode()
    for source in (str(path), path.as_uri(), text, f"data:image/jpeg;base64,{text}"):
        assert_is(media.load_image(source)[0], opened(MADE[4]))
    for data in OPAQUE:
        assert_is(media.load_image(data, "nvjpeg_fancy")[0], opened(data))
    as_stored, _ = media.load_image(MADE[4], apply_exif_orientation=False)
    assert_is(as_stored, Image.open(io.BytesIO(MADE[4])))
    for data in (*MADE[7:], DEEP):
        assert media.load_image(data)[0].tobytes() == opened(data).tobytes()
    for data in BAD:
        with pytest.raises(media.ImageDecodeError):
            media.load_image(data)


@pytest.mark.parametrize("has_cuda", [False, True])
def test_a_model_that_needs_pil_images_gets_them(start_sglang, monkeypatch, has_cuda):
    media = start_sglang(SGLANG_PLUGINS="warmpix")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: has_cuda)
    for data in MADE:
        image, expected = media.load_image(data, gpu_image_decode=False)[0], opened(data)
        assert (image.mode, image.size) == (expected.mode, expected.size)
        assert image.tobytes() == expected.tobytes()
    assert (media.load_image(MADE[0], False)[0].format is None) == has_cuda


def test_beyond_its_cap_sglang_gets_pillows_image(start_sglang):
    media = start_sglang(SGLANG_PLUGINS="warmpix", WARMPIX_SGLANG_MEMORY="8MiB")
    assert torch.is_tensor(media.load_image(MADE[0])[0])
    assert isinstance(media.load_image(jpeg(0, 640, 480))[0], Image.Image)
