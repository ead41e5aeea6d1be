"""Lets a `collate_fn` of ours wrap the whole fetch in torch's loader, the data set's calls too.

A `collate_fn` is all that reaches a worker beside the data set, which must stay the user's own.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch.utils import data

Fetch = Callable[[Any], Any]  # from what the sampler gave
_ARGUMENTS = ["kind", "dataset", "auto_collation", "collate_fn", "drop_last"]


class Fetching:
    """A `collate_fn` that also decides how its samples are fetched, once `hook_fetchers` is called.

    A spawned worker calls that as it unpickles one.
    """

    def fetch_for(self, dataset: Any, start: Callable[[], Fetch]) -> Fetch:
        """Makes one pass's fetch. `start` begins torch's, which gives samples uncollated."""
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        hook_fetchers()


class _Fetcher:
    """Shares the attributes of torch's fetcher, which torchdata saves and restores."""

    __slots__ = "__dict__", "fetch"

    def __init__(self, create: Callable[[], Any], dataset: Any, collate_fn: Fetching) -> None:
        def start() -> Any:
            torchs = create()
            self.__dict__ = torchs.__dict__
            return torchs.fetch

        self.fetch = collate_fn.fetch_for(dataset, start)


def as_it_is(value: Any) -> Any:
    return value


@functools.cache
def hook_fetchers() -> bool:
    """Wraps torch's `create_fetcher`, to no effect on other loaders. False for an unknown torch."""
    kinds = getattr(data, "_DatasetKind", None)
    create = getattr(kinds, "create_fetcher", None)
    if create is None or list(inspect.signature(create).parameters) != _ARGUMENTS:
        return False

    @functools.wraps(create)
    def hooked(
        kind: Any, dataset: Any, auto_collation: Any, collate_fn: Any, drop_last: Any
    ) -> Any:
        if not isinstance(collate_fn, Fetching):
            return create(kind, dataset, auto_collation, collate_fn, drop_last)
        torchs = functools.partial(create, kind, dataset, auto_collation, as_it_is, drop_last)
        return _Fetcher(torchs, dataset, collate_fn)

    data._DatasetKind.create_fetcher = staticmethod(hooked)
    return True
