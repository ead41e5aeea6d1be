"""`Processor` on the image processors that it reads into a Transform."""

import itertools
import sys
import warnings

import numpy as np
import pytest
from PIL import Image

import warmpix
from tests.support.images import jpeg, save
from tests.support.models import (
    FLOATS,
    MADE,
    assert_same_tensor,
    corpus_batches,
    default_dtype,
    import_torch,
    opened,
    published,
    resize_v2_through_floats,
)
from tests.support.server import Server

torch = import_torch()
pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")

from tests.support.processors import assert_same_inputs, build, expected_of  # noqa: E402
from warmpix.torch import Processor  # noqa: E402


def square(side):
    return {"height": side, "width": side}


def edges(shortest, longest):
    return {"shortest_edge": shortest, "longest_edge": longest}


# At the sizes of real models.
MODELS = {
    "CLIP": ("CLIP", {}),
    "SigLIP": ("Siglip", {}),
    "SigLIP2": ("Siglip2", {}),
    "ViT": ("ViT", {}),
    "DINOv2": ("Bit", {"size": {"shortest_edge": 256}}),
    "ConvNext-384": ("ConvNext", {}),
    "ConvNext-224": ("ConvNext", {"size": {"shortest_edge": 224}}),
    "DETR": ("Detr", {}),
    "SAM": ("Sam", {}),
    "Qwen2-VL": ("Qwen2VL", {}),
    "Qwen3-VL": ("Qwen2VL", {"patch_size": 16, "size": edges(65536, 1 << 21), "image_std": 0.5}),
    "InternVL": ("GotOcr2", {"size": square(448), "crop_to_patches": True}),
}
# Small, so that every device can take every setting.
VARIANTS = [
    ("CLIP", {"size": {"shortest_edge": 40}, "crop_size": square(33)}),
    ("CLIP", {"size": {"shortest_edge": 20}, "crop_size": {"height": 27, "width": 31}}),
    ("CLIP", {"do_resize": False, "crop_size": square(50), "do_normalize": False}),
    ("Bit", {"size": edges(30, 50), "do_center_crop": False, "do_pad": True}),
    ("Siglip", {"size": {"height": 30, "width": 41}, "do_rescale": False}),
    ("ViT", {"size": square(24), "do_rescale": False, "do_normalize": False}),
    ("Siglip2", {"patch_size": 4, "max_num_patches": 50}),
    ("ConvNext", {"size": {"shortest_edge": 35}, "crop_pct": 0.9}),
    ("Detr", {"size": edges(48, 80)}),
    ("Detr", {"size": {"max_height": 50, "max_width": 61}, "pad_size": square(64)}),
    ("Detr", {"size": square(20), "do_pad": False}),
    ("Sam", {"size": {"longest_edge": 70}, "pad_size": square(70)}),
    ("Qwen2VL", {"patch_size": 5, "size": edges(900, 5000)}),
    ("Qwen2VL", {"patch_size": 3, "merge_size": 3, "temporal_patch_size": 1}),
    ("GotOcr2", {"size": square(24), "crop_to_patches": True, "min_patches": 2, "max_patches": 6}),
    ("GotOcr2", {"size": square(32), "crop_to_patches": True}),
    ("GotOcr2", {"size": square(24)}),
    ("DPT", {"size": {"height": 28, "width": 42}, "ensure_multiple_of": 14}),
    ("Gemma3", {"size": square(24)}),
]
PUBLISHED = [
    "facebook/dinov2-small",
    "facebook/detr-resnet-50",
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
]

backends = pytest.mark.parametrize("backend", ["torchvision", "pil"])


def small_clip():
    return build("CLIP", **VARIANTS[0][1])


def compare(processor, reference, files, **arguments):
    expected = expected_of(reference, files, **arguments)
    assert_same_inputs(processor(files), expected, processor.engine.device, f"of {reference}")
    assert processor.transform  # which raises if its check has failed


