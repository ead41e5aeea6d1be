"""Trains and evaluates a ResNet-18 through warmpix's loader. Needs torch and torchvision.

    python examples/train_resnet18.py DIR [--val DIR] [--url http://127.0.0.1:8000]

DIR has one folder of images for each class. Without --val, a fifth of them is held out. With
--url, the images are cached by a server that was started with --share, and outlive this process.
"""

import argparse
import time

import torch
import torchvision
from torch.nn.functional import cross_entropy

import warmpix
from warmpix.torch import ImageLoader


def train(model, loader, optimizer, schedule):
    model.train()
    losses = []
    for images, labels in loader:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=images.is_cuda):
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
    right = torch.cat([model(images).argmax(1) == labels for images, labels in loader])
    return right.float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--val")
    parser.add_argument("--url")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=128)
    args = parser.parse_args()

    torch.manual_seed(0)
    # Reshuffled epochs do best under a policy that never evicts.
    with (
        warmpix.Client(args.url, share=True)
        if args.url
        else warmpix.Engine(cache_policy="threshold")
    ) as engine:
        tree = ImageLoader(args.folder, engine)
        kept = [sample for n, sample in enumerate(tree.samples) if args.val or n % 5]
        training = ImageLoader(
            kept, engine, args.batch_size, shuffle=True, random_crop=True, random_flip=True
        )
        validation = ImageLoader(args.val or tree.samples[::5], engine, args.batch_size)

        model = torchvision.models.resnet18(num_classes=len(tree.classes)).to(engine.device)
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, args.epochs * len(training))
        for epoch in range(args.epochs):
            start = time.perf_counter()
            loss = train(model, training, optimizer, schedule)
            accuracy = evaluate(model, validation)
            print(
                f"epoch {epoch}: loss {loss:.3f}, accuracy {accuracy:.1%}, "
                f"{time.perf_counter() - start:.1f} s, {engine.stats()['decodes']} decodes so far"
            )


if __name__ == "__main__":
    main()
