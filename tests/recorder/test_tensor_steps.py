"""torchvision's steps on tensors give the CPU's bits, and those that can stay on the device do."""

import itertools
import pickle
import random

import pytest

from tests.support.recording import assert_equal, both_ways, opened, recorded, torch
from warmpix.frontends.recorder import probes, steps
from warmpix.frontends.recorder.tape import play
from warmpix.frontends.torchvision import arithmetic_on_tensors
from warmpix.torch.recording import Recorder

v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")

NEAREST, NEAREST_EXACT, BILINEAR, BICUBIC = map(
    v1.InterpolationMode, ("nearest", "nearest-exact", "bilinear", "bicubic")
)
SIZES = (64, 48), (37, 51), (300, 250), (700, 500)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

in_both_apis = pytest.mark.parametrize("api", [v1, v2], ids=["v1", "v2"])


@pytest.fixture(autouse=True, scope="module")
def files():
    for mode, size in itertools.product(("RGB", "L", "P"), SIZES):
        opened(0, mode, *size)


def skip_unless_known(needs):
    """Skips where torch's build or the processor has another arithmetic, as on ARM."""
    if "resize" in needs and not probes.resizes_floats("bicubic"):
        pytest.skip("torch resizes floats in another way here")
    if "v2_bytes" in needs and arithmetic_on_tensors("bilinear", in_v2=True) != "torch":
        pytest.skip("v2 resizes bytes through floats here, which leaves no picture")
    if "warp" in needs and probes.warps(v2.functional._geometry._affine_grid) is None:
        pytest.skip("torch warps in another way here")
    if "blur" in needs and not probes.convolves(3, 3):
        pytest.skip("torch convolves in another way here")


def image(mode="RGB", size=SIZES[0]):
    return v1.functional.pil_to_tensor(opened(0, mode, *size))


def images(modes=("RGB", "L")):
    """Lists images in each of the layouts that steps meet."""
    whole = [image(mode, size) for mode, size in zip(itertools.cycle(modes), SIZES[:2])]
    planar = whole[0].contiguous()
    return [*whole, planar, whole[0][:, 3:40, 5:], planar[:, 2:], whole[0][:1].expand(3, -1, -1)]


def with_strides(tensor):
    return tensor, [stride for stride, side in zip(tensor.stride(), tensor.shape) if side > 1]  # noqa: B905


def stays_on_device(engine, make, seeds=4):
    for seed in range(seeds):
        _, counts = both_ways(engine, make, seed)
        assert counts.images
        assert not counts.reasons


def tail_of(make):
    """Lists the ops that torch would run on the device."""
    recorder = Recorder()
    with recorder:
        batch = make()
    return [instruction.op for instruction in recorder.pack(batch).program.tail]


def factor():
    return random.choice([0, 1, 0.3, 1.1, 1.6, random.uniform(0, 2)])


# Each with the arithmetic that it needs.
ON_BYTES = {
    "resize": ("resize", lambda T: T.RandomResizedCrop((30, 41))),
    "bicubic": ("resize", lambda T: T.Resize(random.randint(9, 90), BICUBIC)),
    "nearest": ("", lambda T: T.Resize(random.randint(9, 90), NEAREST)),
    "nearest_exact": ("", lambda T: T.Resize(random.randint(9, 90), NEAREST_EXACT)),
    "jitter": ("", lambda T: T.ColorJitter(0.4, 0.4, 0.4, 0.5)),
    "brightness": ("", lambda T: lambda x: T.functional.adjust_brightness(x, factor())),
    "contrast": ("", lambda T: lambda x: T.functional.adjust_contrast(x, factor())),
    "saturation": ("", lambda T: lambda x: T.functional.adjust_saturation(x, factor())),
    "sharpness": ("", lambda T: T.RandomAdjustSharpness(factor(), 1)),
    "grey": ("", lambda T: T.Grayscale()),
    "autocontrast": ("", lambda T: T.RandomAutocontrast(1)),
    "equalize": ("", lambda T: T.RandomEqualize(1)),
    "rotate": ("warp", lambda T: T.RandomRotation(80, expand=True, fill=9)),
    "affine": ("warp", lambda T: T.RandomAffine(30, (0.2, 0.2), (0.5, 2), 20, BILINEAR, fill=200)),
    "rand": ("warp", lambda T: T.RandAugment(4, interpolation=BILINEAR)),
    "trivial": ("warp", lambda T: T.TrivialAugmentWide()),
    "auto": ("warp", lambda T: T.AutoAugment()),
}


