"""`defer`: a data set's transform that leaves the work to the loader."""

import functools
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from warmpix.errors import InvalidArgumentError
from warmpix.frontends import timm_random, torchvision_random
from warmpix.frontends.reading import name_of
from warmpix.frontends.transform import Transform
from warmpix.sources.keys import Mode, Options
from warmpix.torch.containers import replaced
from warmpix.torch.pairing import is_random, moves_pixels_at_random
from warmpix.torch.randomness import Library, draw_for_transform
from warmpix.torch.sources import source_and_name

_NO_VALUES = torch.empty(0, device="meta")
_BY_PYTHON = {*timm_random.STEPS, "torchvision.RandomChoice", "torchvision.RandomOrder"}
_RANDOM = {*_BY_PYTHON, *(name for name in torchvision_random.STEPS if not name.endswith(".Pad"))}


class ViewTransforms:
    """What `defer` has read: Transforms, and a mode if that is not the loader's. Equal ones are one
    object, also after pickling, since comparing Transforms is slow."""

    def __init__(self, transforms: tuple[Transform, ...], mode: Mode | None) -> None:
        self.transforms, self.mode = transforms, mode
        self._pickled = pickle.dumps((transforms, mode))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_views, (self._pickled,)


_known_views = functools.lru_cache(256)(ViewTransforms)


def views_of(transforms: tuple[Transform, ...], mode: Mode | None = None) -> ViewTransforms:
    return _known_views(transforms, mode)


@functools.lru_cache(256)
def _unpickle_views(pickled: bytes) -> ViewTransforms:
    return views_of(*pickle.loads(pickled))


class DeferredImage(NamedTuple):
    """One call of a deferred transform. One without `views` has a finished tensor as its source."""

    source: Any
    name: str | None = None  # for messages
    views: ViewTransforms | None = None
    draw: int = 0  # if the transform is random


