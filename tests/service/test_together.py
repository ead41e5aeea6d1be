"""Concurrent requests for one image each, which share their decode, launches and download."""

import asyncio
from collections import Counter

import pytest

from tests.support.emulated import EmulatedDevice
from tests.support.images import assert_same, jpeg, reference, unfinished
from warmpix import (
    InvalidArgumentError,
    Key,
    OutOfMemoryError,
    OverloadedError,
    Tiles,
    TooLargeError,
    Transform,
)
from warmpix.api.store import Delivery
from warmpix.codecs.jpeg.format import JpegFormat
from warmpix.service.local.store import LocalStore
from warmpix.sources.keys import Options

FILES = [jpeg(seed, 64 + 3 * seed, 90 - seed) for seed in range(12)]
SIZED = [Transform(resize=40, crop=32), Transform(resize=25), Transform(crop=(100, 9))]
OTHERS = [
    None,
    Transform(resize=(7, 9), filter="bicubic", dtype="float16", layout="NCHW", mean=0.5),
    Transform(resize=30, channels="L", dtype="bfloat16", layout="channels_last"),
    Transform(resize=30, arithmetic="opencv"),
    Transform(resize=20, pad=48),
    Transform(tiles=Tiles(16, most=4)),
    Transform(resize=(1300, 1200)),  # more than a staging slot
]


def ask_together(store, requests):
    """Each is a source, a transform and perhaps a Delivery. Gives an array or an error for each."""

    async def ask(source, spec, delivery=None):
        answer = await store.image(source, Options(), spec, delivery or Delivery())
        assert answer.results[0].shape == answer.array.shape
        return answer.array.numpy().copy()

    async def ask_all():
        return await asyncio.gather(*(ask(*one) for one in requests), return_exceptions=True)

    return asyncio.run(ask_all())


def alone(engine, data, spec):
    return engine.batch(data, spec).split()[0].as_stored().numpy() if spec else reference(data)


@pytest.fixture
def open_store():
    stores = []
    yield lambda engine: stores.append(LocalStore(engine)) or stores[-1]
    for store in stores:
        store.close()


def test_jpeg_files_of_any_formats_share_their_launches_and_fail_alone(open_engine, open_store):
    engine = open_engine("emulated")
    store, launches = open_store(engine), engine._runtime.device.launches
    specs = [None, Transform(resize=(1, 65501)), Transform(resize=(9, 9), channels="L"), SIZED[0]]
    formats = [JpegFormat(20 * n, n % 3) for n in range(len(specs))]

    async def ask_all():
        given = zip(FILES, specs, [Delivery(jpeg=format) for format in formats], strict=False)
        asks = (store.image(file, Options(), spec, delivery) for file, spec, delivery in given)
        return await asyncio.gather(*asks, return_exceptions=True)

    answers = asyncio.run(ask_all())
    assert launches["launch_code_tiles"] == 1
    assert isinstance(answers[1], InvalidArgumentError)
    for n in 0, 2, 3:
        (expected,) = open_engine("cpu").encode(FILES[n], specs[n], **vars(formats[n]))
        assert answers[n].array.data == expected


def test_each_gets_its_own_transform(engine, open_store):
    store, files = open_store(engine), [*FILES[:3], unfinished(0)]
    engine.add(files[0])
    pairs = [(data, spec) for spec in SIZED + OTHERS for data in files]
    sources = [(Key.of(data) if data is files[0] else data, spec) for data, spec in pairs]
    for (data, spec), got in zip(pairs, ask_together(store, sources), strict=True):
        assert_same(got, alone(engine, data, spec))
    assert (asyncio.run(store.stats())["batches"], engine.stats()["decodes"]) == (1, 4)


def test_transforms_that_differ_in_size_share_their_launches_and_one_wait(kernels, open_store):
    store, calls, runtime = open_store(kernels), Counter(), kernels._runtime

    def counted(name, function):
        return lambda *args: calls.update([name]) or function(*args)

    keys = [result.key for result in kernels.add(FILES)]
    for name, kernel in runtime.executor.kernels.items():
        runtime.executor.kernels[name] = counted(name, kernel)
    runtime.transfers.download_many = counted("download", runtime.transfers.download_many)
    store._call = None  # no request needs a thread of its own
    answers = ask_together(store, [(key, spec) for key in keys for spec in SIZED])
    assert calls == dict.fromkeys(["make_weights", "first_pass", "second_pass", "download"], 1)
    assert_same(answers[-1], alone(kernels, FILES[-1], SIZED[-1]))


def test_each_fails_alone(open_engine, device, open_store):
    def refuse(size):
        raise OverloadedError("full")

    engine, spec = open_engine(device, max_pixels=40_000, max_output_size=100_000), SIZED[1]
    sliver = jpeg(0, 600, 8)
    good, *bad, last = ask_together(
        open_store(engine),
        [
            (FILES[0], spec),
            (FILES[1], spec, Delivery(admit=refuse)),
            (FILES[2], None, Delivery(admit=refuse)),
            (sliver, spec),
            (FILES[3], Transform(crop=100, dtype="float32")),
            (FILES[4], spec),
        ],
    )
    assert list(map(type, bad)) == [OverloadedError] * 2 + [TooLargeError] * 2
    assert ("max_pixels" in str(bad[2]), "max_output_size" in str(bad[3])) == (True, True)
    assert_same(good, alone(engine, FILES[0], spec))
    assert_same(last, alone(engine, FILES[4], spec))


def test_those_that_do_not_fit_the_device_together_are_made_one_by_one(open_engine, open_store):
    class Small(EmulatedDevice):
        def allocate(self, size, stream):
            if size > 1 << 20:
                raise MemoryError
            return super().allocate(size, stream)

    engine, spec = open_engine(Small()), Transform(resize=(300, 300))
    requests = [(data, spec) for data in FILES[:6]] + [(FILES[0], Transform(resize=(700, 700)))]
    *fitting, too_large = ask_together(open_store(engine), requests)
    assert isinstance(too_large, OutOfMemoryError)
    for data, got in zip(FILES[:6], fitting, strict=True):
        assert_same(got, alone(engine, data, spec))
