"""`Engine.transform` makes of a caller's tensors what `batch` makes of cached images."""

import numpy as np
import pytest

import warmpix
from tests.support.images import assert_same, picture, save
from tests.support.masks import png_in, unchanged
from tests.support.models import import_torch
from tests.support.server import Server
from warmpix import Tiles, Transform

FILES = [save(picture(seed, 41 + seed, 30), "PNG") for seed in range(4)]
PIXELS = list(map(unchanged, FILES))
SPECS = [
    Transform(resize=20, crop=16, dtype="float16", layout="NCHW", mean=0.5),
    Transform(augment=[{"step": "equalize", "p": 0.5}], ragged=True),
    Transform(tiles=Tiles(8), arithmetic="opencv"),
]


@pytest.mark.parametrize("spec", SPECS)
def test_tensors_leases_and_copies_give_the_batch_of_their_files(engine, on_device, spec):
    call = {"seeds": range(4), "flips": [True, False] * 2}
    expected = engine.batch(FILES, spec, **call)
    for images in list(map(on_device, PIXELS)), list(map(engine.get, FILES)), engine.read(FILES):
        got = engine.transform(images, spec, **call)
        assert_same(got.numpy(), expected.numpy())
        assert np.array_equal(got.geometry.box, expected.geometry.box)
    assert [(r.key, r.shape) for r in got.results] == [(None, pixels.shape) for pixels in PIXELS]


def test_images_may_lie_at_any_address(engine, on_device):
    stack = np.stack([pixels[:29, :41] for pixels in PIXELS])  # of an odd number of bytes each
    expected = [engine.transform(on_device(one.copy()), SPECS[0]).numpy()[0] for one in stack]
    assert_same(engine.transform(on_device(stack), SPECS[0]).numpy(), np.stack(expected))


def test_a_batch_can_be_transformed_again(engine):
    first, spec = engine.batch(FILES, Transform(crop=30)), Transform(resize=9)
    expected = engine.batch(FILES, spec, boxes=first.geometry.box)
    assert_same(engine.transform(first, spec).numpy(), expected.numpy())


def test_two_axes_are_one_channel_and_a_lease_keeps_its_palette(engine, on_device):
    grey, palette, spec = png_in("L", 0), png_in("P", 0), Transform(resize=20)
    flat, lease = on_device(unchanged(grey)[..., 0]), engine.get(palette, mode="unchanged")
    expected = engine.batch([grey, palette], spec, mode="unchanged")
    assert_same(engine.transform([flat, lease], spec).numpy(), expected.numpy())


def test_a_clients_lease_has_the_channels_of_its_shape(open_engine):
    files, engine = [png_in(mode, 0) for mode in ("L", "LA", "RGBA")], open_engine("cpu")
    with Server("--device", "cpu") as server, warmpix.Client(server.url) as client:
        for data in files:
            lease = client.get(data, mode="unchanged")
            assert_same(engine.transform(lease).numpy()[0], unchanged(data))


def test_torch_tensors_come_in_and_go_out(engine):
    torch = import_torch()
    images = [torch.from_numpy(pixels).to(engine.device) for pixels in PIXELS]
    out = torch.empty((4, 3, 16, 16), dtype=torch.float16, device=engine.device)
    engine.transform(images, SPECS[0], out=out)
    assert_same(out.cpu().numpy(), engine.batch(FILES, SPECS[0]).numpy())


def test_a_read_only_array_is_taken(open_engine):
    pixels = np.asarray(picture(0))
    assert_same(open_engine("cpu").transform(pixels).numpy()[0], pixels)


def test_an_image_past_the_limit_fails_alone(open_engine):
    engine = open_engine("cpu", max_pixels=30 * 42)
    batch = engine.transform(PIXELS, Transform(crop=5), on_error="skip")
    assert (batch.indices, batch.shape) == ([0, 1], (2, 5, 5, 3))
    with pytest.raises(warmpix.TooLargeError, match=r"43x30; max_pixels"):
        engine.transform(PIXELS, Transform(crop=5))
    assert engine.transform([], Transform(crop=5)).shape == (0, 5, 5, 3)


def test_what_is_no_image_is_named(engine, on_device):
    good = on_device(PIXELS[0])
    for images, words in [
        (FILES[0], "a tensor or a list"),
        ([good, FILES[0]], "image 1 cannot be taken through DLPack"),
        (good.astype(np.float32), "images is float32"),
        ([good.transpose(2, 0, 1).copy()], r"image 0 is uint8 \(3, 30, 41\)"),
        (good[:, ::2], "C-ordered"),
        (good[:0], "at least one pixel"),
        (engine.batch(FILES[0], Transform(layout="channels_last")), "C-ordered"),
    ]:
        with pytest.raises(warmpix.InvalidArgumentError, match=words):
            engine.transform(images)