class Placeholder(torch.Tensor):  # type: ignore[misc]
    """Stands for an image, or a stack of them, until a loader makes it.

    It is a tensor so that collating functions stack it, but it has no values.
    """

    picks: list[tuple[DeferredImage, int]]  # for each image, with the number of its view
    stacked: bool
    are_in_use = False  # whether this process has made any, so that batches must be searched

    @property
    def shape(self) -> Any:
        """The tensor's shape to be, which some collating functions compare before they stack."""
        image, view = self.picks[0]
        if image.views is None:
            shape = len(self.picks), *image.source.shape
        elif image.views.mode != "unchanged" and (size := image.views.transforms[view].output_size):
            shape = image.views.transforms[view].shape_of(len(self.picks), *size)
        else:
            _refuse("shape")
        return torch.Size(shape if self.stacked else shape[1:])

    def numel(self) -> int:
        return int(self.shape.numel())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return placeholder, (self.picks, self.stacked)

    def __deepcopy__(self, memo: Any) -> "Placeholder":
        return self

    def __repr__(self) -> str:
        return f"<placeholder for {len(self.picks)} image(s), which a warmpix DataLoader makes>"

    def __format__(self, spec: str) -> str:
        return repr(self)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.stack:
            given = dict(zip(("tensors", "dim"), args, strict=False)) | (kwargs or {})
            out = given.get("out")  # default_collate's in a worker, whose result it returns
            if given.get("dim", 0) == 0 and (out is None or out.is_shared()):
                return stack(given["tensors"])
        name = getattr(function, "__name__", str(function))
        _refuse(getattr(function.__self__, "__name__", name) if name == "__get__" else name)

    def _refusing(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("arithmetic")

    # torch's own would turn the error into "unsupported operand".
    __add__ = __sub__ = __mul__ = __truediv__ = __radd__ = __rsub__ = __rmul__ = _refusing


def _refuse(use: str) -> NoReturn:
    raise InvalidArgumentError(
        f"`{use}` was used on a placeholder from warmpix.torch.defer, which has no pixels. Only "
        "warmpix.torch.DataLoader turns one into a tensor, and torch's DataLoader does not. Until "
        "then it can only be passed on or given to torch.stack; do the rest on the finished batch"
    )


def placeholder(picks: list[tuple[DeferredImage, int]], stacked: bool = False) -> Placeholder:
    made: Placeholder = torch.Tensor._make_subclass(Placeholder, _NO_VALUES)
    made.picks, made.stacked = picks, stacked
    if not Placeholder.are_in_use:
        Placeholder.are_in_use = True
    return made


def as_placeholder(image: Any) -> Placeholder:
    """Lets a finished tensor travel among placeholders, and reach the engine's device with them."""
    if isinstance(image, Placeholder):
        return image
    if not isinstance(image, torch.Tensor):
        raise InvalidArgumentError(
            f"placeholders can be stacked only with tensors, not with a {type(image).__name__}"
        )
    return placeholder([(DeferredImage(image), 0)])


def stack(members: Sequence[Any], **_: Any) -> Placeholder:
    members = list(map(as_placeholder, members))
    if any(member.stacked for member in members):
        raise InvalidArgumentError(
            "a stack of placeholders cannot be stacked again; keep an image's views in a list"
        )
    return placeholder([member.picks[0] for member in members], stacked=True)


default_collate_fn_map[Placeholder] = stack


def check_paired(sample: Any) -> None:
    """Refuses a sample that was transformed twice under one seed, but deferred only once."""
    found: list[Any] = []
    replaced(sample, (torch.Tensor, np.ndarray), found.append)
    images = {id(i): i for one in found if isinstance(one, Placeholder) for i, _ in one.picks}
    draws = [
        image.draw
        for image in images.values()
        if image.views and any(moves_pixels_at_random(t.augment) for t in image.views.transforms)
    ]
    on_host = any(not isinstance(one, Placeholder) and one.ndim > 1 for one in found)
    if on_host and draws and len(set(draws)) == len(draws):
        raise InvalidArgumentError(
            "this data set transforms an image with warmpix.torch.defer, and something else, such "
            "as its mask, on the host under the same seed. `defer` draws other numbers than "
            "the library, so the two would not be aligned. Defer both, or neither"
        )


class DeferredTransform:
    """What `defer` returns. Each call draws once from `library`, if the transform is random."""

    def __init__(self, reference: Any, mode: Mode | None = None) -> None:
        self._mode = None if mode is None else Options(mode=mode).mode
        self.several = isinstance(reference, list | tuple)
        self._pipelines = list(reference) if self.several else [reference]
        transforms = self._read()
        if not transforms:
            raise InvalidArgumentError("defer needs a pipeline, and was given an empty list")
        if not all(transform.has_row_for_each for transform in transforms):
            raise InvalidArgumentError("defer needs a transform that gives one row for each image")
        self.library: Library | None = None
        if any(one.erase or any(map(is_random, one.augment)) for one in transforms):
            first = next(_random_steps(self._pipelines), None)
            self.library = "python" if first in _BY_PYTHON else "torch"

    def _read(self) -> tuple[Transform, ...]:
        given = self._pipelines
        read = iter(Transform.like([one for one in given if not isinstance(one, Transform)]))
        transforms = tuple(one if isinstance(one, Transform) else next(read) for one in given)
        self._views, self._dtype = views_of(transforms, self._mode), torch.get_default_dtype()
        return transforms

    @property
    def views(self) -> ViewTransforms:
        if self._dtype is not torch.get_default_dtype():  # which ToTensor follows
            self._read()
        return self._views

    def __call__(self, source: Any) -> Any:
        draw = draw_for_transform(self.library) if self.library else 0
        image = DeferredImage(*source_and_name(source), self.views, draw)
        if not self.several:
            return placeholder([(image, 0)])
        return [placeholder([(image, view)]) for view in range(len(self.views.transforms))]

    def __repr__(self) -> str:
        transforms = self.views.transforms
        mode = f", mode={self._mode!r}" if self._mode else ""
        return f"defer({list(transforms) if self.several else transforms[0]!r}{mode})"


def defer(reference: Any, *, mode: Mode | None = None) -> Callable[[Any], Any]:
    """Makes a data set leave its torchvision or timm pipeline, or a Transform, to the loader.

    It takes an encoded image: a path, bytes, a file object, a {"bytes", "path"} dict, or a PIL
    image that is opened and not loaded. It returns a placeholder, in whose place
    `warmpix.torch.DataLoader` puts a tensor. For a list of pipelines it returns a list, and the
    image is decoded once. It uses no CUDA. A random pipeline's call draws one number from the
    generator that the pipeline would use, so calls under one seed are transformed alike.
    `mode` takes the place of the loader's, so that masks stay "unchanged" beside RGB images.
    """
    return DeferredTransform(reference, mode) if mode is not None else as_deferred(reference)


def as_deferred(reference: Any) -> DeferredTransform:
    return reference if isinstance(reference, DeferredTransform) else DeferredTransform(reference)


def _random_steps(steps: Any) -> Iterator[str]:
    """The names of a pipeline's random steps, in order."""
    for step in steps:
        if name_of(step) in _RANDOM:
            yield name_of(step)
        elif isinstance(step, torch.nn.Sequential) or hasattr(step, "transforms"):
            yield from _random_steps(getattr(step, "transforms", step))
