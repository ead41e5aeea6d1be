"""Greyscale of more than 8 bits."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import warmpix
from tests.support.images import assert_same, exif_with, save

VALUES = np.random.default_rng(0).integers(0, 1 << 16, (6, 10), np.uint16)
HIGH = (VALUES >> 8).astype(np.uint8)


def tiff(values, order="<", *, bits=None, packed=None, white_is_zero=False, deflate=False):
    strip = packed or values.astype(values.dtype.newbyteorder(order)).tobytes()
    strip = zlib.compress(strip) if deflate else strip
    height, width = values.shape
    tags = {256: width, 257: height, 258: bits or 8 * values.itemsize, 259: 8 if deflate else 1}
    tags |= {262: int(not white_is_zero), 273: 8, 277: 1, 278: height, 279: len(strip)}
    tags[339] = 1 + "uif".index(values.dtype.kind)
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(strip))
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items()]
    return b"".join([head, strip, struct.pack(f"{order}H", len(tags)), *entries, bytes(4)])


def rgb(levels):
    return np.dstack([levels] * 3).astype(np.uint8)


FILES = {
    "PNG": save(Image.fromarray(VALUES), "PNG"),
    "TIFF": tiff(VALUES),
    "big-endian TIFF": tiff(VALUES, ">"),
    "deflated TIFF": tiff(VALUES, deflate=True),
    "deflated big-endian TIFF": tiff(VALUES, ">", deflate=True),
    "negative TIFF": tiff(~VALUES, white_is_zero=True),
    "PGM": b"P5 10 6 65535\n" + VALUES.astype(">u2").tobytes(),
    "plain PGM": b"P2 10 6 65535\n" + " ".join(map(str, VALUES.flat)).encode(),
}


def test_16_bits_give_their_high_byte(engine):
    for name, data in FILES.items():
        with engine.get(data) as image:
            assert_same(image.numpy(), rgb(HIGH), f"in the {name}")
        by_kernels = name == "PNG" and engine.decoder == "cuda"
        assert image.decoder == ("cuda_high_byte" if by_kernels else "pillow_high_byte")
    assert engine.stats()["lossy_conversions"] == {"high_byte_only": len(FILES)}


def test_that_is_what_opencv_reads(open_engine):
    cv2, engine = pytest.importorskip("cv2"), open_engine("cpu")
    signed = [(VALUES >> 1).astype(np.int16), ">"]
    others = [tiff(signed[0]), tiff(*signed), tiff(*signed, deflate=True)]
    for data in [*FILES.values(), *others]:
        expected = cv2.imdecode(np.frombuffer(data + b"\n", np.uint8), cv2.IMREAD_COLOR)
        assert_same(engine.get(data).numpy(), expected)


def test_fewer_bits_span_the_whole_range_too(open_engine):
    twelve = tiff(VALUES[:1, :4], bits=12, packed=bytes.fromhex("00001f 800fff"))
    engine = open_engine("cpu")
    for data in (twelve, b"P2 4 1 1023 0 4 512 1023"):
        assert_same(engine.get(data).numpy(), rgb([[0, 1, 128, 255]]))


def test_heic_of_10_bits(open_engine):
    heif, file = pytest.importorskip("pillow_heif"), io.BytesIO()
    heif.from_bytes("I;16", (64, 64), np.full((64, 64), 0x6080, np.uint16).tobytes()).save(file)
    assert_same(open_engine("cpu").get(file.getvalue()).numpy(), rgb(np.full((64, 64), 0x60)))


def test_only_the_very_value_is_transparent(open_engine):
    values = np.array([[0x1234, 0x1235, 0x12, 0x34, 0xFFFF]], np.uint16)
    data, engine = save(Image.fromarray(values), "PNG", transparency=0x1234), open_engine("cpu")
    assert_same(engine.get(data).numpy(), expected := rgb(values >> 8))
    expected[0, 0] = 9, 99, 199
    assert_same(engine.get(data, background=(9, 99, 199)).numpy(), expected)
    assert engine.stats()["lossy_conversions"] == {"high_byte_only": 2, "alpha_dropped": 1}


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_it_is_turned_upright(open_engine, format):
    data = save(Image.fromarray(VALUES), format, exif=exif_with(6))
    assert_same(open_engine("cpu").get(data).numpy(), rgb(np.rot90(HIGH, -1)))


@pytest.mark.parametrize(
    ("dtype", "order"), [("i4", "<"), ("i4", ">"), ("u4", "<"), ("f4", "<"), ("f4", ">")]
)
def test_32_bits_that_fit_a_byte_are_kept(open_engine, dtype, order):
    engine = open_engine("cpu")
    for deflate in (False, True):
        with engine.get(tiff(HIGH.astype(dtype), order, deflate=deflate)) as image:
            assert_same(image.numpy(), rgb(HIGH))
    assert (image.decoder, engine.stats()["lossy_conversions"]) == ("pillow", {})


def test_values_that_would_be_lost_are_refused(open_engine):
    engine = open_engine("cpu")
    for dtype, value, name in [
        ("int32", 256, "32-bit"),
        ("int32", -1, "32-bit"),
        ("uint32", 1 << 31, "32-bit"),
        ("float32", 0.5, "float"),
        ("float32", 256, "float"),
        ("float32", np.nan, "float"),
        ("int16", -1, "signed 16-bit"),
    ]:
        with pytest.raises(warmpix.UnsupportedImageError, match=f"^{name} greyscale"):
            engine.get(tiff(np.array([[7, value]], dtype)))
    with pytest.raises(warmpix.UnsupportedImageError, match=r"^float greyscale"):
        engine.get(b"Pf 1 1 -1.0\n" + struct.pack("<f", 0.25))
    assert engine.stats()["lossy_conversions"] == {}
