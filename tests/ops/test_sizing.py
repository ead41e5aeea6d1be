"""Each rule for a resized image's size against its library, on far more sizes than a corpus has."""

import functools
import itertools

import numpy as np
import pytest
from PIL import Image

from tests.support.models import import_torch
from warmpix import Patches, Tiles, Transform
from warmpix.ops.resize.views import axes_for

# Round sizes meet the ties, at which the libraries' roundings differ.
_ROUND = [*range(14, 1400, 42), *range(50, 2100, 150), 256, 448, 512, 800, 896, 1024, 1333]
_RANDOM = np.exp(np.random.default_rng(0).uniform(3.2, 8.4, (3000, 2))).astype(np.int64)
SIDES = np.vstack([list(itertools.product(_ROUND, repeat=2)), _RANDOM])


def compare(spec, rule):
    got = axes_for(SIDES, spec)["resized"].tolist()
    for sides, size in zip(SIDES.tolist(), got, strict=True):
        assert size == [max(int(side), 1) for side in rule(*sides)], f"from {sides}"


def of_model(name):
    pytest.importorskip("torchvision")
    return pytest.importorskip(f"transformers.models.{name}.image_processing_{name}")


@pytest.mark.parametrize(("size", "max_size"), [(224, None), (800, 1333), (None, 640)])
def test_torchvision(size, max_size):
    geometry = pytest.importorskip("torchvision.transforms.v2.functional._geometry")
    rule = geometry._compute_resized_output_size
    compare(Transform(resize=size, max_size=max_size), lambda *sides: rule(sides, size, max_size))


@pytest.mark.parametrize(("name", "longest"), [("timm_shorter", 0), ("timm_longer", 1)])
def test_timm(name, longest):
    torch, size = import_torch(), (256, 329)
    rule = pytest.importorskip("timm.data.transforms").ResizeKeepRatio.get_params
    compare(
        Transform(resize=size, resize_rule=name),
        lambda *sides: rule(torch.empty(3, *sides, device="meta"), size, longest),
    )


@pytest.mark.parametrize("fit", [(256, 256), (100, 448), (700, 3)])
def test_fit_is_pillows_thumbnail(fit):
    class Sized(Image.Image):
        def resize(self, size, *args, **options):
            raise StopIteration(size[::-1])

    def rule(height, width):
        image = Sized()
        image._size = width, height
        try:
            image.thumbnail(fit[::-1], reducing_gap=None)
        except StopIteration as resized:
            return resized.value
        return height, width

    compare(Transform(fit=fit), rule)


def test_detr():
    rule = pytest.importorskip("transformers.image_transforms").get_size_with_aspect_ratio
    spec = Transform(resize=800, max_size=1333, resize_rule="detr")
    compare(spec, lambda *sides: rule(sides, 800, 1333))


def test_the_largest_that_fits():
    utilities = pytest.importorskip("transformers.image_utils")
    rule = utilities.get_image_size_for_max_height_width
    spec = Transform(resize=(700, 1000), resize_rule="longer_floor")
    compare(spec, lambda *sides: rule(sides, 700, 1000))


@pytest.mark.parametrize("side", [1024, 1000])
def test_sam(side):
    rule = of_model("sam").SamImageProcessor()._get_preprocess_shape
    compare(Transform(resize=side, resize_rule="sam"), lambda *sides: rule(sides, side))


@pytest.mark.parametrize("limits", [(28, 3136, 1_003_520), (32, 65_536, 200_704)])
def test_qwen(limits):
    rule, (multiple, least, most) = of_model("qwen2_vl").smart_resize, limits
    spec = Transform(multiple=multiple, min_area=least, max_area=most)
    compare(spec, lambda *sides: rule(*sides, *limits))


@pytest.mark.parametrize("count", [256, 729])
def test_siglip2(count):
    rule = of_model("siglip2").get_image_size_for_max_num_patches
    spec = Transform(resize_rule="patches", patches=Patches(16, count=count))
    compare(spec, functools.partial(rule, patch_size=16, max_num_patches=count))


@pytest.mark.parametrize(("least", "most"), [(1, 12), (3, 40)])
def test_internvl(least, most):
    rule = of_model("got_ocr2").get_optimal_tiled_canvas
    compare(
        Transform(tiles=Tiles(448, least, most)),
        lambda *sides: [448 * count for count in rule(sides, (448, 448), least, most)[::-1]],
    )
