"""The data code of training programs, with Datasets of their own. It knows nothing of warmpix.

Each function takes the files, the batch size, the number of workers and the device. It returns
what the program would iterate over.
"""

import random

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps
from torchvision import transforms as T
from torchvision.transforms import functional as F

from benchmarks import recipes
from benchmarks.recipes import MEAN, SIDE, SMALL_CROPS, SMALL_SIDE, STD

_CLASSES, _MASK_SIDE, _IGNORED = 1000, 480, 255


class Photos(torch.utils.data.Dataset):
    def __init__(self, files, transform=None):
        self.files, self.transform = files, transform

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.transform(Image.open(self.files[index]).convert("RGB")), index % _CLASSES


def _loader(dataset, batch, workers, device):
    options = {"num_workers": workers, "persistent_workers": True, "pin_memory": device == "cuda"}
    return torch.utils.data.DataLoader(dataset, batch, shuffle=True, **options)


def crop_and_flip(files, *options):
    return _loader(Photos(files, recipes.crop_and_flip()), *options)


def timm(files, batch, workers, device):
    """With the settings of DeiT's recipe."""
    from timm.data import FastCollateMixup, create_loader

    return create_loader(
        Photos(files),
        (3, SIDE, SIDE),
        batch,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
        collate_fn=FastCollateMixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=_CLASSES),
        num_workers=workers,
        pin_memory=device == "cuda",
        device=torch.device(device),
        use_prefetcher=True,
    )


class MultiCrop:
    """DINO's ten views, with Pillow's blur and solarization."""

    def __init__(self):
        large, small = (
            T.RandomResizedCrop(side, scale, interpolation=T.InterpolationMode.BICUBIC)
            for side, scale in [(SIDE, (0.4, 1)), (SMALL_SIDE, (0.05, 0.4))]
        )
        # A crop, the chance of a blur, and that of solarization.
        self.views = [(large, 1, 0), (large, 0.1, 0.2), *[(small, 0.5, 0)] * SMALL_CROPS]
        jitter = T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8)
        self.distort = T.Compose([T.RandomHorizontalFlip(), jitter, T.RandomGrayscale(0.2)])

    def __call__(self, image):
        return [self.view(image, *settings) for settings in self.views]

    def view(self, image, crop, blur, solarize):
        image = self.distort(crop(image))
        if random.random() < blur:
            image = image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))
        if random.random() < solarize:
            image = ImageOps.solarize(image)
        return F.normalize(F.to_tensor(image), MEAN, STD)


def dino(files, *options):
    return _loader(Photos(files, MultiCrop()), *options)


class Segmentation(Photos):
    """Pairs of a photo and its palette mask, scaled, padded, cropped and flipped together."""

    def __getitem__(self, index):
        photo, mask = self.files[index]
        image, mask = Image.open(photo).convert("RGB"), Image.open(mask)
        shorter = random.randint(260, 1040)
        image = F.resize(image, shorter)
        mask = F.resize(mask, shorter, T.InterpolationMode.NEAREST)
        if shorter < _MASK_SIDE:
            padding = [0, 0, *(max(_MASK_SIDE - side, 0) for side in image.size)]
            image, mask = F.pad(image, padding), F.pad(mask, padding, _IGNORED)
        box = T.RandomCrop.get_params(image, (_MASK_SIDE, _MASK_SIDE))
        image, mask = F.crop(image, *box), F.crop(mask, *box)
        if random.random() < 0.5:
            image, mask = F.hflip(image), F.hflip(mask)
        return F.normalize(F.to_tensor(image), MEAN, STD), torch.from_numpy(np.array(mask)).long()


def segmentation(files, *options):
    return _loader(Segmentation(files), *options)


def opencv(files, *options):
    """Crop and flip, by code that needs the pixels on the host."""
    import cv2

    cv2.setNumThreads(0)

    def transform(image):
        top, left, height, width = T.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3))
        pixels = cv2.resize(np.array(image)[top : top + height, left : left + width], (SIDE, SIDE))
        if random.random() < 0.5:
            pixels = cv2.flip(pixels, 1)
        return F.normalize(F.to_tensor(pixels), MEAN, STD)

    return _loader(Photos(files, transform), *options)
