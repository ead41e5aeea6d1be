"""warmpix. Cold is from bytes on the host to pixels in the cache, and every image is a miss."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cupy

import warmpix
from benchmarks.common import fresh_batch, median_seconds, on_disk
from warmpix.transform.spec import IMAGENET_MEAN, IMAGENET_STD

CACHE_BYTES = 4 << 30
SPEC = warmpix.Transform(
    resize=256, crop=224, mean=IMAGENET_MEAN, std=IMAGENET_STD, dtype="float16", layout="NCHW"
)
_PER_THREAD = 3


def cold_rates(engine, images):
    """By callers. The cache is emptied, untimed, before each measurement."""

    def fresh(count):
        engine.clear()
        return [images.fresh() for _ in range(count)]

    yield "1 caller", images.batch / median_seconds(engine.add, partial(fresh, 1))
    with ThreadPoolExecutor(2) as threads:
        seconds = median_seconds(
            lambda *b: list(threads.map(engine.add, b)), partial(fresh, 2 * _PER_THREAD)
        )
    yield "2 callers", 2 * _PER_THREAD * images.batch / seconds


def hit_rates(engine, images):
    def eight_calls(call, sources):
        for _ in range(8):
            call(sources)
        cupy.cuda.runtime.deviceSynchronize()

    calls = {"read": engine.read, "batch": partial(engine.batch, transform=SPEC)}
    with on_disk(images.fresh()) as paths:
        keys = [result.key for result in engine.add(paths)]
        for how, sources in (("", keys), (" by path", paths)):
            for work, call in calls.items():
                seconds = median_seconds(partial(eight_calls, call, sources))
                yield work + how, "", 8 * images.batch / seconds


def measure(images, decoder="cuda"):
    free_before = cupy.cuda.runtime.memGetInfo()[0]
    with warmpix.Engine("cuda:0", CACHE_BYTES, decoder=decoder) as engine:
        for settings, rate in cold_rates(engine, images):
            yield "cold", settings, rate
        while not engine.stats()["evictions"]:
            engine.add(images.fresh())
        yield (
            "cold, evicting",
            "1 caller",
            images.batch / median_seconds(engine.add, lambda: [images.fresh()]),
        )
        yield "latency", "", median_seconds(engine.add, lambda: [fresh_batch([images.typical], 1)])
        stats = engine.stats()
        if stats["hits"] or stats["failures"]:
            raise RuntimeError(f"not every image was a decoded miss: {stats}")
        yield "fallbacks", "", sum(stats["fallbacks"].values())
        # As one batch: a lone file would take another path than the one that was timed.
        results = engine.add(images.fresh(), exif=False)[: len(images.files)]
        yield "pixels", "", (engine.get(result.key).numpy() for result in results)
        if decoder != "cuda":
            return
        yield from hit_rates(engine, images)
        taken = free_before - cupy.cuda.runtime.memGetInfo()[0] - CACHE_BYTES
        yield "device bytes", "", max(taken, engine.stats()["scratch_peak_bytes"])
        yield "pinned bytes", "", engine.stats()["pinned_bytes"]
