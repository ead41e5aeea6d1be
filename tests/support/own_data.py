"""Data sets that open and change their images themselves, as a program for torch's loader does."""

import io
import random
import time

import numpy as np
from PIL import Image, ImageDraw

from tests.support.datasets import FILES, Pairs, T, draws, seed_all, torch

AUGMENT = T.Compose([T.RandomResizedCrop(16), T.RandomHorizontalFlip(), T.ToTensor()])


def opened(file):
    return Image.open(io.BytesIO(file)).convert("RGB")


def augmented(file):
    """Draws from all three global generators."""
    image = opened(file).crop((random.randrange(5), np.random.randint(5), 38, 45))
    return AUGMENT(image)


def drawn_on(file):
    ImageDraw.Draw(image := opened(file)).line((0, 0, 30, 30))
    return AUGMENT(image)


class Together(Pairs):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


def own(files=FILES, kind=Pairs):
    return kind(augmented, files)


def mixed_up(samples):
    images, labels = torch.utils.data.default_collate(samples)
    share = float(torch.rand(()))
    return {"images": images * share + images.flip(0) * (1 - share), "labels": labels.half()}


def epochs_of(loader, steps=(None, None)):
    """What a seeded loop sees that draws too. It leaves each epoch after so many steps."""
    seed_all(5)
    seen = []
    for count in steps:
        for step, batch in enumerate(loader, 1):
            seen.append([batch, draws()])
            if step == count:
                break
    return seen


def is_made_ahead(loader, engine, held=0):
    """Whether a loader of single images ever decodes more than it has given, and `held` more."""
    for given, _ in enumerate(loader, 1):
        time.sleep(0.002 * given**2)  # a training step
        if engine.stats()["decodes"] > given + held:
            return True
    return False