def check_that_it_is_not_read(processor, reference, words, **arguments):
    """A call then runs the processor's own code."""
    with pytest.raises(warmpix.InvalidArgumentError, match=words):
        processor.batch(MADE[:1])
    assert_same_inputs(processor(MADE[:1]), expected_of(reference, MADE[:1], **arguments), "cpu")


@backends
def test_settings(engine, backend):
    for name, settings in VARIANTS:
        reference = build(name, backend, **settings)
        compare(Processor(reference, engine), reference, MADE)


@backends
@pytest.mark.parametrize("model", MODELS)
def test_the_corpus(kernels, kernel_device, model, backend):
    batches = corpus_batches(kernel_device, model + backend)
    reference = build(MODELS[model][0], backend, **MODELS[model][1])
    processor = Processor(reference, kernels)
    for files in batches:
        compare(processor, reference, files)


@backends
@pytest.mark.parametrize("repository", PUBLISHED)
def test_published_configs(open_engine, repository, backend):
    path = published(repository, "preprocessor_config.json")
    published(repository, "config.json")
    folder = path.removesuffix("preprocessor_config.json")
    reference = transformers.AutoImageProcessor.from_pretrained(folder, backend=backend)
    assert reference.backend == backend
    compare(Processor(reference, open_engine("emulated")), reference, [jpeg(0, 507, 380), MADE[7]])


@pytest.mark.parametrize("resample", [Image.BILINEAR, Image.BICUBIC])
def test_dinov3_resizes_floats(engine, resample):
    reference = build("DINOv3ViT", size={"height": 64, "width": 64}, resample=resample)
    compare(processor := Processor(reference, engine), reference, MADE)
    assert processor.batch([b"junk", MADE[0]], on_error="skip")[1].indices == [1]
    got = processor(MADE[:1], boxes=[(3, 4, 50, 60)], flips=[True])["pixel_values"]
    part = reference(opened(MADE[0]).crop((4, 3, 64, 53)), return_tensors="pt")["pixel_values"]
    assert_same_tensor(got, part.flip(3))
    got = Processor(reference, engine, dtype=torch.bfloat16)(MADE)
    assert_same_inputs(got, expected_of(reference, MADE).to(torch.bfloat16), engine.device)


@backends
def test_depth_anything_keeps_aspect_ratios(engine, backend):
    reference = build("DPT", backend, size=square(70), keep_aspect_ratio=True, ensure_multiple_of=7)
    compare(Processor(reference, engine), reference, MADE[:1] * 2)
    if backend == "torchvision":
        processor = Processor(reference, engine, return_tensors=None)
        compare(processor, reference, MADE, return_tensors=None)
    with pytest.raises(ValueError, match="comes out as"):
        Processor(reference, engine)(MADE)


@pytest.mark.parametrize("cache_size", [0, "64MiB"])
def test_pan_and_scan(open_engine, device, cache_size):
    limits = {"min_crop_size": 20, "max_num_crops": 3, "min_ratio_to_activate": 1.2}
    settings = {f"pan_and_scan_{name}": value for name, value in limits.items()}
    reference = build("Gemma3", size=square(24), do_pan_and_scan=True, **settings)
    compare(processor := Processor(reference, open_engine(device, cache_size)), reference, MADE)
    assert processor.report()["images"] == len(MADE)
    with pytest.raises(warmpix.NotAnImageError, match="source 1"):
        processor([MADE[0], b"junk"])
    assert {len(tensor) for tensor in processor([]).values()} == {0}


def test_arguments_of_the_call_and_another_dtype(engine):
    reference = build("GotOcr2", size=square(16))
    arguments = {"crop_to_patches": True, "max_patches": 4}
    compare(Processor(reference, engine, **arguments), reference, MADE, **arguments)
    of_bytes = build("ViT", **VARIANTS[5][1])
    for each, dtype in itertools.product((reference, of_bytes), (torch.bfloat16, torch.float16)):
        got = Processor(each, engine, dtype=dtype)(images=MADE, return_tensors="pt")
        assert_same_tensor(got["pixel_values"], expected_of(each, MADE)["pixel_values"].to(dtype))


