"""Training with timm's recipe: its rate beside a preloaded tensor's, and its loss beside torch's.

Three curves are too few for a fourth to stay between them at every step. So a curve is within
their spread if it is no further from their mean than two of them are from each other.
"""

import gc
import itertools
import statistics
import tempfile
import time
from contextlib import ExitStack, closing

import numpy as np
import torch
from torchvision.datasets import ImageFolder

import warmpix
from benchmarks import recipes
from benchmarks.training.common import CLASSES, Trainer, write_tree
from warmpix.settings import usable_cores
from warmpix.torch import DataLoader

_ROUNDS, _SEEDS, _POINTS = 3, range(3), 10
_CACHES = {"from files": "256MiB", "cached": "4GiB"}


def _loader(kind, folder, batch, steps, device, **options):
    sampler = torch.utils.data.RandomSampler(folder, num_samples=steps * batch)
    return kind(folder, batch, sampler=sampler, pin_memory=device == "cuda", **options)


def _compare_rates(folder, engines, args):
    images = torch.randn(args.batch, 3, args.side, args.side, device=args.device)
    labels = torch.arange(args.batch, device=args.device) % CLASSES
    trainer, feeds = Trainer(args.device), {"preloaded": itertools.repeat((images, labels))}
    engines["cached"].add([path for path, _ in folder.samples], exif=False)
    with ExitStack() as stack:
        for name, engine in engines.items():
            loader = _loader(DataLoader, folder, args.batch, 1 << 30, args.device, engine=engine)
            feeds[name] = stack.enter_context(closing(iter(loader)))
        rates = {name: [] for name in feeds}
        for _, (name, feed) in itertools.product(range(_ROUNDS), feeds.items()):
            trainer.train(itertools.islice(feed, min(args.steps, 5)))
            start = time.perf_counter()
            trainer.train(itertools.islice(feed, args.steps))
            rates[name].append(args.steps * args.batch / (time.perf_counter() - start))
    print(f"preloaded: {statistics.median(rates['preloaded']):,.0f} images/s")
    for name in engines:
        share = np.median(np.divide(rates[name], rates["preloaded"]))
        print(f"{name}: {statistics.median(rates[name]):,.0f} images/s, {share:.0%} of preloaded")


def _curves(kind, folder, args, **options):
    """For each seed, the mean loss in each stretch of steps."""
    curves, batch = [], max(args.batch // 4, 2)
    for seed in _SEEDS:
        gc.collect()  # or a forked worker might free the last run's tensors, which needs CUDA
        torch.manual_seed(seed)
        trainer = Trainer(args.device, CLASSES)
        losses = trainer.train(
            _loader(kind, folder, batch, args.curve_steps, args.device, **options)
        )
        curves.append([part.mean() for part in np.array_split(losses, min(_POINTS, len(losses)))])
    return np.array(curves)


def _distance(first, second):
    return float(np.sqrt(np.mean((first - second) ** 2)))


def _compare_losses(folder, engine, args):
    ours = _curves(DataLoader, folder, args, engine=engine)
    theirs = _curves(torch.utils.data.DataLoader, folder, args, num_workers=usable_cores())
    for name, curves in ("torch", theirs), ("warmpix", ours):
        for seed, curve in enumerate(curves):
            print(f"{name:>7}, seed {seed}: {' '.join(f'{loss:.3f}' for loss in curve)}")
    mean = ours.mean(axis=0)
    between = np.count_nonzero((theirs.min(axis=0) <= mean) & (mean <= theirs.max(axis=0)))
    print(f"our mean is between torch's lowest and highest at {between} of {len(mean)} points")
    spread = max(itertools.starmap(_distance, itertools.combinations(theirs, 2)))
    distances = [_distance(curve, theirs.mean(axis=0)) for curve in ours]
    within = sum(distance <= spread for distance in distances)
    print(
        f"{within} of our {len(ours)} curves lie within the spread of torch's seeds, {spread:.3f}: "
        f"they are {', '.join(f'{distance:.3f}' for distance in distances)} from its mean"
    )


def main(args):
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        write_tree(args.folder, root, args.files)
        folder = ImageFolder(root, recipes.rand_augment(args.side))
        engines = {
            name: stack.enter_context(warmpix.Engine(args.device, size))
            for name, size in _CACHES.items()
        }
        _compare_rates(folder, engines, args)
        _compare_losses(folder, engines["from files"], args)
