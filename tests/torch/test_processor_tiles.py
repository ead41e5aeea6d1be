"""The processors that pad samples of tiles, read for files and recorded for PIL images."""

import io
import sys

import numpy as np
import pytest
from PIL import Image

import warmpix
from tests.support.images import picture, save
from tests.support.models import MADE, import_torch, opened

torch = import_torch()
pytest.importorskip("torchvision")
pytest.importorskip("transformers")

from tests.support.processors import assert_same_inputs, build  # noqa: E402
from warmpix.frontends.recorder.processors import _PixelValues  # noqa: E402
from warmpix.frontends.transformers import tiling_of  # noqa: E402
from warmpix.torch import Processor  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:the device's first batch differs")

_GRIDS = [[16 * rows, 16 * columns] for rows in (1, 2, 3) for columns in (1, 2, 4)]
_EDGES = {"size": {"longest_edge": 51}, "max_image_size": {"longest_edge": 16}}
SMALL = {
    "Idefics3": _EDGES,
    "SmolVLM": _EDGES,
    "LlavaOnevision": {"size": {"height": 16, "width": 16}, "image_grid_pinpoints": _GRIDS},
}
SLIVERS = [save(picture(0, *size, noise=120), "PNG") for size in [(1, 90), (90, 1), (2, 200)]]
ONE_EACH = [[data] for data in MADE]

names = pytest.mark.parametrize("name", SMALL)


def small(name):
    return build(name, **SMALL[name])


def each(function, files):
    return [each(function, one) for one in files] if type(files) is list else function(files)


def expected_for(reference, files, **keywords):
    return reference(each(opened, files), return_tensors="pt", **keywords)


def calls_for(name):
    calls = [(ONE_EACH, {}), (MADE[:3], {}), (MADE[1], {}), ([[], MADE[:1], [], MADE[1:2]], {})]
    others = [{"do_normalize": False}, {"do_rescale": False, "do_normalize": False}]
    if name != "LlavaOnevision":
        calls.append(([MADE[:3], [], MADE[3:5]], {"return_row_col_info": True}))
        one_tile = {"size": {"longest_edge": 16}, "return_row_col_info": True}
        others += [{"do_resize": False}, {"do_image_splitting": False}, one_tile]
    return calls + [(ONE_EACH[1:4], keywords) for keywords in others]


@names
def test_files_are_read(engine, name, monkeypatch):
    monkeypatch.delattr("warmpix.torch.processor._Runner._recorded")
    processor = Processor(reference := small(name), engine)
    for files, keywords in [*calls_for(name), (SLIVERS, {})]:
        expected = expected_for(reference, files, **keywords)
        assert_same_inputs(processor(files, **keywords), expected, engine.device, keywords)
    got = Processor(reference, engine, dtype=torch.bfloat16)(ONE_EACH)
    assert_same_inputs(got, expected_for(reference, ONE_EACH).to(torch.bfloat16), engine.device)


@names
def test_pil_images_are_recorded(engine, name, monkeypatch):
    made, tiles = [], _PixelValues._tiles
    monkeypatch.setattr(_PixelValues, "_tiles", lambda *given: made.append(1) or tiles(*given))
    processor = Processor(reference := small(name), engine)
    for files, keywords in calls_for(name):
        got = processor(each(lambda data: Image.open(io.BytesIO(data)), files), **keywords)
        images = each(lambda data: Image.open(io.BytesIO(data)), files)
        expected = reference(images, return_tensors="pt", **keywords)
        assert_same_inputs(got, expected, engine.device, keywords)
    assert len(made) >= len(calls_for(name)) - 1  # one call may give bytes
    assert all("alpha_composite" in reason for reason in processor.report()["reasons"])


