"""What programs commonly do stays on the device, and gives their own tensors."""

import io
import random

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter, ImageOps, PngImagePlugin

from tests.support.images import corpus, exif_with, jpeg, picture, save
from tests.support.recording import MODES, both_ways, opened, recorded, torch

T = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")
collate = torch.utils.data.default_collate

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
FINISH = T.Compose([T.ToTensor(), T.Normalize(MEAN, STD)])


def photos(count=6):
    """JPEGs of several sizes, one of them grey."""
    modes = ["L" if seed == 2 else "RGB" for seed in range(count)]
    return [opened(n, mode, 50 + 7 * n, 70 - 5 * n).convert("RGB") for n, mode in enumerate(modes)]


def on_device(engine, make, seeds=range(3)):
    for seed in seeds:
        got, counts = both_ways(engine, make, seed)
        assert counts.images
        assert not counts.reasons
    return got


def blur(image):
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


PIPELINES = {
    "crop and flip": [T.RandomResizedCrop(32), T.RandomHorizontalFlip(), FINISH],
    "evaluation": [T.Resize(40, T.InterpolationMode.BICUBIC), T.CenterCrop(32), FINISH],
    "jitter": [
        T.Resize((32, 32)),
        T.ColorJitter(0.4, 0.4, 0.4, 0.1),
        T.RandomGrayscale(0.5),
        FINISH,
    ],
    "policies": [T.RandomCrop(40, 4), T.RandAugment(3), T.TrivialAugmentWide(), FINISH],
    "own steps": [T.Resize((32, 32)), blur, ImageOps.solarize, ImageOps.mirror, FINISH],
    "perspective": [T.Resize((32, 32)), T.RandomPerspective(p=1), T.RandomRotation(20), FINISH],
    "erasing": [T.Resize((32, 32)), FINISH, T.RandomErasing(0.6, value="random")],
    "bytes": [T.Resize((32, 32)), T.PILToTensor(), T.ConvertImageDtype(torch.float16)],
    "v2 on images": [
        *(v2.RandomResizedCrop(32), v2.ColorJitter(0.4, 0.4, 0.4, 0.1), v2.RandAugment()),
        *(v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)),
    ],
    "v2 on tensors": [
        *(v2.ToImage(), v2.RandomResizedCrop(32), v2.RandomHorizontalFlip(), v2.Pad(2, 9)),
        *(v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD), v2.ToPureTensor()),
    ],
    "back to Pillow": [T.ToTensor(), T.ToPILImage(), T.Resize((32, 32)), FINISH],
}


@pytest.mark.parametrize("name", PIPELINES)
def test_pipelines(engine, name):
    pipeline = T.Compose(PIPELINES[name])
    images, _ = on_device(engine, lambda: collate([(pipeline(one), 1) for one in photos()]))
    assert str(images.device) == ("cuda:0" if engine.device == "cuda:0" else "cpu")


def test_several_views_of_each_file(engine):
    views = [T.Compose([T.RandomResizedCrop(side), blur, FINISH]) for side in (32, 32, 16)]
    on_device(engine, lambda: collate([[view(one) for view in views] for one in photos()]))


def test_an_image_and_its_palette_mask(engine):
    def sample(seed):
        image, mask = opened(seed), opened(seed, "P")
        size = random.randint(30, 70), random.randint(30, 70)
        image, mask = image.resize(size), mask.resize(size)
        image, mask = ImageOps.expand(image, 5), ImageOps.expand(mask, 5, fill=255)
        box = T.RandomCrop.get_params(image, (32, 32))
        mask = torch.as_tensor(np.array(T.functional.crop(mask, *box)), dtype=torch.int64)
        mask[mask == 255] = -1
        return FINISH(T.functional.crop(image, *box)), mask

    _, masks = on_device(engine, lambda: collate([sample(seed) for seed in range(3)]))
    assert -1 in masks
    assert masks.max() < 21


def test_tv_tensors_keep_their_types_and_their_options(engine):
    kinds = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    pipeline = v2.Compose(
        [
            *(v2.ToImage(), v2.RandomShortestSize([30, 50]), v2.RandomHorizontalFlip()),
            v2.Pad(3, {tv_tensors.Mask: 255, "others": 0}),
            *(v2.ToDtype(kinds, scale=True), v2.Normalize(MEAN, STD)),
        ]
    )

    def sample():
        boxes = tv_tensors.BoundingBoxes([[1, 2, 30, 40]], format="XYXY", canvas_size=(48, 64))
        return pipeline(opened(), {"mask": tv_tensors.Mask(opened(0, "P")), "boxes": boxes})

    image, target = on_device(engine, sample)
    assert (type(image), type(target["mask"])) == (tv_tensors.Image, tv_tensors.Mask)
    assert target["boxes"].is_cpu


def test_a_padded_batch_with_its_mask(engine):
    def padded():
        images = list(map(FINISH, photos()))
        height, width = (max(one.shape[axis] for one in images) for axis in (1, 2))
        batch = torch.zeros((len(images), 3, height, width), dtype=images[0].dtype)
        mask = torch.ones((len(images), height, width), dtype=torch.bool)
        for image, place, flags in zip(images, batch, mask, strict=True):
            place[:, : image.shape[1], : image.shape[2]].copy_(image)
            flags[: image.shape[1], : image.shape[2]] = False
        return batch, mask, images[0].new(2, 3, 99, 99).fill_(3)

    _, mask, unused = on_device(engine, padded)
    assert mask.is_cpu
    assert unused.is_cpu


