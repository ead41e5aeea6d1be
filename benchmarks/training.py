"""ResNet-18 training images/s on one GPU, by how it is fed: python -m benchmarks.training FOLDER

Every feed gives float32 NCHW batches of 256 random resized crops; the model runs in bfloat16,
channels last. Processes each train a model of their own on the same images, as in a sweep.
"""

import itertools
import sys
import tempfile
import time
from pathlib import Path

import torch
import torchvision
from torchvision import transforms

import warmpix
from benchmarks.common import fresh_batch, read_folder
from tests.support.server import Server
from warmpix.settings import usable_cores
from warmpix.torch import IMAGENET, ImageLoader

IMAGES, BATCH, PROCESSES = 5120, 256, 4
RUNS = [(1, "preloaded"), (1, "engine"), (1, "client"), (1, "dataloader")]
RUNS += [(PROCESSES, feed) for feed in ("preloaded", "client", "dataloader")]


def open_feed(name, folder, url, seed, processes):
    """Batches, the steps to warm up for, and the steps to time."""
    if name == "dataloader":
        steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
        steps += [transforms.ToTensor(), transforms.Normalize(IMAGENET.mean, IMAGENET.std)]
        dataset = torchvision.datasets.ImageFolder(folder, transforms.Compose(steps))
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
        return (
            ([t.cuda(non_blocking=True) for t in batch] for batch in loader),
            workers,
            3 * workers,
        )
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
    model = torchvision.models.resnet18().cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def train(feed, steps):
        for images, labels in itertools.islice(feed, steps):
            with torch.autocast("cuda", torch.bfloat16):
                output = model(images.contiguous(memory_format=torch.channels_last))
                loss = torch.nn.functional.cross_entropy(output, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        torch.cuda.synchronize()

    for processes, name in RUNS:
        barriers[PROCESSES].wait()
        if rank < processes:
            feed, warm_up, steps = open_feed(name, folder, url, rank, processes)
            train(feed, warm_up)
            barriers[processes].wait()
            start = time.monotonic()
            train(feed, steps)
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
        for number, data in enumerate(fresh_batch(read_folder(source), IMAGES)):
            path = Path(scratch, "images", str(number % 8), f"{number}.jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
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


if __name__ == "__main__":
    main(sys.argv[1])