@in_both_apis
@pytest.mark.parametrize("name", ON_BYTES)
def test_steps_on_bytes(engine, api, name):
    needs, step = ON_BYTES[name]
    skip_unless_known(needs)
    stays_on_device(engine, lambda: [with_strides(step(api)(one)) for one in images()])


@in_both_apis
@pytest.mark.parametrize("size", [3, (5, 9), 23])
def test_blur(engine, api, size):
    blur = api.GaussianBlur(size)
    if not probes.convolves(*reversed(blur.kernel_size)):
        pytest.skip("torch convolves in another way here")
    stays_on_device(engine, lambda: [with_strides(blur(one)) for one in images(["RGB"])], 1)


def contrastive(api):
    colours = api.ColorJitter(0.8, 0.8, 0.8, 0.2), api.RandomGrayscale(0.5), api.GaussianBlur(5)
    shapes = api.RandomResizedCrop(40), api.RandomHorizontalFlip(), api.RandAugment()
    floats = api.ConvertImageDtype(torch.float32), api.Normalize(MEAN, STD)
    step = api.Compose([*shapes, *colours, *floats])
    return torch.stack([step(image("RGB", size)) for size in SIZES[:2] * 3])


@in_both_apis
def test_a_whole_recipe_on_bytes_needs_no_tail(engine, api):
    skip_unless_known("resize warp blur" + " v2_bytes" * (api is v2))
    stays_on_device(engine, lambda: contrastive(api))
    assert tail_of(lambda: contrastive(api)) == []


@in_both_apis
def test_large_images_which_take_many_thread_blocks(engine, api):
    skip_unless_known("resize warp")
    large = api.ColorJitter(0.4, 0, 0.4, 0.1), api.RandomRotation(9), api.RandomAutocontrast(1)
    step = api.Compose([*large, api.CenterCrop(256), api.ColorJitter(contrast=0.5)])
    stays_on_device(engine, lambda: step(image("RGB", SIZES[3])), 1)


@in_both_apis
@pytest.mark.parametrize("filter", [BILINEAR, BICUBIC])
def test_resizes_of_floats(engine, api, filter):
    skip_unless_known("resize")
    floats, normalize = api.ConvertImageDtype(torch.float32), api.Normalize([0.45], [0.22])
    resizes = api.RandomResizedCrop((30, 41), interpolation=filter), api.Resize((70, 9), filter)
    recipes = [
        [floats, resizes[0], api.RandomHorizontalFlip(), normalize],
        [floats, normalize, resizes[1]],
        [api.Pad(3), floats, normalize, resizes[0], api.CenterCrop(20)],  # black is not zero
    ]

    def make():
        made = [api.Compose(steps)(one) for steps in recipes for one in images()[:5]]
        batch = normalize(floats(torch.stack([image(), image().flip(-1)])))
        return made, with_strides(resizes[0](batch))

    stays_on_device(engine, make, 2)


@in_both_apis
def test_other_steps_on_floats(engine, api):
    skip_unless_known("warp")
    colours = api.ColorJitter(0.4, 0, 0.4), api.RandomAutocontrast(1), api.RandomSolarize(0.5)
    step = api.Compose([v2.ToDtype(torch.float32, True), api.RandomRotation(50), *colours])
    stays_on_device(engine, lambda: list(map(step, images())))


