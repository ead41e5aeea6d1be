"""The nvjpeg and pynvjpeg back ends. Without a GPU, stand-ins take the libraries' places."""

import sys
import types

import numpy as np
import pytest

import warmpix
from tests.conftest import GPU
from tests.engine.test_bad_input import BAD
from tests.support.emulated import EmulatedDevice
from tests.support.images import assert_same, corpus, exif_with, jpeg, picture, reference, save
from tests.support.masks import png_in, unchanged
from tests.support.pipeline import expected_batch
from tests.support.queued import open_engine_on


class FakePynvjpeg:
    def decode(self, data):
        if b"refuse me" in data:
            raise ValueError
        return np.ascontiguousarray(reference(data, exif=False)[..., ::-1])


@pytest.fixture(params=["emulated", GPU])
def where(request):
    return request.param


@pytest.fixture(params=["nvjpeg", "pynvjpeg"])
def other(request, where, monkeypatch):
    """An engine with one of the two."""
    if where == "emulated":
        monkeypatch.setitem(sys.modules, "nvjpeg", types.SimpleNamespace(NvJpeg=FakePynvjpeg))
        engine = open_engine_on(EmulatedDevice(), "1GiB", decoder=request.param)
    else:
        if request.param == "pynvjpeg":
            pytest.importorskip("nvjpeg")
        engine = warmpix.Engine(where, "1GiB", decoder=request.param)
    with engine:
        yield engine


def assert_close(got, expected, note=""):
    """nvJPEG repeats chroma samples where Pillow interpolates, so only brightness is near."""
    assert got.shape == expected.shape, note
    difference = got.astype(int) - expected
    assert np.abs(difference @ (0.299, 0.587, 0.114)).mean() < 2, note
    assert np.abs(difference).mean() < 20, note


def test_miss_then_hit_with_a_fallback_for_each_image(other):
    name = other.decoder
    ours = "cuda" if name == "nvjpeg" else "pillow"
    cases = {jpeg(n, 90 + n, 70, subsampling=n % 3): name for n in range(9)}
    cases[jpeg(0, exif=exif_with(6))] = "cuda" if name == "nvjpeg" else name
    cases[jpeg(0, progressive=True)] = "cuda" if name == "nvjpeg" else name
    cases[save(picture(0).convert("CMYK"))] = ours
    cases[save(picture(0), keep_rgb=True)] = ours
    cases[jpeg(0)[:-2]] = ours
    cases[save(picture(0), "PNG")] = ours
    cases[save(picture(0), "BMP")] = "pillow"
    results = other.add([*cases, *(data for data, _, _ in BAD)])
    assert [r.decoder for r in results[: len(cases)]] == list(cases.values())
    assert [r.error.code for r in results[len(cases) :]] == [code for _, code, _ in BAD]
    for data, decoder in cases.items():
        with other.get(data) as hit:
            assert hit.cached
            expected = reference(data if data[-2:] != jpeg(0)[-4:-2] else jpeg(0))
            (assert_close if decoder == name else assert_same)(hit.numpy(), expected)


@pytest.mark.parametrize("where", ["emulated"])
def test_a_file_that_the_library_refuses_goes_to_pillow_alone(other):
    files = [jpeg(n, comment="refuse me" if n in (2, 5) else "") for n in range(7)]
    decoders = [result.decoder for result in other.add(files)]
    assert decoders == ["pillow" if n in (2, 5) else other.decoder for n in range(7)]
    assert_same(other.batch(files).numpy(), expected_batch(files, warmpix.Transform()))


def test_paths_and_a_reduced_size(other, tmp_path):
    (tmp_path / "a.jpg").write_bytes(jpeg(0, 200, 100))
    with other.get(tmp_path / "a.jpg", store_size=50) as image:
        assert image.decoder == other.decoder
        expected = expected_batch([jpeg(0, 200, 100)], warmpix.Transform(resize=50))
        assert_close(image.numpy(), expected[0])


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["cuda:0"])
def test_corpus(other):
    rows = corpus("photos") + corpus("conformance")
    for row, result in zip(rows, other.add([row["data"] for row in rows]), strict=True):
        if row.get("pillow_result", "ok") == "ok" and "bad_exif" not in row["file"]:
            got, expected = other.get(result.key).numpy(), reference(row["data"])
            if "sharp-chroma" not in row.get("kinds", "") and min(expected.shape[:2]) > 40:
                assert_close(got, expected, row["file"])
    assert other.stats()["decodes_by_decoder"][other.decoder] > 130


def test_unchanged_grey_is_left_to_a_decoder_that_writes_one_channel(other):
    files = [save(picture(0).convert("L")), png_in("P", 0), jpeg(0)]
    results = other.add(files, mode="unchanged")
    ours = "cuda" if other.decoder == "nvjpeg" else "pillow"
    assert [result.decoder for result in results] == [ours, ours, other.decoder]
    grey, mask, colour = (tensor.numpy() for tensor in other.read(files, mode="unchanged"))
    assert_same(grey, unchanged(files[0]))
    assert_same(mask, unchanged(files[1]))
    assert_close(colour, reference(files[2]))
