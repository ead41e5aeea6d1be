"""The store interface: data in, and data out."""

import asyncio
import pickle
import subprocess
import sys

import numpy as np
import pytest

from tests.support.images import assert_same, jpeg, reference
from tests.support.pipeline import expected_batch
from tests.support.server import ROOT
from warmpix import Key, Transform
from warmpix.api.store import BatchRequest, Delivery
from warmpix.service.bodies.responses import image_response
from warmpix.service.local.store import LocalStore
from warmpix.sources.keys import Options

DATA = jpeg(0)


@pytest.fixture
def store(engine):
    opened = LocalStore(engine)
    yield opened
    opened.close()


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("warmpix.api.store", ["fastapi", "starlette", "warmpix.service", "warmpix.engine"]),
        ("warmpix.cluster.shard", ["fastapi", "starlette"]),
    ],
)
def test_it_knows_nothing_of_http(module, unwanted):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert module in loaded
    assert set(unwanted).isdisjoint(loaded)


@pytest.mark.parametrize("files", [[DATA, b"junk", DATA], [b"junk"]])
def test_an_answer_is_pickled_without_a_copy_of_its_pixels(store, files):
    spec, buffers = Transform(crop=40, dtype="float16"), []
    request = BatchRequest(spec, on_error="skip")
    answer = asyncio.run(store.batch(files, Options(), request, Delivery()))
    packed = pickle.dumps(answer, 5, buffer_callback=buffers.append)
    results, array, _ = pickle.loads(packed, buffers=buffers)
    assert len(packed) < 2000
    assert [result.error is None for result in results] == [data is DATA for data in files]
    assert_same(array.numpy(), expected_batch([DATA] * 2, spec)[: files.count(DATA)])


@pytest.mark.parametrize("format", ["npy", "raw", "frame"])
def test_a_plain_hit_takes_no_further_thread_and_no_copy(store, monkeypatch, format):
    async def hit():
        monkeypatch.setattr(asyncio.get_running_loop(), "run_in_executor", None)
        answer = await store.image(DATA, Options(), None, Delivery())
        response = await image_response(answer, format, None)
        monkeypatch.undo()
        return answer.array.numpy(), np.frombuffer(response.body, np.uint8)

    store.engine.add(DATA)
    image, body = asyncio.run(hit())
    assert_same(image, reference(DATA))
    assert np.shares_memory(image, body)


def test_a_result_alone_has_the_transforms_shape(store):
    store.engine.add(DATA)
    answer = asyncio.run(store.image(Key.of(DATA), Options(), Transform(crop=8), Delivery(False)))
    (result,), array, _ = answer
    assert (result.shape, result.cached, array) == ((8, 8, 3), True, None)
