"""An ordinary training script, which knows nothing of warmpix. It prints its rates as JSON."""

import hashlib
import itertools
import json
import sys
import time

import torch
from torchvision.datasets import ImageFolder

from benchmarks import recipes
from benchmarks.training.common import CLASSES, Trainer

_WORKERS, _ROUNDS = 4, 3
_REPEATS = 100  # of the list of files, so that no GPU could cache the set


def main(root, device, batch, side, steps):
    trainer = Trainer(device, model="resnet50")

    def rate(feed):
        start = time.perf_counter()
        taken = len(trainer.train(itertools.islice(feed, steps)))
        return taken * batch / (time.perf_counter() - start)

    images = torch.randn(batch, 3, side, side, device=device)
    preloaded = itertools.repeat((images, torch.arange(batch, device=device) % CLASSES))
    trainer.train(itertools.islice(preloaded, min(steps, 5)))
    ceilings = [rate(preloaded)]

    folder = ImageFolder(root, recipes.crop_and_flip(side))
    folder.samples *= _REPEATS
    torch.manual_seed(0)
    options = {"shuffle": True, "num_workers": _WORKERS, "pin_memory": device == "cuda"}
    feed = iter(torch.utils.data.DataLoader(folder, batch, **options))
    first = list(itertools.islice(feed, 2))
    # The rounds follow a run-in and each other without a pause, in which queues would fill.
    rates = [rate(feed) for _ in range(1 + _ROUNDS)][1:]
    del feed
    ceilings.append(rate(preloaded))

    digest = hashlib.sha256()
    for tensor in itertools.chain(*first):
        digest.update(tensor.cpu().numpy().tobytes())
    print(json.dumps({"preloaded": ceilings, "rates": rates, "first": digest.hexdigest()}))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
