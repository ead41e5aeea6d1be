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


def _from_seeds(torchs: int, numpys: int, pythons: int) -> States:
    with drawing_from(states := current()):
        torch.default_generator.manual_seed(torchs)
        np.random.seed(numpys)
        random.seed(pythons)
    return states


def seeded(*entropy: int) -> States:
    return _from_seeds(*np.random.SeedSequence(entropy).generate_state(3).tolist())


def branched(torchs: int) -> States:
    """NumPy's and Python's are seeded by a draw from their own, so ranks that agree still do."""
    return _from_seeds(torchs, int(np.random.randint(1 << 31)), random.getrandbits(64))


def draw_seed(generator: Any = None) -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
