"""WebP: what libwebp decodes in place is what Pillow gives."""

import io
import random
import struct
import sys
from collections import Counter

import numpy as np
import psutil
import pytest
from PIL import Image, ImageFile, PngImagePlugin

from tests.support.images import assert_same, exif_with, picture, reference, save
from tests.support.workers import before_each_decode
from warmpix.codecs.limits import Limits
from warmpix.codecs.pillow import reading
from warmpix.sources.keys import Options

pytest.importorskip("imagecodecs")

LIMITS = Limits(1 << 20, 1 << 16, 100)


def with_alpha(seed, *size):
    image = picture(seed, *size)
    image.putalpha(picture(seed + 1, *size).convert("L").point(lambda level: level // 90 * 127))
    return image


STILLS = [
    save(image, "WEBP", lossless=lossless, **extras)
    for image in (picture(0, 37, 21), with_alpha(1, 20, 33), picture(2, 1, 1))
    for lossless in (False, True)
    for extras in (
        {},
        {"icc_profile": b"odd"},
        {"exif": exif_with(1), "icc_profile": b"odd", "xmp": b"<x/>" * 40},
    )
]
OTHERS = [
    save(with_alpha(3, 30, 20), "WEBP", save_all=True, append_images=[with_alpha(4, 30, 20)]),
    *(save(picture(5, 30, 20), "WEBP", exif=exif_with(turn)) for turn in range(2, 9)),
]


@pytest.fixture(autouse=True)
def pillows_switches_are_restored(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", PngImagePlugin.MAX_TEXT_CHUNK)


def is_decoded_in_place(data, options):
    placed = reading.decode_in_place(data, options, LIMITS, lambda shape: np.empty(shape, np.uint8))
    if placed:
        image, losses = reading.decode(data, options, LIMITS)
        assert_same(placed[0], np.asarray(image))
        assert placed[1] == losses
    return bool(placed)


@pytest.mark.parametrize("mode", ["RGB", "unchanged"])
def test_stills_are_decoded_in_place_and_others_left(mode):
    assert all(is_decoded_in_place(data, Options(mode=mode)) for data in STILLS)
    assert not any(is_decoded_in_place(data, Options(mode=mode)) for data in OTHERS)
    assert is_decoded_in_place(OTHERS[-1], Options(exif=False, mode=mode))


def damaged(draw):
    data = bytearray(draw.choice(STILLS))
    chunks, at = [], 12
    while at < len(data):
        size = struct.unpack_from("<I", data, at + 4)[0]
        chunks.append((data[at : at + 4], data[at + 8 : at + 8 + size]))
        at += 8 + size + size % 2
    name, body = chunks[index := draw.randrange(len(chunks))]
    match draw.randrange(6):
        case 0:
            chunks[index] = name, body[: -draw.randint(1, 12)]
        case 1:
            chunks.insert(draw.randint(0, len(chunks)), chunks[index])
        case 2:
            chunks.insert(draw.randint(0, len(chunks) - 1), chunks.pop(index))
        case 3:
            body[draw.randrange(min(len(body), 10))] ^= 1 << draw.randrange(8)
        case 4:
            body[draw.randrange(len(body))] = draw.randrange(256)
        case 5:
            data[draw.randrange(4, 30)] ^= 1 << draw.randrange(8)
            return bytes(data) + draw.randbytes(draw.randrange(20))
    body = b"".join(n + struct.pack("<I", len(b)) + b + bytes(len(b) % 2) for n, b in chunks)
    return b"RIFF" + struct.pack("<I", len(body) + 4) + b"WEBP" + body


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count", [3000, pytest.param(60_000, marks=pytest.mark.slow)])
def test_a_damaged_file_has_pillows_pixels_or_is_left_to_it(count):
    draw, modes = random.Random(count), [Options(), Options(mode="unchanged")]
    taken = Counter(is_decoded_in_place(damaged(draw), draw.choice(modes)) for _ in range(count))
    assert min(taken[True], taken[False]) > count / 5


def test_through_an_engine(engine):
    files = [*STILLS, save(picture(6, 300, 200), "WEBP"), *OTHERS]
    for data, copy in zip(files, engine.read(files), strict=True):
        assert_same(copy.numpy(), reference(data))
    assert engine.stats()["lossy_conversions"] == {"alpha_dropped": 7, "first_frame_only": 1}
    for data in STILLS[::2]:
        png = save(Image.open(io.BytesIO(data)), "PNG")
        for options in (
            {"background": (9, 99, 199)},
            {"mode": "unchanged"},
            {"store_size": 10},
            {"store_size": 10, "mode": "unchanged"},
            {"store_size": 99, "mode": "unchanged"},
        ):
            ours, expected = engine.read([data, png], **options)
            assert_same(ours.numpy(), expected.numpy(), str(options))


def test_without_the_binding(open_engine, tmp_path, monkeypatch):
    (tmp_path / "imagecodecs.py").write_text("raise ImportError")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr("warmpix.codecs.pillow.launcher._launchers", {})
    assert_same(open_engine("cpu").get(STILLS[0]).numpy(), reference(STILLS[0]))


def test_a_worker_lets_go_of_a_large_images_memory(open_engine, monkeypatch):
    workers = []
    before_each_decode(monkeypatch, lambda worker, data: workers.append(worker))
    engine = open_engine("cpu", pillow_threads=1)

    def mapped():
        maps = psutil.Process(workers[0].pid).memory_maps()
        return sum(part.size for part in maps if "warmpix-pillow" in part.path)

    engine.add(STILLS[0])
    assert mapped() > 0
    assert not engine.add(save(Image.new("L", (3400, 3400)), "BMP"))[0].error
    assert mapped() == 0
