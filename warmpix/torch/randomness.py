"""The global generators of torch, NumPy and Python, from which samplers and data sets draw."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch

States: TypeAlias = dict[str, Any]  # of types that `torch.load` takes with `weights_only`


def current() -> States:
    kind, words, *rest = np.random.get_state()
    numpy = kind, torch.from_numpy(np.array(words, np.int64)), *rest
    return {"torch": torch.get_rng_state(), "numpy": numpy, "python": random.getstate()}


def _install(states: States) -> None:
    (kind, words, *rest), (version, python, gauss) = states["numpy"], states["python"]
    torch.set_rng_state(states["torch"].cpu())
    np.random.set_state((kind, words.cpu().numpy().astype(np.uint32), *rest))
    random.setstate((version, tuple(python), gauss))


@contextmanager
def drawing_from(states: States) -> Iterator[None]:
    """Draws in this scope advance `states`, and leave the process's own as they were."""
    former = current()
    _install(states)
    try:
        yield
    finally:
        states.update(current())
        _install(former)


def seeded(*entropy: int) -> States:
    seeds = np.random.SeedSequence(entropy).generate_state(3).tolist()
    with drawing_from(states := current()):
        torch.default_generator.manual_seed(seeds[0])
        np.random.seed(seeds[1])
        random.seed(seeds[2])
    return states


def draw_seed(generator: Any = None) -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
