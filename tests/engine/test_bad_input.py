"""Bad files get a named error, and harm nothing else."""

import numpy as np
import pytest
from PIL import ImageFile

import warmpix
from tests.support.images import assert_same, jpeg, picture, reference, save
from tests.support.jpeg_writer import write_jpeg

GOOD = jpeg(0, 120, 90)
FRAME = GOOD.index(b"\xff\xc0")


def patched(offset, replacement):
    at = FRAME + offset
    return GOOD[:at] + replacement + GOOD[at + len(replacement) :]


BAD = [
    (b"", "empty", "empty"),
    (b"<html>404</html>", "not_an_image", "<html>"),
    (b"\xff\xd8", "truncated", "signature"),
    (GOOD[:100], "truncated", "header"),
    (GOOD[:-400], "truncated", "image data"),
    (save(picture(0), "PNG")[:-500], "truncated", "truncated"),
    (patched(4, b"\x0c"), "unsupported", "12-bit"),
    (patched(1, b"\xc5"), "unsupported", "hierarchical"),
    (patched(5, b"\0\0"), "unsupported", "height of 0"),
    (patched(9, b"\2"), "unsupported", "2 components"),
    (patched(14, b"\x31"), "unsupported", "whole numbers"),
    (patched(5, b"\xf0\0\xf0\0"), "too_large", "max_pixels"),
    (patched(12, b"\3"), "corrupt", "corrupt"),
    (b"\xff\xd8\xff\xd9", "corrupt", "corrupt"),
]


def test_bad_files_are_named_and_their_batch_is_unharmed(engine):
    good = [jpeg(seed) for seed in range(len(BAD))]
    results = engine.add([f for pair in zip(good, BAD, strict=True) for f in (pair[0], pair[1][0])])
    for data, result in zip(good, results[::2], strict=True):
        assert_same(engine.get(result.key).numpy(), reference(data))
    for (_, code, words), result in zip(BAD, results[1::2], strict=True):
        assert result.error.code == code
        assert words in str(result.error)
        assert 400 <= result.error.status < 500
    stats = engine.stats()
    assert (stats["entries"], stats["failures"], stats["leased_entries"]) == (
        len(good),
        len(BAD),
        0,
    )


WHOLE = {
    "baseline": GOOD,
    "restarts": jpeg(1, restart_marker_blocks=1),
    "progressive": jpeg(2, progressive=True),
    "three scans": write_jpeg(np.random.default_rng(0), 24, 16, scans=[[0], [1], [2]]),
}


@pytest.mark.parametrize("kind", WHOLE)
@pytest.mark.parametrize("cut", [1, 2])
def test_a_file_lacking_only_its_end_marker_decodes(engine, kind, cut):
    assert_same(engine.get(WHOLE[kind][:-cut]).numpy(), reference(WHOLE[kind]))


@pytest.mark.parametrize("kind", WHOLE)
def test_no_cut_gives_wrong_pixels(engine, kind, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # as many training scripts do
    data = WHOLE[kind]
    at_markers = [i + d for i in range(2, len(data) - 2) if data[i] == 0xFF for d in (0, 2)]
    cuts = sorted({*at_markers, *range(1, len(data), 37), *range(len(data) - 12, len(data) - 2)})
    results = engine.add([data[:cut] for cut in cuts])
    for cut, result in zip(cuts, results, strict=True):
        if result.error is None:
            assert_same(engine.get(result.key).numpy(), reference(data), f"at cut {cut}")
        else:
            assert result.error.code == "truncated", cut


def test_limits(open_engine, device):
    engine = open_engine(device, max_file_size=20_000, max_pixels=64 * 48, max_scans=4)
    too_many = [bytes(20_001), jpeg(0, 65, 48), save(picture(0, 65, 48), "PNG")]
    results = engine.add([jpeg(0), *too_many, jpeg(0, progressive=True)])
    assert results[0].error is None
    names = ["max_file_size", "max_pixels", "max_pixels", "max_scans"]
    for result, name in zip(results[1:], names, strict=True):
        assert isinstance(result.error, warmpix.TooLargeError)
        assert name in str(result.error)


def test_get_and_read_raise(engine):
    with pytest.raises(warmpix.TruncatedImageError):
        engine.get(GOOD[:-400])
    with pytest.raises(warmpix.EmptyImageError, match="source 1: "):
        engine.read([GOOD, b""])
    assert engine.stats()["leased_entries"] == 0


def test_sources_of_the_wrong_type(engine):
    for source in (object(), 7, np.zeros((4, 4, 3), np.uint8)):
        with pytest.raises(warmpix.InvalidArgumentError, match="source 1"):
            engine.add([GOOD, source])
