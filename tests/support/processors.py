"""transformers' image processors, and their comparison with `Processor`."""

from collections.abc import Mapping

import numpy as np
import torch
import transformers

from tests.support.models import assert_same_tensor, opened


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
