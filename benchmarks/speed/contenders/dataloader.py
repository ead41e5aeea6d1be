"""torch's DataLoader."""

import functools

import torch
import torchvision

from benchmarks import recipes
from benchmarks.speed.contenders import CORES, feeds
from benchmarks.speed.contenders.passes import Passes
from benchmarks.speed.inputs import pillow_image


def start(device, with_torch):
    return {"name": f"torch {torch.__version__}"}


class _Loader:
    """With a worker for each core. It is spared the copy to the GPU.

    Its batches are small, so that a turn, which needs several from each worker, is short. A
    worker's time for an image does not depend on that.
    """

    def _open(self, dataset, batch, sides, cleanup, **options):
        self._batch, self.notes = batch, {"workers": CORES, "batch": batch}
        self._feed = iter(torch.utils.data.DataLoader(dataset, batch, num_workers=CORES, **options))
        cleanup.callback(vars(self).clear)  # which ends the workers
        feeds.check_views(next(self._feed)[0], batch, sides, "cpu")
        feeds.skip(self._feed, CORES)

    def turn(self, seconds):
        return feeds.rate(self._feed, self._batch, "cpu", seconds, workers=CORES)


def _each(transforms, image):
    return [transform(image) for transform in transforms]


class Recipe(_Loader):
    def __init__(self, work, images, device, cleanup, recipe):
        transform, batch = getattr(recipes, recipe)(), 32
        if isinstance(transform, list):
            transform, batch = functools.partial(_each, transform), 8
        folder = torchvision.datasets.ImageFolder(images.folder, transform)
        options = {"sampler": feeds.endless_sampler(folder)}
        self._open(folder, min(batch, images.batch), feeds.SIDES[recipe], cleanup, **options)


class Program(Passes):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.warm_up()


class Shards(_Loader):
    def __init__(self, work, images, device, cleanup):
        transform = recipes.crop_and_flip()
        dataset = recipes.endless_shards(
            images.shards(), lambda file: transform(pillow_image(file, upright=False))
        )
        self._open(dataset, min(32, images.batch), [feeds.SIDE], cleanup)
