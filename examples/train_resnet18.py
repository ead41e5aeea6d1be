"""Trains and evaluates a ResNet-18. Needs torch and torchvision.

    python examples/train_resnet18.py DIR [--val DIR] [--url http://127.0.0.1:8000]

DIR has one folder of images for each class. Without --val, a fifth of them is held out.
It is an ordinary torchvision program, but for the line that imports DataLoader. With --url, the
images are cached by a server that was started with --share, and outlive this process.
"""

import argparse
import time

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import Subset
from torchvision import datasets, models
from torchvision import transforms as T

from warmpix.torch import DataLoader  # was: from torch.utils.data import DataLoader

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TO_MODEL = [T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
AUGMENT = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.TrivialAugmentWide()]
TRAINING = T.Compose([*AUGMENT, *TO_MODEL, T.RandomErasing(0.1)])
VALIDATION = T.Compose([T.Resize(256), T.CenterCrop(224), *TO_MODEL])


def on_device(loader):
    for images, labels in loader:
        yield images.to(DEVICE, non_blocking=True), labels.to(DEVICE, non_blocking=True)


def train(model, loader, optimizer, schedule):
    model.train()
    losses = []
    for images, labels in on_device(loader):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=images.is_cuda):
            loss = cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).mean().item()


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    right = [model(images).argmax(1) == labels for images, labels in on_device(loader)]
    return torch.cat(right).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--val")
    parser.add_argument("--url")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=128)
    args = parser.parse_args()

    torch.manual_seed(0)
    kept = folder = datasets.ImageFolder(args.folder, TRAINING)
    held_out = datasets.ImageFolder(args.val or args.folder, VALIDATION)
    if not args.val:
        kept = Subset(folder, [n for n in range(len(folder)) if n % 5])
        held_out = Subset(held_out, range(0, len(folder), 5))
    options = {"batch_size": args.batch_size, "pin_memory": DEVICE == "cuda"}
    if args.url:
        from warmpix import Client

        options["engine"] = Client(args.url, share=True)
    training = DataLoader(kept, shuffle=True, **options)
    validation = DataLoader(held_out, **options)

    model = models.resnet18(num_classes=len(folder.classes)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, args.epochs * len(training))
    for epoch in range(args.epochs):
        start = time.perf_counter()
        loss = train(model, training, optimizer, schedule)
        accuracy = evaluate(model, validation)
        seconds = time.perf_counter() - start
        print(f"epoch {epoch}: loss {loss:.3f}, accuracy {accuracy:.1%}, {seconds:.1f} s")


if __name__ == "__main__":
    main()
