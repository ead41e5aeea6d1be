"""Finds and replaces things in samples and batches, however they are nested."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from types import ModuleType
from typing import Any

import numpy as np
import torch

_PLAIN = frozenset({str, bytes, int, float, bool, type(None)})
_DEEPEST = 8  # a batch may refer to a whole tokenizer, or to itself


def replaced(value: Any, kind: Any, change: Callable[[Any], Any], depth: int = _DEEPEST) -> Any:
    """`value` with `change(x)` for each x that is an instance of `kind`. It is not changed itself.

    Lists and dicts are always copied, and other objects if they hold such an x.
    """
    if isinstance(value, kind):
        return change(value)
    if type(value) in _PLAIN or not depth or isinstance(value, torch.Tensor | np.ndarray):
        return value
    if type(value) in (list, tuple):
        if _PLAIN.issuperset(map(type, value)):
            return value[:]
        return type(value)([replaced(member, kind, change, depth - 1) for member in value])
    if type(value) is dict:
        return {key: replaced(member, kind, change, depth - 1) for key, member in value.items()}

    found = []

    def noting(member: Any) -> Any:
        found.append(member)
        return change(member)

    members = replaced(members_of(value), kind, noting, depth)
    return _like(value, members) if found else value


def copied(value: Any, kept: Any = ()) -> Any:
    """`value` with copies of its arrays and tensors, but for instances of `kept`."""

    def copy(one: Any) -> Any:
        if isinstance(one, kept):
            return one
        return one.clone() if isinstance(one, torch.Tensor) else one.copy()

    return replaced(value, (torch.Tensor, np.ndarray), copy)


def members_of(value: Any) -> list[Any] | dict[Any, Any]:
    """The items of a sequence or mapping, or the attributes of any other object."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, type | ModuleType):
        return {}
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(getattr(value, "__dict__", ()))


def _like(value: Any, members: Any) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(members)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return type(value)(members)  # type: ignore[call-arg]
    other = copy.copy(value)
    if isinstance(other, list):
        other[:] = members
    elif isinstance(other, MutableMapping):
        other.update(members)
    else:
        for name, member in members.items():
            object.__setattr__(other, name, member)
    return other
