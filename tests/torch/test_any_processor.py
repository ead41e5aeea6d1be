"""Every image processor of transformers, and six on the corpus. The run's summary counts them."""

import io
import re
import zlib

import numpy as np
import pytest
from PIL import Image

import warmpix
from tests.conftest import GPU
from tests.support.models import MADE, corpus_batches, import_torch
from tests.support.server import ROOT

torch = import_torch()
pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")

from benchmarks.processors import SIX  # noqa: E402
from tests.support.processors import all_names, assert_same_inputs, expected_of  # noqa: E402
from warmpix.torch import Processor  # noqa: E402

# It would put a wrong result right.
pytestmark = pytest.mark.filterwarnings("error:the device's first batch differs")

PAIR = [MADE[0], MADE[1]]
_RNG = np.random.default_rng(0)
# What those need that have no default for it, or whose default needs Tesseract.
SETTINGS = {
    "ImageGPT": {"clusters": _RNG.uniform(-1, 1, (16, 3)).astype(np.float32).tolist()},
    "LayoutLMv2": {"apply_ocr": False},
    "LayoutLMv3": {"apply_ocr": False},
    "TimmWrapper": {"pretrained_cfg": {"input_size": (3, 64, 64), "crop_pct": 0.9}},
}
ARGUMENTS = {
    "VitMatte": {"trimaps": [_RNG.integers(0, 256, (90, 131), np.uint8)] * 2},
    "VitPose": {"boxes": [[[5, 8, 40, 50]]] * 2},
}

_PAGE = (ROOT / "docs/models.md").read_text()
IS_DOCUMENTED = f"of transformers {transformers.__version__.rpartition('.')[0]} equal" in _PAGE
_LISTS = re.findall(r"^(?:Recorded, )?(Read|with a step on the host): ([^.]*)", _PAGE, re.M)
DOCUMENTED = {name: way.lower() for way, names in _LISTS for name in re.findall(r"\w+", names)}


def short(name):
    return name.replace("ImageProcessor", "")


def is_read(processor):
    try:
        return bool(processor.transform)
    except warmpix.InvalidArgumentError:
        return False


def real_result(reference, arguments):
    """Of two sizes, if the processor can batch those."""
    try:
        return PAIR, expected_of(reference, PAIR, **arguments)
    except (ValueError, RuntimeError):
        return PAIR[:1] * 2, expected_of(reference, PAIR[:1] * 2, **arguments)


@pytest.mark.parametrize("name", all_names(), ids=short)
@pytest.mark.parametrize("device", ["cpu", GPU])
def test_with_its_defaults(engine, name, request):
    def note(outcome):
        request.node.user_properties.append((f"image processors on {engine.device}", outcome))

    note("not equal")
    arguments = ARGUMENTS.get(short(name), {})
    try:
        if short(name) == "VitPose":
            import scipy  # noqa: F401
        reference = getattr(transformers, name)(**SETTINGS.get(short(name), {}))
        files, expected = real_result(reference, arguments)
    except ImportError as error:
        note("cannot run without another package")
        pytest.skip(" ".join(str(error).split())[:100])
    processor = Processor(reference, engine)
    opened = [Image.open(io.BytesIO(data)) for data in files]
    assert_same_inputs(processor(opened, **arguments), expected, engine.device, "of PIL images")
    report = processor.report()
    assert report["images"] == len(files)
    if is_read(processor):
        assert_same_inputs(processor(files, **arguments), expected, engine.device, "of files")
    way = "with a step on the host" if report["on_host"] else "recorded"
    note(f"equal, {(way := 'read' if is_read(processor) else way)}")
    if engine.device == "cpu" and IS_DOCUMENTED:
        assert DOCUMENTED.get(short(name), "recorded") == way, "in docs/models.md"


_PARTS = 4  # so that workers share a model's files
_AT_ONCE = 4  # SmolVLM makes 85 MB of an image


@pytest.mark.parametrize("model", SIX)
@pytest.mark.parametrize(
    ("kernel_device", "part"),
    [("emulated", 0), *[pytest.param("cuda:0", n, marks=pytest.mark.gpu) for n in range(_PARTS)]],
)
def test_six_on_the_corpus(kernels, kernel_device, part, model, request):
    files = [data for batch in corpus_batches(kernel_device, model) for data in batch]
    if kernel_device == "emulated":
        files = [files[zlib.crc32(model.encode()) % len(files)]]
    files = files[part::_PARTS]
    name, settings, arguments = SIX[model]
    reference = getattr(transformers, name)(**settings)
    processor = Processor(reference, kernels)
    for first in range(0, len(files), _AT_ONCE):
        some = files[first : first + _AT_ONCE]
        expected = expected_of(reference, some, **arguments)
        assert_same_inputs(processor(some, **arguments), expected, kernels.device, f"from {first}")
    report = processor.report()
    assert report["images"] == len(files)
    assert all(re.search("decoding|alpha_composite", why) for why in report["reasons"]), report
