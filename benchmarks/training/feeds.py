"""ResNet-18 training images/s on one GPU, by how it is fed.

Every feed gives float32 NCHW batches of 256 random resized crops; the model runs in bfloat16,
channels last. Processes each train a model of their own on the same images, as in a sweep.
"""

import itertools
import tempfile
import time

import torch
import torchvision

import warmpix
from benchmarks import recipes
from benchmarks.training.common import Trainer, write_tree
from tests.support.server import Server
from warmpix.settings import usable_cores
from warmpix.torch import ImageLoader

IMAGES, BATCH, PROCESSES = 5120, 256, 4
RUNS = [(1, "preloaded"), (1, "engine"), (1, "client"), (1, "dataloader")]
RUNS += [(PROCESSES, feed) for feed in ("preloaded", "client", "dataloader")]


def open_feed(name, folder, url, seed, processes):
    """Batches, the steps to warm up for, and the steps to time."""
    if name == "dataloader":
        dataset = torchvision.datasets.ImageFolder(folder, recipes.crop_and_flip())
        workers = max(usable_cores() // processes, 1)
        sampler = torch.utils.data.RandomSampler(dataset, num_samples=4 * workers * BATCH)
        loader = torch.utils.data.DataLoader(
            dataset,
            BATCH,
            sampler=sampler,
            num_workers=workers,
            pin_memory=True,
            multiprocessing_context="fork",
        )
        return iter(loader), workers, 3 * workers
    timed = 160 if processes == 1 else 60
    if name == "preloaded":
        images = torch.randn(BATCH, 3, 224, 224, device="cuda")
        return itertools.repeat((images, torch.arange(BATCH, device="cuda") % 8)), 8, timed
    engine = (
        warmpix.Engine("cuda:0", "4GiB") if name == "engine" else warmpix.Client(url, share=True)
    )
    loader = ImageLoader(
        folder, engine, BATCH, shuffle=True, seed=seed, random_crop=True, random_flip=True
    )
    return itertools.chain.from_iterable(itertools.repeat(loader)), len(loader), timed


def work(rank, folder, url, barriers, times):
    trainer = Trainer()
    for processes, name in RUNS:
        barriers[PROCESSES].wait()
        if rank < processes:
            feed, warm_up, steps = open_feed(name, folder, url, rank, processes)
            trainer.train(itertools.islice(feed, warm_up))
            barriers[processes].wait()
            start = time.monotonic()
            trainer.train(itertools.islice(feed, steps))
            times.put((start, time.monotonic(), steps * BATCH))
            del feed


def main(source):
    context = torch.multiprocessing.get_context("spawn")
    barriers, times = {n: context.Barrier(n) for n in (1, PROCESSES)}, context.Queue()
    with (
        tempfile.TemporaryDirectory() as scratch,
        Server(
            "--device", "cuda:0", "--uds", f"{scratch}/http", "--share", f"{scratch}/share"
        ) as server,
    ):
        write_tree(source, f"{scratch}/images", IMAGES)
        arguments = f"{scratch}/images", server.url, barriers, times
        workers = torch.multiprocessing.spawn(work, arguments, PROCESSES, join=False)
        for processes, name in RUNS:
            starts, ends, counts = zip(
                *(times.get(timeout=90) for _ in range(processes)), strict=True
            )
            rate = sum(counts) / (max(ends) - min(starts))
            if name == "preloaded":
                ceiling = rate
            print(f"{processes} x {name}: {rate:,.0f} images/s, {rate / ceiling:.0%} of preloaded")
        workers.join()
        print(f"the server decoded {server.stats()['decodes']} times for {IMAGES} images")
