"""A DataLoader's data set and samplers, with their generators and epochs."""

import operator
from contextlib import suppress
from typing import Any

import torch
from torch.utils import data


def parts_of(loader: Any) -> list[Any]:
    """All that may have a generator or an epoch of its own."""
    parts, sampler = [loader.dataset, loader.sampler], loader.batch_sampler
    while sampler is not None and not any(sampler is part for part in parts):
        parts.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return parts


def generators_of(loader: Any) -> list[Any]:
    """The torch.Generators of the loader and its parts."""
    found = (getattr(part, "generator", None) for part in (loader, *parts_of(loader)))
    return list({id(one): one for one in found if isinstance(one, torch.Generator)}.values())


def seeds_of(loader: Any) -> list[int]:
    """What torch's global generator and the others were seeded with."""
    return [one.initial_seed() for one in (torch.default_generator, *generators_of(loader))]


def sampler_epoch_of(loader: Any) -> int | None:
    for part in reversed(parts_of(loader)):
        if hasattr(part, "set_epoch"):
            with suppress(AttributeError, TypeError):
                return operator.index(part.epoch)
    return None


def tell_epoch(loader: Any, epoch: int) -> None:
    for part in parts_of(loader):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def length_of(loader: Any) -> int:
    """How many different samples the loader may give, or 0 if that is not known."""
    with suppress(TypeError, NotImplementedError):
        if not isinstance(loader.dataset, data.IterableDataset):
            is_subset = isinstance(loader.sampler, data.SubsetRandomSampler | list | range)
            return min(map(len, [loader.dataset, *[loader.sampler] * is_subset]))
    return 0


def name_of(loader: Any) -> str:
    """Words that tell a program's loaders apart."""
    length = length_of(loader)
    return f"the loader of {type(loader.dataset).__name__}" + f" ({length:,} samples)" * (
        length > 0
    )