def test_skipping_and_empty_batches(engine):
    for name, settings in (VARIANTS[0], VARIANTS[6], VARIANTS[8], VARIANTS[12]):
        reference = build(name, **settings)
        processor, sources = Processor(reference, engine), [MADE[0], b"junk", MADE[1]]
        with pytest.raises(warmpix.NotAnImageError, match="source 1"):
            processor(sources)
        with pytest.raises(warmpix.InvalidArgumentError, match="use `batch`"):
            processor(sources, on_error="skip")
        got, batch = processor.batch(sources, on_error="skip")
        assert batch.indices == [0, 2]
        for key, expected in expected_of(reference, MADE[:2]).items():
            assert_same_tensor(got[key], expected)
        assert {len(tensor) for tensor in processor([]).values()} == {0}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Detr", "ConditionalDetr"], ids=["read", "recorded"])
def test_the_tensors_are_valid_on_a_busy_side_stream(open_engine, name):
    reference = build(name, size=edges(48, 80))
    processor, side = Processor(reference, open_engine("cuda:0")), torch.cuda.Stream()
    processor(MADE[::-1])  # other values, as the next call may get the same memory
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        got = {name: tensor.clone() for name, tensor in processor(MADE).items()}
    side.synchronize()
    for name, expected in expected_of(reference, MADE).items():
        assert_same_tensor(got[name], expected, f"in {name}")


@pytest.mark.parametrize("shares", [False, True])
def test_on_a_client(shares, tmp_path):
    with (
        Server("--device", "cpu", "--cache-size", "8MiB", "--share", tmp_path / "s") as server,
        warmpix.Client(server.url, share=shares) as client,
    ):
        for name, settings in (VARIANTS[8], VARIANTS[12]):
            reference = build(name, **settings)
            compare(Processor(reference, client), reference, MADE)
        check_that_deep_greyscale_warns_once(client)
        with pytest.raises(warmpix.InvalidArgumentError, match="it has steps of its own"):
            Processor(build("Pixtral"), client)
        with pytest.raises(warmpix.InvalidArgumentError, match="takes a list of files"):
            Processor(small_clip(), client)(opened(MADE[0]))
        with default_dtype("float64"):
            reference = build("CLIP", **VARIANTS[2][1])
            compare(Processor(reference, client), reference, MADE[:2])


def test_an_engine_is_opened_if_none_is_given(monkeypatch):
    monkeypatch.setenv("WARMPIX_CACHE_SIZE", "8MiB")
    processor = Processor(small_clip())
    with processor.engine:
        compare(processor, small_clip(), MADE[:2])


def test_the_check_runs_once_and_leaves_nothing_cached(open_engine):
    engine = open_engine("cpu")
    processor = Processor(small_clip(), engine)
    processor([])
    decodes = engine.stats()["decodes"]
    assert decodes > 0
    assert engine.keys() == []
    processor([])
    assert engine.stats()["decodes"] == decodes


def _crop_as_torchvision(self, image, size, **_):
    from torchvision.transforms.v2 import functional

    return functional.center_crop(image, [size.height, size.width])


def _one_bit_more(self, image, mean, std, **_):
    from torchvision.transforms.v2 import functional

    return functional.normalize(image, mean, std).nextafter(torch.tensor(np.inf))


@pytest.mark.parametrize(
    ("method", "changed"), [("center_crop", _crop_as_torchvision), ("normalize", _one_bit_more)]
)
def test_a_library_that_has_changed_is_noticed(open_engine, monkeypatch, method, changed):
    monkeypatch.setattr(transformers.image_processing_backends.TorchvisionBackend, method, changed)
    processor = Processor(small_clip(), open_engine("cpu"))
    for _ in range(2):
        check_that_it_is_not_read(processor, small_clip(), "in its pixel_values differ")


