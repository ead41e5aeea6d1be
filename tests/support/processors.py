"""transformers' image processors, and their comparison with `Processor`."""

from collections.abc import Mapping

import numpy as np
import torch
import transformers

from tests.support.models import assert_same_tensor, opened

_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
# At the sizes of real models: the class, its settings, and the keywords of its call.
SIX = {
    "Gemma 3": (
        "Gemma3ImageProcessor",
        {"size": {"height": 896, "width": 896}},
        {
            "do_pan_and_scan": True,
            "pan_and_scan_min_crop_size": 256,
            "pan_and_scan_max_num_crops": 4,
            "pan_and_scan_min_ratio_to_activate": 1.2,
        },
    ),
    "Qwen3-VL": (
        "Qwen2VLImageProcessor",
        {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 1 << 24}, **_HALF},
        {},
    ),
    "SmolVLM": (
        "SmolVLMImageProcessor",
        {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
        {},
    ),
    "LLaVA-OneVision": ("LlavaOnevisionImageProcessor", _HALF, {}),
    "DINOv3": ("DINOv3ViTImageProcessor", {}, {}),
    "Depth Anything": (
        "DPTImageProcessor",
        {"size": {"height": 518, "width": 518}, "keep_aspect_ratio": True, "ensure_multiple_of": 14}
        | _IMAGENET,
        {"return_tensors": None},  # a list, as their sizes differ
    ),
}


def all_names():
    """Each model's default image processor: that on torchvision, unless it has only another."""
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    backends = IMAGE_PROCESSOR_MAPPING_NAMES.values()
    return sorted({one.get("torchvision") or next(filter(None, one.values())) for one in backends})


def build(name, backend="torchvision", **settings):
    suffix = "Pil" if backend == "pil" else ""
    return getattr(transformers, f"{name}ImageProcessor{suffix}")(**settings)


def expected_of(reference, files, **arguments):
    images = [opened(data) for data in files]
    if not getattr(reference, "do_convert_rgb", None):
        images = [image.convert("RGB") for image in images]
    return reference(images, **{"return_tensors": "pt"} | arguments)


def assert_same_inputs(got, expected, device, note=""):
    """Bit for bit, however they are nested, and with every tensor on the device."""
    if isinstance(got, torch.Tensor):
        assert str(got.device) == device, note
        assert type(got) is torch.Tensor, note
        assert_same_tensor(got, torch.as_tensor(expected), note)
    elif isinstance(expected, Mapping):
        assert len({isinstance(one, transformers.BatchFeature) for one in (got, expected)}) == 1
        assert set(got) == set(expected), note
        for name in expected:
            assert_same_inputs(got[name], expected[name], device, f"{note} in {name}")
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected), note
        for pair in zip(got, expected, strict=True):
            assert_same_inputs(*pair, device, note)
    else:
        assert type(got) is type(expected), note
        assert np.array_equal(got, expected), note
