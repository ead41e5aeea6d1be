"""`Transform.like` against torchvision's and timm's own pipelines."""

import importlib
import json
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import warmpix
from tests.support.images import jpeg, reference_image, save
from tests.support.models import (
    FLOATS,
    MADE,
    assert_same_tensor,
    corpus_batches,
    default_dtype,
    folder_of,
    import_torch,
    published,
    resize_v2_through_floats,
)
from warmpix import Transform
from warmpix.frontends.transform import IMAGENET_MEAN, IMAGENET_STD

torch = import_torch()
torchvision = pytest.importorskip("torchvision")
v1, v2 = torchvision.transforms, pytest.importorskip("torchvision.transforms.v2")
Mode, models = v1.InterpolationMode, torchvision.models

pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")

ALL_LEVELS = save(Image.fromarray(np.arange(256, dtype=np.uint8).reshape(16, 16)), "PNG")


def v1_floats():
    return v1.ToTensor(), v1.Normalize(IMAGENET_MEAN, IMAGENET_STD)


def v2_floats():
    scaled = v2.ToDtype(torch.float32, scale=True)
    return v2.ToImage(), scaled, v2.Normalize(IMAGENET_MEAN, IMAGENET_STD)


def v2_on_tensors(size, mode):
    if mode == Mode.LANCZOS and torchvision.__version__ < "0.27":
        pytest.skip("this torchvision has no Lanczos for tensors")
    return v2.Compose([v2.Resize(size, mode), v2.CenterCrop(size * 7 // 8), *v2_floats()])


def timms(size, **options):
    return pytest.importorskip("timm.data").create_transform(size, **options)


def weights(size, **more):
    return models.ResNet50_Weights.DEFAULT.transforms(crop_size=size, resize_size=size + 8, **more)


# By name: the input, and a function from a side to the pipeline.
PIPELINES = {
    "v1": ("pil", lambda n: v1.Compose([v1.Resize(n + 9), v1.CenterCrop(n), *v1_floats()])),
    "v1-lanczos": ("pil", lambda n: v1.Compose([v1.Resize((n, n), Mode.LANCZOS), *v1_floats()])),
    "v1-max-size": (
        "pil",
        lambda n: v1.Compose([v1.Resize(n, max_size=n + n // 3), *v1_floats()]),
    ),
    "v1-tensor": (
        "tensor",
        lambda n: torch.nn.Sequential(
            v1.Resize([n], Mode.BICUBIC), v1.CenterCrop([n]), v1.ConvertImageDtype(torch.float32)
        ),
    ),
    "v2": (
        "pil",
        lambda n: v2.Compose([v2.Resize(n, Mode.BICUBIC), v2.CenterCrop(n), *v2_floats()]),
    ),
    "v2-longer": ("pil", lambda n: v2.Compose([v2.ToImage(), v2.Resize(None, max_size=n)])),
    "v2-bilinear": ("tensor", lambda n: v2_on_tensors(n, Mode.BILINEAR)),
    "v2-bicubic": ("tensor", lambda n: v2_on_tensors(n, Mode.BICUBIC)),
    "v2-lanczos": ("tensor", lambda n: v2_on_tensors(n, Mode.LANCZOS)),
    "grey-first": (
        "pil",
        lambda n: v1.Compose(
            [v1.Grayscale(), v1.Resize((n, n)), v1.ToTensor(), v1.Normalize([0.4], [0.3])]
        ),
    ),
    "grey-last": ("pil", lambda n: v2.Compose([v2.Resize((n, n)), v2.Grayscale(3), *v2_floats()])),
    "weights": ("pil", weights),
    "weights-tensor": ("tensor", weights),
    "timm-center": ("pil", lambda n: timms(n, interpolation="bicubic", crop_pct=0.95)),
    "timm-oblong": ("pil", lambda n: timms((3, n, n + 20))),
    "timm-squash": ("pil", lambda n: timms(n, crop_mode="squash")),
    "timm-border": ("pil", lambda n: timms(n, crop_mode="border", interpolation="bicubic")),
}


def compare(engine, pipeline, files, input="pil"):
    spec = Transform.like(pipeline, input=input)
    if spec.output_size is None:
        spec = Transform(**spec.to_dict(), ragged=True)
    for data, got in zip(files, engine.batch(files, spec).split(), strict=True):
        image = reference_image(data)
        expected = pipeline(v1.functional.pil_to_tensor(image) if input == "tensor" else image)
        if not torch.is_tensor(expected):
            expected = torch.from_numpy(np.array(expected))
        assert_same_tensor(torch.from_dlpack(got), expected, f"at {image.size} for {pipeline}")


@pytest.mark.parametrize("name", PIPELINES)
def test_made_pictures(engine, name):
    input, make = PIPELINES[name]
    for side in (29, 70):
        compare(engine, make(side), MADE, input)


@pytest.mark.parametrize("name", PIPELINES)
def test_the_corpus(kernels, kernel_device, name):
    input, make = PIPELINES[name]
    for files in corpus_batches(kernel_device, name):
        compare(kernels, make(224), files, input)


@pytest.fixture
def open_clip(monkeypatch):
    """Its transforms, without its models and what those need."""
    package = types.ModuleType("open_clip")
    package.__path__ = [str(folder_of("open_clip"))]
    monkeypatch.setitem(sys.modules, "open_clip", package)
    return importlib.import_module("open_clip.transform")


@pytest.mark.parametrize("mode", ["shortest", "longest", "squash"])
def test_open_clip(engine, open_clip, mode):
    for size in (32, (29, 70)):
        made = open_clip.image_transform(size, False, resize_mode=mode, fill_color=9)
        compare(engine, made, MADE)


class Preset:
    """As in torchvision's reference scripts."""

    def __init__(self, *steps):
        self.steps = v1.Compose(steps)

    def __call__(self, img):
        return self.steps(img)


def test_steps_that_are_known_by_their_code(engine):
    class Flipping(Preset):
        def __call__(self, img):
            return self.steps(img).flip(2)

    def to_rgb(picture):
        return picture.convert("RGB")

    for step in (to_rgb, v1.Lambda(lambda x: x.convert("RGB"))):
        compare(engine, Preset(v1.Resize(20), v1.Grayscale(), step, *v1_floats()), MADE)
    for other in (Flipping(*v1_floats()), lambda x: x.convert("L"), Preset(v1.ToTensor(), to_rgb)):
        with pytest.raises(warmpix.InvalidArgumentError, match="none of the steps"):
            Transform.like(other)


def test_other_steps(engine):
    half = [v2.ToImage(), v2.ToDtype(torch.float16, scale=True)]
    for pipeline in [
        *(v1.Resize(31, mode) for mode in (Mode.NEAREST, Mode.NEAREST_EXACT, Mode.BOX, 5)),
        v1.Compose([v1.Compose([v1.CenterCrop((61, 90))]), v1.PILToTensor()]),
        v1.Compose([v1.ToTensor(), v1.CenterCrop(55), v1_floats()[1]]),
        v1.Compose([v1.PILToTensor(), v1.ConvertImageDtype(torch.bfloat16)]),
        v2.Compose([v2.RGB(), v2.Identity(), *half, v2.ToPureTensor()]),
        v2.Compose([v2.Grayscale(), v2.RGB(), v2.PILToTensor(), v2.ToDtype(torch.float32)]),
        v2.Compose([v2.ToImage(), v2.ConvertImageDtype(), v2.Normalize([0.5], [0.25])]),
        v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.ToTensor()]),
        v2.Compose([*v2_floats(), v2.ToDtype(torch.bfloat16)]),
        v2.Compose([v2.ToImage(), v2.ToPILImage(), v2.Resize(20)]),
        models.detection.FasterRCNN_ResNet50_FPN_Weights.DEFAULT.transforms(),
        models.segmentation.FCN_ResNet50_Weights.DEFAULT.transforms(resize_size=33),
        timms(32, use_prefetcher=True),
    ]:
        compare(engine, pipeline, MADE)


def test_the_published_config_of_a_timm_model(open_engine):
    timm = pytest.importorskip("timm")
    config = json.loads(Path(published("timm/resnet18.a1_in1k", "config.json")).read_text())
    data_config = timm.data.resolve_data_config(pretrained_cfg=config["pretrained_cfg"])
    pipeline = timm.data.create_transform(**data_config)
    assert Transform.like(pipeline).resize == 235
    compare(open_engine("emulated"), pipeline, [jpeg(0, 507, 380), *MADE])


class Own(v1.Resize):
    pass


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([v1.FiveCrop(3)], "torchvision.FiveCrop: it is none"),
        ([lambda image: image], "<lambda>"),
        ([Own(9)], "Own"),
        ([v1.ToTensor(), v1.Resize(9)], "Resize: it resizes floats"),
        ([*v1_floats(), v1.CenterCrop(9)], "CenterCrop: it would pad"),
        ([*v1_floats(), v1_floats()[1]], "another normalising"),
        ([v2.ToImage(), v2.Resize(9, antialias=False)], "antialias=False"),
        ([v2.ToImage(), v2.Resize(9, Mode.NEAREST)], "not 'nearest'"),
        ([v2.ToImage(), v2.Grayscale()], "Grayscale: it is given a tensor"),
        ([v2.ToImage(), v2.ToDtype(torch.int16)], "uint8 to int16"),
        ([v2.ToImage(), v2_floats()[2]], "Normalize: it is given uint8"),
        ([*v2_floats(), v2.ToDtype(torch.float16), v2.ToDtype(torch.float32)], "float16 already"),
        (
            [v1.ToTensor(), v2.ToDtype(torch.float64), v2_floats()[2]],
            "Normalize: it is given float64 that was scaled as float32",
        ),
        ([v1.Grayscale(), *v1_floats()], "Normalize: mean takes one number"),
    ],
)
def test_what_is_refused(steps, words):
    with pytest.raises(warmpix.InvalidArgumentError, match=f"^cannot reproduce .*{words}"):
        Transform.like(v1.Compose(steps))


def test_a_torch_that_rounds_otherwise_is_refused(monkeypatch):
    resize = torch.nn.functional.interpolate
    monkeypatch.setattr(
        "torchvision.transforms._functional_tensor.interpolate",
        lambda image, *given, **options: resize(image.double(), *given, **options).float(),
    )
    with pytest.raises(warmpix.InvalidArgumentError, match="this build of torch"):
        Transform.like(v1.Resize(9), input="tensor")


@pytest.mark.parametrize("mode", [Mode.BILINEAR, Mode.BICUBIC])
def test_a_v2_that_resizes_bytes_through_floats_is_followed(engine, monkeypatch, mode):
    pipeline = v2.Compose([v2.ToImage(), v2.Resize((33, 29), mode)])
    compare(engine, pipeline, MADE[:2])
    resize_v2_through_floats(monkeypatch)
    compare(engine, pipeline, MADE[:2])
    boxes = Transform.like(v2.RandomResizedCrop(9, interpolation=mode), input="tensor")
    assert boxes.to_dict()["augment"][0]["arithmetic"] == "torch_float"


def test_a_v2_that_resizes_in_an_unknown_way_is_refused(monkeypatch):
    resize = v2.functional.resize
    monkeypatch.setattr(v2.functional, "resize", lambda *a, **k: resize(*a, **k).clamp(max=200))
    with pytest.raises(warmpix.InvalidArgumentError, match=r"v2\.Resize: .* unknown way"):
        Transform.like(v2.Resize(9), input="tensor")


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_default_dtype_is_followed(engine, dtype):
    with default_dtype(dtype):
        for steps in [
            [v1.ToTensor()],
            v1_floats(),
            [v2.ToTensor(), v2_floats()[2]],
            [v1.Grayscale(), v1.ToTensor(), v1.Normalize([0.1], [0.7])],
            *([*v1_floats(), v2.ToDtype(getattr(torch, other))] for other in FLOATS),
            [v2.ToImage(), v2.ToDtype(getattr(torch, dtype), scale=True), v2_floats()[2]],
            [v1.PILToTensor(), v1.ConvertImageDtype(getattr(torch, dtype)), v1_floats()[1]],
            v2_floats(),
            [weights(16)],
        ]:
            compare(engine, v1.Compose(steps), [ALL_LEVELS])


def test_timm_follows_the_default_dtype(open_engine):
    with default_dtype("float64"):
        compare(open_engine("cpu"), timms(16, crop_pct=1), [ALL_LEVELS])


def test_a_conversion_that_changes_no_value_may_precede_normalize(open_engine):
    with default_dtype("float64"):
        steps = [v1.ToTensor(), v1.ConvertImageDtype(torch.float32), v1_floats()[1]]
        compare(open_engine("cpu"), v1.Compose(steps), [ALL_LEVELS])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("library", [v1, v2], ids=["v1", "v2"])
def test_erased_values_follow_the_default_dtype(open_engine, library, dtype):
    engine, (floats, normalise) = open_engine("cpu"), v1_floats()
    black = save(Image.new("RGB", (20, 20)), "PNG")
    erase, erase_bytes = (
        library.RandomErasing(1, (0.1, 0.2), (1, 1), value) for value in [(0.1, 0.7, 1 / 3), 99]
    )
    with default_dtype(dtype):
        for steps in [
            [floats, normalise, erase],
            [floats, erase, normalise],
            [floats, erase, normalise, v2.ToDtype(torch.float64)],
            [v1.PILToTensor(), v1.ConvertImageDtype(torch.float64), erase],
            [v1.PILToTensor(), erase_bytes, v1.ConvertImageDtype(getattr(torch, dtype)), normalise],
        ]:
            pipeline = v1.Compose(steps)
            got = torch.from_dlpack(engine.batch(black, Transform.like(pipeline)))[0]
            colours = [
                image.flatten(1).unique(dim=1) for image in (got, pipeline(reference_image(black)))
            ]
            assert colours[0].shape == (3, 2)
            assert_same_tensor(*colours, f"for {pipeline}")


def test_the_libraries_own_values():
    spec = Transform(
        filter=Mode.BICUBIC, crop=[224], mean=torch.tensor([0.5]), dtype=torch.bfloat16
    )
    assert spec == Transform(filter="bicubic", crop=224, mean=0.5, dtype="bfloat16")