@pytest.mark.parametrize("name", ["Detr", "Sam"])
def test_a_change_that_shows_only_in_shrinking_is_noticed(open_engine, monkeypatch, name):
    resize = transformers.image_processing_backends.TorchvisionBackend.resize
    monkeypatch.setattr(
        "transformers.image_processing_backends.TorchvisionBackend.resize",
        lambda *given, **options: resize(*given, **options | {"antialias": False}),
    )
    with pytest.raises(warmpix.InvalidArgumentError, match="in its pixel_values differ"):
        Processor(build(name), open_engine("cpu")).batch(MADE[:1])


@pytest.mark.parametrize(
    ("cap", "really"), [(90_000, 50_000), (4_000_000, 1_000_000), (4_000_000, 5_000_000)]
)
def test_a_change_of_qwens_cap_is_noticed(open_engine, monkeypatch, cap, really):
    module = sys.modules[type(reference := build("Qwen2VL", size=edges(3136, cap))).__module__]
    Processor(reference, engine := open_engine("cpu"))(MADE[:1])
    sizing = module.smart_resize
    monkeypatch.setattr(
        module,
        "smart_resize",
        lambda *given, **rest: sizing(*given, **rest | {"max_pixels": really}),
    )
    with pytest.raises(warmpix.InvalidArgumentError, match="on test images"):
        Processor(reference, engine).batch(MADE[:1])


@backends
@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
def test_qwens_older_names_override_its_size(open_engine, backend):
    engine, files = open_engine("cpu"), [MADE[0], MADE[3], jpeg(0, 640, 480)]
    for limits in [{"max_pixels": 9000}, {"min_pixels": 7000, "max_pixels": 30_000}]:
        reference = build("Qwen2VL", backend, size=edges(3136, 4_000_000))
        compare(Processor(reference, engine, **limits), reference, files, **limits)
        vars(reference).update(limits)
        compare(Processor(reference, engine), reference, files)


@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
def test_settings_that_are_changed_later_take_effect(open_engine):
    reference = build("Qwen2VL", size=edges(3136, 20_000))
    compare(processor := Processor(reference, open_engine("cpu")), reference, MADE[:2])
    reference.size.longest_edge = 8000
    compare(processor, reference, MADE[:2])
    for name, value in {"max_pixels": 4000, "image_mean": [0, 0.5, 1], "merge_size": 1}.items():
        setattr(reference, name, value)
        compare(processor, reference, MADE[:2])
    assert processor.transform.max_area == 4000
    reference.rescale_factor = 0.5
    check_that_it_is_not_read(processor, reference, "rescale_factor")


def test_an_unknown_setting_is_not_read_unless_it_has_its_default(open_engine, monkeypatch):
    class WithMore(transformers.CLIPImageProcessor.valid_kwargs, total=False):
        largest_input: int

    monkeypatch.setattr(transformers.CLIPImageProcessor, "valid_kwargs", WithMore)
    reference = build("CLIP", **VARIANTS[0][1], left_in_the_config=True)
    compare(processor := Processor(reference, open_engine("cpu")), reference, MADE[:1])
    reference.largest_input = 5000
    check_that_it_is_not_read(processor, reference, "it has largest_input=5000")
    reference.largest_input, reference.center_crop = None, lambda image, size: image
    check_that_it_is_not_read(processor, reference, "method center_crop")


@backends
@pytest.mark.parametrize("normalises", [True, False])
def test_the_default_dtype_is_followed(open_engine, backend, normalises):
    settings = VARIANTS[8][1] | {"do_normalize": normalises}
    processor = Processor(build("Detr", backend, **settings), open_engine("cpu"))
    for dtype in FLOATS:
        with default_dtype(dtype):
            compare(processor, build("Detr", backend, **settings), MADE[:2])