def test_an_image_with_its_mask_and_boxes(engine):
    skip_unless_known("warp v2_bytes")
    fill = {tv_tensors.Image: (9, 99, 199), tv_tensors.Mask: 255}
    step = v2.Compose(
        [
            v2.RandomResize(30, 90),
            v2.RandomPhotometricDistort(p=1),
            v2.RandomAffine(30, shear=9, interpolation=BILINEAR, fill=fill),
            v2.RandomCrop(40, pad_if_needed=True, fill=fill),
            v2.RandomHorizontalFlip(),
            v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True),
        ]
    )

    def make():
        boxes = tv_tensors.BoundingBoxes([[9, 9, 50, 40]], format="XYXY", canvas_size=(48, 64))
        mask = tv_tensors.Mask(opened(0, "P"))
        return step(v2.functional.to_image(opened()), mask, boxes)

    stays_on_device(engine, make)
    assert tail_of(make) == []


def test_nearest_resizes_take_the_rows_of_the_loop_that_torch_chooses(engine):
    def make():
        sizes = [(random.randint(2, 140), random.randint(2, 140)) for _ in range(150)]
        sources = image("RGB", SIZES[2]), image("L", SIZES[2]).double(), image() // 2 + image() // 3
        resize = v2.functional.resize
        return [resize(random.choice(sources), size, NEAREST_EXACT) for size in sizes]

    both_ways(engine, make)


def test_a_table_remaps_classes(engine):
    table = torch.randint(19, (256,), generator=torch.Generator().manual_seed(0))
    stays_on_device(engine, lambda: table[image("P")[0].long()], 1)
    stays_on_device(engine, lambda: table[:9].float()[image("P").long().clamp(max=8)], 1)


def test_a_class_beyond_the_table_raises_where_it_is_looked_up(engine):
    def make():
        with pytest.raises(IndexError):
            torch.arange(5)[image("P").long()]
        return torch.arange(21)[image("P").long()]

    both_ways(engine, make)


@in_both_apis
def test_what_has_no_exact_twin_falls_back(engine, api):
    F = api.functional
    for make in (
        lambda: F.adjust_contrast(image("RGB", SIZES[2]), 1.3),
        lambda: F.adjust_contrast(image() / 255, 1.3),
        lambda: F.adjust_hue(image() / 255, 0.1),
        lambda: F.gaussian_blur(image("L"), [3, 3], [1.0, 1.0]),
        lambda: F.gaussian_blur(image(), [101, 1], [9.0, 1.0]),
        lambda: F.rotate(image() / 255, 9, BILINEAR),
        lambda: F.rotate(image() / 255, 9, fill=[0.123]),
        lambda: F.resize(image(), [20, 20], antialias=False),
    ):
        assert both_ways(engine, make)[1].on_host == 1


@in_both_apis
def test_bad_arguments_raise_as_they_do_plainly(engine, api):
    F = api.functional

    def make():
        with pytest.raises(ValueError, match="non-negative"):
            F.adjust_contrast(image(), -1)
        with pytest.raises(ValueError, match="hue_factor"):
            F.adjust_hue(image(), 0.6)
        with pytest.raises(RuntimeError, match="adding size"):
            F.gaussian_blur(image()[:, :4], [9, 9], [1.0, 1.0])

    both_ways(engine, make)


def test_a_step_that_rounds_otherwise_is_left_to_torchvision(engine, monkeypatch):
    def blend(image, base, ratio):
        return (image.double() * ratio + base * (1 - ratio)).clamp(0, 255).round().to(image.dtype)

    monkeypatch.setattr(v2.functional._color, "_blend", blend)
    monkeypatch.setattr(steps, "_probed", steps._probed.__wrapped__)
    _, counts = both_ways(engine, lambda: v2.functional.adjust_contrast(image(), 1.3))
    assert counts.on_host == 1


@in_both_apis
def test_the_first_batch_can_be_replayed_by_the_libraries(engine, api):
    recorder = Recorder()
    torch.manual_seed(0)
    with recorder:
        batch = contrastive(api)
    calls, (result,) = pickle.loads(recorder.pack(batch).calls)
    play(calls)
    assert_equal(result.real(), recorded(engine, lambda: contrastive(api))[0])
