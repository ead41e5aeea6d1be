"""DALI's mixed decoder and its cache, with its own prefetching."""

import itertools
import math

import cupy
import numpy as np
from nvidia.dali import fn, pipeline_def, types
from PIL import Image

from benchmarks.common import median_seconds, on_disk
from warmpix.settings import usable_cores
from warmpix.transform.spec import IMAGENET_MEAN, IMAGENET_STD


def _rate(pipeline, batch):
    def eight_runs():
        for _ in range(8):
            pipeline.run()
        cupy.cuda.runtime.deviceSynchronize()

    return 8 * batch / median_seconds(eight_runs, seconds=0.3, warm_up=1, least=3)


def _decoding(files, threads, **options):
    arrays = [np.frombuffer(data, np.uint8) for data in files]

    @pipeline_def(batch_size=len(files), num_threads=threads, device_id=0)
    def graph():
        encoded = fn.external_source(lambda: arrays, no_copy=True, dtype=types.UINT8)
        return fn.decoders.image(encoded, device="mixed", adjust_orientation=False, **options)

    return graph()


def _caching(paths, threads, resize):
    mebibytes = 64 + sum(3 * math.prod(Image.open(path).size) for path in paths) * 5 // 4 // 2**20

    @pipeline_def(batch_size=len(paths), num_threads=threads, device_id=0)
    def graph():
        encoded, _ = fn.readers.file(files=paths, skip_cached_images=True)
        images = fn.decoders.image(
            encoded, device="mixed", cache_size=mebibytes, cache_threshold=0, cache_type="threshold"
        )
        if not resize:
            return images
        mean, std = ([255 * value for value in values] for values in (IMAGENET_MEAN, IMAGENET_STD))
        images = fn.resize(images, resize_shorter=256)
        return fn.crop_mirror_normalize(
            images, crop=(224, 224), mean=mean, std=std, dtype=types.FLOAT16
        )

    return graph()


def measure(images):
    files, cores = images.fresh(), usable_cores()
    rates = {}
    for threads, load in ((4, 1.0), (cores, 0.9), (cores, 0.75)):
        rates[load] = _rate(_decoding(files, threads, hw_decoder_load=load), images.batch)
        yield "cold", f"{threads} threads, hardware load {load}", rates[load]
    load = max(rates, key=rates.get)  # what the engines leave goes to decoders with other pixels
    decoded = _decoding(images.files, 4, hw_decoder_load=load).run()[0].as_cpu()
    yield (
        "pixels",
        f"hardware load {load}",
        (np.array(decoded[i]) for i in range(len(images.files))),
    )
    with on_disk(files) as paths:
        for work, threads in itertools.product(("read", "batch"), (1, 2, 4)):
            rate = _rate(_caching(paths, threads, work == "batch"), images.batch)
            yield work, f"{threads} threads", rate