def test_a_torchvision_that_resizes_through_floats_is_followed(open_engine, monkeypatch):
    resize_v2_through_floats(monkeypatch)
    compare(Processor(small_clip(), open_engine("cpu")), small_clip(), MADE[:2])


def check_that_deep_greyscale_warns_once(engine):
    deep = save(Image.fromarray(np.full((9, 9), 0x80FF, np.uint16)), "PNG")
    expected = small_clip()(Image.new("L", (9, 9), 0x80), return_tensors="pt")["pixel_values"]
    for _ in ("decoded", "cached"):
        processor = Processor(small_clip(), engine)
        with warnings.catch_warnings(record=True, action="always") as caught:
            for files, count in [(MADE[:1], 0), ([MADE[0], deep], 1), ([deep], 1)]:
                got = processor(files)["pixel_values"]
                assert sum("departs from Pillow" in str(one.message) for one in caught) == count
        assert_same_tensor(got, expected)


def test_deep_greyscale_warns_once(engine):
    check_that_deep_greyscale_warns_once(engine)


def test_no_background_is_as_after_convert(open_engine):
    got = Processor(small_clip(), open_engine("cpu"))(MADE[7:8], background=None)
    expected = small_clip()(opened(MADE[7]).convert("RGB"), return_tensors="pt")
    assert_same_tensor(got["pixel_values"], expected["pixel_values"])


def test_a_class_is_read_by_what_it_does(open_engine):
    class Other(transformers.CLIPImageProcessor):
        image_mean = (0.1, 0.2, 0.3)

        def describe(self):
            return "another"

    for reference in (Other(**VARIANTS[0][1]), build("Blip", size=square(20))):
        compare(Processor(reference, open_engine("cpu")), reference, MADE)


def test_what_is_not_read(open_engine):
    class Own(transformers.CLIPImageProcessor):
        def preprocess(self, images, **arguments):
            return super().preprocess([image.rotate(180) for image in images], **arguments)

    engine = open_engine("cpu")
    for reference, arguments, words in [
        (build("Pixtral"), {}, "PixtralImageProcessor: it has steps of its own"),
        (Own(), {}, "Own: it has steps"),
        (build("CLIP", rescale_factor=1 / 127.5), {}, "rescale_factor"),
        (build("CLIP", resample=0), {}, "not 'nearest'"),
        (build("GotOcr2", size={"height": 8, "width": 9}), {"crop_to_patches": True}, "9x8"),
    ]:
        processor = Processor(reference, engine, **arguments)
        check_that_it_is_not_read(processor, reference, words, **arguments)
    for reference, arguments, words in [
        (build("CLIP", size={"longest_edge": 9}), {}, "its size is"),
        (build("ConvNext", size={"shortest_edge": 9}, crop_pct=0), {}, "its crop_pct"),
        (build("CLIP"), {"max_pixels": 9999}, "would not use max_pixels"),
    ]:
        with pytest.raises(warmpix.InvalidArgumentError, match=words):
            Processor(reference, engine, **arguments).batch(MADE[:1])
    with pytest.raises(warmpix.InvalidArgumentError, match=r"warmpix\.torch\.Processor"):
        warmpix.Transform.like(small_clip())


def test_bad_calls(open_engine):
    engine = open_engine("cpu")
    with pytest.raises(warmpix.InvalidArgumentError, match="not a processor of transformers"):
        Processor("google/vit-base-patch16-224", engine)
    with pytest.raises(warmpix.InvalidArgumentError, match="gives floats"):
        Processor(build("CLIP", do_normalize=False), engine, dtype=torch.uint8)(MADE[:1])
    for images, options, words in [
        (MADE, {"mode": "unchanged"}, "a Processor reads RGB"),
        (MADE, {"out": np.empty(1)}, "takes no out"),
        ([opened(MADE[0])], {"store_size": 9}, "store_size cannot be given"),
    ]:
        with pytest.raises(warmpix.InvalidArgumentError, match=words):
            Processor(small_clip(), engine)(images, **options)
