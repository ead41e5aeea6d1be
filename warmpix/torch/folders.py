"""Reads torchvision's ImageFolder from its list of files, without calling it for each sample."""

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, default_collate

from warmpix.errors import InvalidArgumentError
from warmpix.torch.containers import replaced
from warmpix.torch.jobs import Request, without
from warmpix.torch.listed_jobs import ListedJob
from warmpix.torch.placeholders import DeferredTransform, as_deferred, as_placeholder
from warmpix.torch.sampling import SamplerStep


def _works_as(dataset: Any, kind: Any) -> bool:
    """Whether a data set is a `kind` that has not overridden how samples are fetched."""
    return isinstance(dataset, kind) and all(
        getattr(type(dataset), name, None) is getattr(kind, name, None)
        for name in ("__getitem__", "__getitems__")
    )


def _is_plain_folder(dataset: Any) -> bool:
    module = sys.modules.get("torchvision.datasets.folder")
    if module is None or not _works_as(dataset, module.DatasetFolder) or dataset.transform is None:
        return False
    return dataset.loader in (module.default_loader, module.pil_loader) or (
        isinstance(dataset.transform, DeferredTransform)
        and dataset.loader in (str, os.fspath, Image.open)
    )


def _holds_deferred(transform: Any) -> bool:
    """Whether a transform contains deferred ones, as a class does that makes several views."""
    found: list[DeferredTransform] = []
    replaced(transform, DeferredTransform, found.append)
    return bool(found)


def _leaves(dataset: Any) -> Iterator[Any]:
    if _works_as(dataset, Subset):
        yield from _leaves(dataset.dataset)
    elif _works_as(dataset, ConcatDataset):
        for member in dataset.datasets:
            yield from _leaves(member)
    else:
        yield dataset


def _located(dataset: Any, indices: list[Any]) -> Iterator[tuple[Any, list[Any], list[int] | None]]:
    """Each leaf that has some of these samples, their indices in it, and their places here.

    The places are None if it has them all.
    """
    if _works_as(dataset, Subset):
        yield from _located(dataset.dataset, list(map(dataset.indices.__getitem__, indices)))
    elif _works_as(dataset, ConcatDataset):
        numbers, starts = np.array(indices, np.int64), [0, *dataset.cumulative_sizes]
        numbers[numbers < 0] += starts[-1]
        members = np.searchsorted(starts[1:], numbers, "right")
        for member in np.unique(members).tolist():
            places = np.flatnonzero(members == member)
            inside = (numbers[places] - starts[member]).tolist()
            for leaf, own, among in _located(dataset.datasets[member], inside):
                yield leaf, own, (places if among is None else places[among]).tolist()
    else:
        yield dataset, indices, None


def _in_order(values: list[Any], places: list[int]) -> list[Any]:
    return list(map(values.__getitem__, np.argsort(places).tolist())) if places else values


class Folders:
    """Gives placeholders for the images of a data set's ImageFolders. It never changes that."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._deferred: dict[int, tuple[Any, Any]] = {}  # by a folder's id, with its transform

    def __reduce__(self) -> tuple[Any, ...]:
        return Folders, (self._dataset,)

    @classmethod
    def of(cls, dataset: Any, record: bool | None) -> Self | None:
        """Finds a data set's ImageFolders, or None if the data set is to run as it is.

        A step that no reader knows is refused if `record` is False, or beside a deferred transform.
        """
        leaves = [leaf for leaf in _leaves(dataset) if _is_plain_folder(leaf)]
        must_read = record is False or any(_holds_deferred(leaf.transform) for leaf in leaves)
        if not leaves or (record and not must_read):
            return None
        folders = cls(dataset)
        try:
            folders._deferred_of_leaves()
        except InvalidArgumentError:
            if must_read:
                raise
            return None
        return folders

    def _deferred_of(self, folder: Any) -> Any:
        known = self._deferred.get(id(folder))
        if known is None or known[0] is not folder.transform:
            given = folder.transform
            read = given if callable(given) and _holds_deferred(given) else as_deferred(given)
            known = self._deferred[id(folder)] = given, read
        return known[1]

    def _deferred_of_leaves(self) -> list[Any]:
        leaves = _leaves(self._dataset)
        return [self._deferred_of(leaf) if _is_plain_folder(leaf) else None for leaf in leaves]

    def only_deferred(self) -> DeferredTransform | None:
        """The deferred transform of all samples, if they are all in folders and share one."""
        first, *others = self._deferred_of_leaves()
        if not all(isinstance(one, DeferredTransform) for one in (first, *others)):
            return None
        alike = (one.views is first.views and one.several == first.several for one in others)
        return first if all(alike) else None

    @property
    def changes_targets(self) -> bool:
        return any(getattr(leaf, "target_transform", None) for leaf in _leaves(self._dataset))

    def samples(self, indices: Iterable[Any]) -> list[Any]:
        """The data set's samples, in order, but with placeholders as their images."""
        found: list[tuple[Any, Any, Any]] = []
        places: list[int] = []
        for leaf, own, among in _located(self._dataset, list(indices)):
            deferred = self._deferred_of(leaf) if _is_plain_folder(leaf) else None
            found += [(leaf, deferred, index) for index in own]
            places += among or []
        return list(itertools.starmap(self._sample, _in_order(found, places)))

    @staticmethod
    def _sample(leaf: Any, deferred: Any, index: Any) -> Any:
        if deferred is not None:
            path, target = leaf.samples[index]
            return deferred(path), _changed(leaf, target)
        sample = leaf[index]
        if type(sample) in (tuple, list) and sample and isinstance(sample[0], torch.Tensor):
            return type(sample)([as_placeholder(sample[0]), *sample[1:]])
        return sample

    def files(self, indices: list[Any]) -> tuple[list[Any], Callable[[], list[Any]]]:
        """The paths of samples that are all in folders, and a function that gives their targets."""
        paths: list[Any] = []
        targets: list[Any] = []
        leaves: list[Any] = []
        places: list[int] = []
        for leaf, own, among in _located(self._dataset, indices):
            more = list(zip(*map(leaf.samples.__getitem__, own), strict=True))
            paths += more[0]
            targets += more[1]
            leaves += [leaf] * len(own)
            places += among or []
        targets = _in_order(targets, places)

        def changed() -> list[Any]:
            if not self.changes_targets:
                return targets
            return list(map(_changed, _in_order(leaves, places), targets))

        return _in_order(paths, places), changed


def _changed(folder: Any, target: Any) -> Any:
    return target if folder.target_transform is None else folder.target_transform(target)


def _collated(targets: list[Any]) -> Any:
    """As `default_collate`, which takes long over a list of numbers."""
    if set(map(type, targets)) == {int}:
        return torch.as_tensor(np.array(targets, np.int64))
    return default_collate(targets)


def folder_job(folders: Folders, deferred: DeferredTransform, step: SamplerStep) -> ListedJob:
    """Makes a job straight from the lists of folders that share one transform."""
    paths, targets = folders.files(np.asarray(step.indices, np.int64).tolist())
    return ListedJob(
        step,
        Request(paths, deferred.views),
        paths.__getitem__,
        lambda bad: _collated(without(targets(), bad)),
        lambda images, labels: [images if deferred.several else images[0], labels],
    )