def test_what_is_not_tiled_runs_the_processors_own_code(open_engine):
    engine, other_tiles = open_engine("cpu"), {"image_grid_pinpoints": [[32, 16], [16, 48]]}
    for name, files, keywords in [
        ("LlavaOnevision", [MADE[:2], MADE[2:3]], {}),
        ("LlavaOnevision", MADE[:2], other_tiles | {"size": {"height": 16, "width": 8}}),
        ("SmolVLM", ONE_EACH[:2], {"size": {"height": 20, "width": 40}}),
        ("SmolVLM", ONE_EACH[:1], {"do_pad": False}),
    ]:
        got = Processor(small(name), engine)(files, **keywords)
        assert_same_inputs(got, expected_for(small(name), files, **keywords), "cpu")


@pytest.mark.parametrize("name", ["SmolVLM", "LlavaOnevision"])
def test_the_sizes_are_the_librarys(name):
    reference = build(name)
    library, sides = sys.modules[type(reference).__module__], np.random.default_rng(0)
    sides = np.vstack([sides.integers(2, 5000, (1500, 2)), sides.integers(1, 40, (1500, 2)) * 96])
    grids = tiling_of(reference, {}).grids(sides)
    reference.resize = lambda image, size, resample: [size.height, size.width]
    rows = zip(*(sizes.tolist() for sizes in (*grids.sizes[:2], grids.canvases)), strict=True)
    for size, resized, canvas in rows:
        image = torch.empty(3, *size, device="meta")
        if name == "SmolVLM":
            assert resized == list(library.get_resize_output_image_size(image, 4 * 364))
            image = torch.empty(3, *resized, device="meta")
            assert canvas == reference.resize_for_vision_encoder(image, 364)
        else:
            best = library.select_best_resolution(size, reference.image_grid_pinpoints)
            assert canvas == list(best)
            assert resized == reference._resize_for_patching(image, best, None, "channels_first")


@pytest.mark.parametrize("name", ["SmolVLM", "LlavaOnevision"])
def test_in_parts_and_without_a_cache(open_engine, device, name):
    engine = open_engine(device, 0, scratch_budget="1MiB")
    sizes = {"size": {"longest_edge": 200}, "max_image_size": {"longest_edge": 64}}
    if name == "LlavaOnevision":
        sizes = {"size": {"height": 64, "width": 64}, "image_grid_pinpoints": [[192, 256]]}
    reference = build(name, **sizes)
    got = Processor(reference, engine)(ONE_EACH * 2)
    assert_same_inputs(got, expected_for(reference, ONE_EACH * 2), engine.device)


def test_bad_calls_keep_nothing(open_engine):
    engine = open_engine("cpu", max_pixels=401 * 277)
    processor = Processor(small("SmolVLM"), engine)
    with pytest.raises(warmpix.NotAnImageError, match="source 2"):
        processor([MADE[:2], [b"junk"]])
    wide = {"size": {"longest_edge": 400}, "max_image_size": {"longest_edge": 8}}
    large = Processor(build("SmolVLM", **wide), open_engine("cpu", max_pixels=400 * 399))
    with pytest.raises(warmpix.TooLargeError, match="source 1"):
        large([MADE[:1], MADE[2:3]])
    with pytest.raises(warmpix.InvalidArgumentError, match="neither boxes nor flips"):
        processor(MADE[:1], flips=[True])
    with pytest.raises(warmpix.InvalidArgumentError, match="no Batch"):
        processor.batch(MADE[:1])
    keys = [[result.key] for result in engine.add(MADE[:2], background=(255, 255, 255))]
    assert_same_inputs(processor(keys), expected_for(small("SmolVLM"), ONE_EACH[:2]), "cpu")
    for one in (engine, large.engine):
        one.clear()
        assert one.stats()["used_bytes"] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["SmolVLM", "LlavaOnevision"])
def test_the_tiles_are_valid_on_a_busy_side_stream(open_engine, name):
    """Without a cache, so that the next call's images would take the memory of the first's."""
    processor, side = Processor(small(name), open_engine("cuda:0", 0)), torch.cuda.Stream()
    processor(ONE_EACH[::-1])
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        got = {key: tensor.clone() for key, tensor in processor(ONE_EACH).items()}
    processor(ONE_EACH[::-1])
    side.synchronize()
    expected = expected_for(small(name), ONE_EACH)
    assert_same_inputs(got, dict(expected), "cuda:0")
