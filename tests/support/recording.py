"""Runs a program's code plainly and under the recorder, without a loader."""

import io
import random

import numpy as np
import pytest
from PIL import Image

from tests.support.images import picture, save

torch = pytest.importorskip("torch")

from warmpix.torch.outputs import SideStreams  # noqa: E402
from warmpix.torch.recording import Recorder  # noqa: E402
from warmpix.torch.replay import Replay  # noqa: E402

MODES = ("RGB", "L", "P", "LA", "RGBA")


def file_of(seed, mode="RGB", width=64, height=48):
    """A JPEG in the modes that JPEG has, and else a PNG."""
    image = picture(seed, width, height)
    if mode == "P":
        return save(image.quantize(21), "PNG")
    image = image.convert(mode)
    if "A" in mode:
        image.putalpha(picture(seed + 1, width, height).convert("L"))
    return save(image, "PNG" if "A" in mode else "JPEG")


def opened(seed=0, mode="RGB", width=64, height=48, _files={}):  # noqa: B006
    """Opens such a file. The first call for each must not be recorded."""
    key = seed, mode, width, height
    if key not in _files:
        _files[key] = file_of(*key)
    return Image.open(io.BytesIO(_files[key]))


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def replayed(engine, recording, recorder):
    if not recording.has_images:
        return recording.batch
    replay = Replay(recording, SideStreams(engine.backend))
    return replay.finish(engine.run(replay.task())).batch(recorder)


def recorded(engine, make, seed=0):
    """Gives what `make` returns, as the device makes it, and the counts. The recorder's own check
    is off, as it would put a wrong result right."""
    recorder = Recorder()
    recorder.trust()
    seed_all(seed)
    with recorder:
        batch = make()
    recording = recorder.pack(batch)
    return replayed(engine, recording, recorder), recording.counts


def assert_equal(got, expected, note=""):
    assert type(got) is type(expected), note
    if isinstance(expected, torch.Tensor):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), note
        got, expected = (one.as_subclass(torch.Tensor).cpu() for one in (got, expected))
        wrong = int(((got != expected) & ~(got.isnan() & expected.isnan())).sum())
        assert wrong == 0, f"{wrong} of {got.numel()} values differ {note}"
    elif isinstance(expected, np.ndarray):
        assert got.dtype == expected.dtype, note
        assert np.array_equal(got, expected), note
    elif isinstance(expected, list | tuple | dict):
        assert len(got) == len(expected), note
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_equal(got[key], expected[key], note)
    else:
        assert got == expected, note


def both_ways(engine, make, seed=0):
    """Like `recorded`, and checks that the result and the draws are those of a plain run."""
    seed_all(seed)
    expected, draws = make(), (random.random(), np.random.rand(), torch.rand(()))
    got, counts = recorded(engine, make, seed)
    assert draws == (random.random(), np.random.rand(), torch.rand(()))
    assert_equal(got, expected, f"with seed {seed}")
    return got, counts