def test_mixup_and_cutmix_in_a_collate_function(engine):
    mix = v2.RandomChoice([v2.MixUp(num_classes=6), v2.CutMix(num_classes=6)])

    def mixed():
        samples = [(FINISH(one.resize((32, 32))), at) for at, one in enumerate(photos())]
        return mix(*collate(samples))

    on_device(engine, mixed, range(5))


@pytest.mark.parametrize("mode", ["batch", "elem", "pair"])
def test_timms_recipe_and_mixup(engine, mode):
    data = pytest.importorskip("timm.data")
    options = {"is_training": True, "auto_augment": "rand-m9-mstd0.5-inc1-n3"}
    pipeline = data.create_transform(32, use_prefetcher=True, interpolation="random", **options)
    mix = data.FastCollateMixup(0.8, 1, mode=mode, num_classes=6)
    on_device(engine, lambda: mix([(pipeline(one), 1) for one in photos()]), range(5))


def test_the_way_through_numpy(engine):
    def centred(image):
        array = np.array(image)
        top = (array.shape[0] - 32) // 2
        return Image.fromarray(array[top : top + 32, 3:35])

    def scaled(image):
        image = np.asarray(image).astype(np.float32) / 127.5 - 1
        image = (image - np.array(MEAN)) * 2
        image = torch.from_numpy(np.transpose(image, (2, 0, 1)))
        return image

    on_device(engine, lambda: collate([scaled(centred(one)) for one in photos()]))


def test_reversed_and_permuted_channels_and_axes(engine):
    def reversed_ways(image):
        array = np.array(image)
        mirror = array[:, ::-1, :]
        array += 1
        mirrored = Image.fromarray(mirror)
        blue_first = torch.from_numpy(array[..., ::-1].transpose(2, 0, 1).copy())
        shuffled = v2.RandomChannelPermutation()(mirrored)
        return FINISH(shuffled), blue_first, torch.as_tensor(array[::-1] / 255)

    on_device(engine, lambda: list(map(reversed_ways, photos(2))))


def test_stacking_with_real_tensors_and_images_from_no_file(engine):
    blank, drawn = torch.rand(3, 48, 64), picture(5)
    on_device(engine, lambda: torch.stack([FINISH(opened()), blank, FINISH(drawn)]))


def test_a_mosaic(engine):
    def mosaic():
        canvas = Image.new("RGB", (90, 90), "grey")
        for image in photos(4):
            canvas.paste(image, (random.randint(-20, 60), random.randint(-20, 60)))
        logo = opened(0, "RGBA").resize((20, 20))
        canvas.paste(logo, (5, 5), logo)
        return FINISH(ImageEnhance.Sharpness(canvas).enhance(2))

    on_device(engine, mosaic)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_are_turned_only_by_the_program(engine, orientation):
    file = jpeg(0, exif=exif_with(orientation))

    def both():
        image = Image.open(io.BytesIO(file))
        return FINISH(image), FINISH(ImageOps.exif_transpose(image))

    on_device(engine, both, [0])


@pytest.mark.parametrize("mode", MODES)
def test_images_are_pillows_own_objects(engine, mode):
    def described():
        image = opened(0, mode)
        image.load()
        facts = isinstance(image, PngImagePlugin.PngImageFile), image.format, image.info
        return T.PILToTensor()(image.convert("RGBA")), facts, image.getpalette(), repr(image)[:50]

    on_device(engine, described, [0])


def test_a_pngs_text_after_its_pixels_is_read(engine):
    text = PngImagePlugin.PngInfo()
    text.add_text("Title", "late")
    whole = save(picture(0), "PNG", pnginfo=text)
    start, data = whole.index(b"tEXt") - 4, whole.index(b"IDAT") - 4
    file = whole[:start] + whole[data:-12] + whole[start:data] + whole[-12:]

    def with_text():
        image = Image.open(io.BytesIO(file))
        return FINISH(image), image.info, image.text

    assert on_device(engine, with_text, [0])[1] == {"Title": "late"}


def test_a_file_that_the_engine_refuses_is_decoded_by_pillow(open_engine, device):
    on_device(open_engine(device, max_pixels=3400), lambda: list(map(FINISH, photos())), [0])


@pytest.mark.parametrize("folder", ["conformance", "png", "web"])
def test_the_corpus(engine, folder):
    rows = [row for row in corpus(folder) if len(row["data"]) < 200_000]

    def tensor_or_error(data):
        try:
            image = Image.open(io.BytesIO(data))
            image.load()
            return T.PILToTensor()(image.convert("RGBA")) if image.width < 3000 else None
        except Exception as error:
            return type(error), str(error)[:25]

    _, counts = both_ways(engine, lambda: [tensor_or_error(row["data"]) for row in rows])
    assert counts.on_host < counts.images


@pytest.mark.parametrize("device", ["emulated"])
def test_launches_do_not_grow_with_the_batch(engine):
    pipeline, launches = T.Compose(PIPELINES["crop and flip"]), engine.backend.launches
    recorded(engine, lambda: collate([pipeline(opened(seed)) for seed in range(12)]))
    assert (launches["launch_second_pass"], launches["launch_run_chains"]) == (1, 0)
