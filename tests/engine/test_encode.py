"""`encode`, on an engine: what it makes of transforms, options and bad sources."""

import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import warmpix
from tests.support.images import jpeg, picture, reference_image, save
from tests.support.queued import QueuedDevice
from warmpix import Transform

FILES = [jpeg(seed, 30 + 17 * seed, 90 - 11 * seed) for seed in range(6)]


def saved(pixels, **options):
    return save(Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels), **options)


def test_fit_makes_pillows_thumbnails(engine):
    expected = []
    for file in FILES:
        image = reference_image(file)
        image.thumbnail((80, 70), Image.Resampling.BICUBIC, reducing_gap=None)
        expected.append(save(image, quality=85))
    files = engine.encode(FILES, Transform(fit=(70, 80), filter="bicubic"), 85)
    assert files == expected
    assert {type(file) for file in files} == {bytes}
    assert engine.encode([]) == []


@pytest.mark.parametrize(
    ("fields", "items"),
    [
        ({}, {}),
        ({"resize": 24, "channels": "L"}, {"flips": [True, False] * 3}),
        ({"resize": 20, "pad": (64, 70), "fill": (9, 99, 199)}, {}),
        ({"crop": 40, "layout": "channels_last"}, {"boxes": [(2, 3, 30, 20)] * 6}),
        ({"augment": [{"step": "resize", "size": (20, 30)}, {"step": "equalize", "p": 0.5}]}, {}),
    ],
)
def test_files_are_those_of_a_batchs_rows(engine, fields, items):
    whole = {"ragged": True} if "pad" not in fields and "crop" not in fields else {}
    rows = engine.batch(FILES, Transform(**fields | whole), seeds=range(6), **items).split()
    files = engine.encode(FILES, Transform(**fields), subsampling=1, seeds=range(6), **items)
    rows = [row.as_stored().numpy() for row in rows]
    assert files == [saved(row, subsampling=int(row.shape[2] == 3)) for row in rows]


def test_grey_and_colour_images_may_be_mixed_and_made_in_parts(open_engine, device):
    engine = open_engine(device, scratch_budget="1MiB")
    files = [save(picture(n).convert("L" if n % 3 else "RGB"), "PNG") for n in range(9)]
    steps = [{"step": "resize", "size": (150, 200)}, {"step": "equalize", "p": 0.5}]
    spec = Transform(augment=steps, erase=[{"p": 1}])
    rows = [engine.batch(file, spec, seeds=[n], mode="unchanged") for n, file in enumerate(files)]
    made = engine.encode(files, spec, seeds=range(9), mode="unchanged")
    assert made == [saved(row.numpy()[0]) for row in rows]


@pytest.mark.parametrize("seed", range(4))
def test_it_is_right_in_any_order_of_streams_and_waits_for_none_of_the_callers(open_engine, seed):
    device = QueuedDevice(seed)
    engine = open_engine(device, decoder="pillow")
    device.stall(device.default_stream)
    assert engine.encode(FILES[seed]) == [save(reference_image(FILES[seed]))]
    assert device.stalled


def test_a_limit_on_the_size_of_files_cuts_none_short(open_engine):
    engine, limits = open_engine("cpu"), resource.getrlimit(resource.RLIMIT_FSIZE)
    keys = [result.key for result in engine.add(FILES)]
    resource.setrlimit(resource.RLIMIT_FSIZE, (700, limits[1]))
    try:
        files = engine.encode(keys)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files == [save(reference_image(file)) for file in FILES]


def test_each_bad_source_fails_alone(engine):
    grey, colour = picture(1).convert("L"), picture(2)
    alpha, long = colour.convert("RGBA"), Image.new("L", (65501, 1))
    sources = [b"junk", *(save(image, "PNG") for image in (grey, alpha, colour, long))]
    files = engine.encode(sources, mode="unchanged", on_error="skip")
    assert (files, files.indices) == ([save(grey), save(colour)], [1, 3])
    codes = {place: error.code for place, error in files.errors.items()}
    assert codes == {0: "not_an_image", 2: "unsupported", 4: "unsupported"}
    with pytest.raises(warmpix.UnsupportedImageError, match=r"source 1: .* alpha"):
        engine.encode(sources[1:], mode="unchanged")
    files = engine.encode(FILES, Transform(pad=(85, 70)), on_error="skip")
    assert (len(files), files.indices) == (2, [1, 2])


@pytest.mark.parametrize(
    "arguments",
    [
        {"quality": 101},
        {"quality": 0.9},
        {"subsampling": "4:1:1"},
        {"subsampling": True},
        {"transform": Transform(dtype="float32")},
        {"transform": Transform(pad="largest")},
    ],
)
def test_wrong_arguments_are_refused(open_engine, arguments):
    with pytest.raises(warmpix.InvalidArgumentError):
        open_engine("cpu").encode(FILES, **arguments)


def test_threads_may_share_an_engine(engine):
    with ThreadPoolExecutor(3) as threads:
        made = list(
            threads.map(lambda quality: engine.encode(FILES, None, quality), range(0, 99, 19))
        )
    pixels = [np.asarray(reference_image(file)) for file in FILES]
    assert made == [[saved(one, quality=q) for one in pixels] for q in range(0, 99, 19)]
