"""Gives a job's images the seeds of their random steps."""

import functools
from typing import Any

import numpy as np

from warmpix.ops.seeds import words_from
from warmpix.torch.jobs import Job, Request
from warmpix.torch.pairing import aligned
from warmpix.torch.placeholders import ViewTransforms, views_of


def seed_by_position(job: Job, *entropy: int) -> None:
    """Seeds each image from `entropy` and its position in the job.

    Images for which `defer` drew the same number get the same seed.
    """
    generator, has_draws = np.random.PCG64(entropy), any(r.seeds is not None for r in job.requests)
    has_pairs = has_draws and _pair(job, drawn := _drawn(job))
    for request in job.requests:
        seeds = generator.random_raw(len(request.sources)) >> np.uint64(1)
        views = len(request.views.transforms)
        request.seeds = words_from(seeds, views) if views > 1 else ~seeds[None]
    if has_pairs:
        _, firsts, kinds = np.unique(drawn, return_index=True, return_inverse=True)
        shared = _drawn(job)[firsts[kinds]]
        sizes = [_seeds(request).size for request in job.requests]
        for request, own in zip(job.requests, np.split(shared, np.cumsum(sizes)), strict=False):
            request.seeds = own.reshape(-1, len(request.sources))


def seed_by_draws(job: Job, *entropy: int) -> None:
    """Seeds each image from `entropy` and the number that `defer` drew."""
    _pair(job, _drawn(job))
    salt = np.random.SeedSequence(entropy).generate_state(1, np.uint64)
    for request in job.requests:
        request.seeds = _seeds(request) ^ salt


def _seeds(request: Request) -> Any:
    return np.empty(0, np.uint64) if request.seeds is None else request.seeds


def _drawn(job: Job) -> Any:
    return np.concatenate([np.empty(0, np.uint64), *(_seeds(r).ravel() for r in job.requests)])


def _pair(job: Job, drawn: Any) -> bool:
    """Aligns the transforms of images that drew the same number. Tells whether there are any."""
    if not drawn.any():
        return False
    numbers, counts = np.unique(drawn[drawn != 0], return_counts=True)
    if not len(twice := numbers[counts > 1]):
        return False
    rows: Any = (np.isin(_seeds(request), twice).any(axis=1) for request in job.requests)
    paired = tuple(tuple(map(bool, flags)) for flags in rows)
    aligned = _aligned(tuple(request.views for request in job.requests), paired)
    for request, views in zip(job.requests, aligned, strict=True):
        request.views = views
    return True


@functools.lru_cache(64)
def _aligned(
    all_views: tuple[ViewTransforms, ...], paired: tuple[tuple[bool, ...], ...]
) -> list[ViewTransforms]:
    pairs = [
        list(zip(v.transforms, p, strict=True)) for v, p in zip(all_views, paired, strict=True)
    ]
    made = iter(aligned([one for own in pairs for one, is_paired in own if is_paired]))
    return [
        views_of(tuple(next(made) if flag else one for one, flag in own), views.mode)
        for views, own in zip(all_views, pairs, strict=True)
    ]
