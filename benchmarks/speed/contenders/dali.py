"""DALI with its own prefetching, at the best of a few settings."""

import gc
import itertools
import traceback
from typing import NamedTuple

import numpy as np
import nvidia.dali
import torch
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator

from benchmarks.speed.contenders import CORES, check, feeds
from benchmarks.speed.inputs import pillow_image

_CHECKED = 8  # images
_MEAN_DIFFERENCE = 4  # from Pillow, which interpolates chroma where DALI repeats it


class Setting(NamedTuple):
    threads: int
    hardware: float = 0.9  # the share of a batch that the GPU's JPEG engines decode
    decode_crop: bool = False  # only the box is decoded
    mmap: bool = True


def start(device, with_torch):
    torch.zeros(1, device=device)
    return {"name": f"DALI {nvidia.dali.__version__}"}


def _pipeline(batch, device, setting, **more):
    return pipeline_def(
        batch_size=batch,
        num_threads=setting.threads,
        device_id=0 if device == "cuda" else None,
        prefetch_queue_depth=feeds.PREFETCH,
        seed=1,
        **more,
    )


def _decoder_options(device, setting):
    if device == "cpu":
        return {"device": "cpu"}
    return {"device": "mixed", "hw_decoder_load": setting.hardware}


class _Tuned:
    """Opens a feed for each setting. The first turn times them all, and keeps the best."""

    measure, figure = staticmethod(feeds.rate), "rate"

    def __init__(self, images, device, settings):
        self._images, self._device = images, device
        self._feeds, self._best = {}, None
        self.notes = {}
        for setting in settings:
            try:
                self._feeds[setting] = self._open(setting)
            except RuntimeError as error:
                traceback.print_exc()
                self.notes[str(setting)] = f"failed: {error}"[:500]
        check(self._feeds, f"no setting works: {self.notes}")

    def _time(self, setting, seconds):
        return self.measure(self._feeds[setting], self._images.batch, self._device, seconds)

    def turn(self, seconds):
        if self._best is None:
            scores = {s: self._time(s, seconds)[self.figure] for s in self._feeds}
            self._best = max(scores, key=scores.get)
            self._feeds = {self._best: self._feeds[self._best]}
            gc.collect()  # or the other pipelines would be torn down while this one is timed
            self.notes |= {str(s): score for s, score in scores.items()}
            self.notes["chosen"] = str(self._best)
        return self._time(self._best, seconds)


class Decode(_Tuned):
    """From bytes on the host to pixels on the device. It is spared EXIF rotation."""

    def __init__(self, work, images, device, cleanup):
        self._batches = [
            [np.frombuffer(images.copy(number), np.uint8) for number in numbers]
            for numbers in images.numbers(work.batches)
        ]
        super().__init__(images, device, [Setting(4, 1.0), Setting(CORES), Setting(CORES, 0.75)])

    def _open(self, setting):
        batches = itertools.cycle(self._batches)

        @_pipeline(self._images.batch, self._device, setting)
        def graph():
            encoded = fn.external_source(lambda: next(batches), no_copy=True, dtype=types.UINT8)
            options = _decoder_options(self._device, setting)
            return fn.decoders.image(encoded, adjust_orientation=False, **options)

        pipeline = graph()
        pipeline.build()
        feed = (pipeline.run()[0] for _ in itertools.count())
        self._check_pixels(next(feed).as_cpu())
        feeds.skip(feed, 4)
        return feed

    def _check_pixels(self, decoded):
        for number in range(min(_CHECKED, self._images.batch)):
            got = np.array(decoded[number]).astype(np.int16)
            expected = np.asarray(pillow_image(self._images.original(number), upright=False))
            close = got.shape == expected.shape and abs(got - expected).mean() < _MEAN_DIFFERENCE
            check(close, f"image {number} is far from Pillow's")


class Loader(_Tuned):
    """Shuffled files to random resized crops, flipped and normalised, as torch tensors."""

    from_files = (
        Setting(4, 1.0, decode_crop=True),
        Setting(CORES, 0.75, decode_crop=True),
        Setting(CORES, 0.9, decode_crop=True, mmap=False),
        Setting(CORES, 0.9),
    )
    from_cache = Setting(4), Setting(2), Setting(1)  # the cache holds only whole images

    def __init__(self, work, images, device, cleanup, cached):
        self._paths, self._cached = images.paths(work.batches), cached
        self._warm_up = 2 * work.batches if cached else 6
        self._cache = {
            "cache_size": 64 + images.decoded_bytes(work.batches) * 5 // 4 // 2**20,
            "cache_threshold": 0,
            "cache_type": "threshold",
        }
        super().__init__(images, device, self.from_cache if cached else self.from_files)

    def _crops(self, encoded, setting):
        options = _decoder_options(self._device, setting) | (self._cache if self._cached else {})
        size = [feeds.SIDE, feeds.SIDE]
        if setting.decode_crop:
            return fn.resize(fn.decoders.image_random_crop(encoded, **options), size=size)
        return fn.random_resized_crop(fn.decoders.image(encoded, **options), size=size)

    def _open(self, setting):
        @_pipeline(self._images.batch, self._device, setting)
        def graph():
            encoded, labels = fn.readers.file(
                files=self._paths,
                shuffle_after_epoch=True,
                skip_cached_images=self._cached and self._device == "cuda",
                dont_use_mmap=not setting.mmap,
            )
            images = fn.crop_mirror_normalize(
                self._crops(encoded, setting),
                mirror=fn.random.coin_flip(),
                mean=[255 * value for value in feeds.MEAN],
                std=[255 * value for value in feeds.STD],
                dtype=types.FLOAT,
                output_layout="CHW",
            )
            return images, labels

        feed = DALIGenericIterator([graph()], ["images", "labels"])
        feeds.skip(feed, self._warm_up)
        feeds.check_batch(next(feed)[0]["images"], self._images.batch, self._device)
        return feed


class Recipe(_Tuned):
    """Its RandAugment: two steps at 9 of 10. It is spared bicubic filters and erasing."""

    def __init__(self, work, images, device, cleanup):
        self._paths = images.paths(work.batches)
        threads = (4, 1.0), (CORES, 0.75), (CORES, 0.9)
        super().__init__(images, device, [Setting(*pair, decode_crop=True) for pair in threads])

    def _open(self, setting):
        from nvidia.dali.auto_aug.rand_augment import rand_augment

        paths, options = self._paths, _decoder_options(self._device, setting)
        mean, std = ([255 * value for value in values] for values in (feeds.MEAN, feeds.STD))

        @_pipeline(self._images.batch, self._device, setting, enable_conditionals=True)
        def graph():
            encoded, labels = fn.readers.file(files=paths, shuffle_after_epoch=True)
            crops = fn.decoders.image_random_crop(encoded, **options)
            crops = fn.resize(crops, size=[feeds.SIDE, feeds.SIDE])
            images = fn.crop_mirror_normalize(
                rand_augment(crops, n=2, m=9, num_magnitude_bins=11),
                mirror=fn.random.coin_flip(),
                mean=mean,
                std=std,
                dtype=types.FLOAT,
                output_layout="CHW",
            )
            return images, labels

        feed = DALIGenericIterator([graph()], ["images", "labels"])
        feeds.skip(feed, 6)
        feeds.check_batch(next(feed)[0]["images"], self._images.batch, self._device)
        return feed


class Loop(Loader):
    measure, figure = staticmethod(feeds.speed_left), "speed left"
    from_files = Setting(4, 1.0, decode_crop=True), Setting(CORES, 0.9)
