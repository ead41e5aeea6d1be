"""`defer`: a data set's transform that leaves the work to the loader."""

import functools
import os
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from PIL import Image
from torch.utils.data._utils.collate import default_collate_fn_map

from warmpix.api.keys import Key
from warmpix.errors import InvalidArgumentError, SourceError, detached
from warmpix.sources.kinds import Refused, plain
from warmpix.transform.spec import Transform

_NO_VALUES = torch.empty(0, device="meta")


class Views:
    """The transforms of a stand-in. Equal ones are one object, also after pickling, since
    comparing Transforms is slow."""

    def __init__(self, transforms: tuple[Transform, ...]) -> None:
        self.transforms, self._pickled = transforms, pickle.dumps(transforms)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_views, (self._pickled,)


views_of = functools.lru_cache(256)(Views)


@functools.lru_cache(256)
def _unpickle_views(pickled: bytes) -> Views:
    return views_of(pickle.loads(pickled))


class Deferred(NamedTuple):
    """One call of a stand-in."""

    source: Any
    name: str | None  # for messages
    views: Views


class Placeholder(torch.Tensor):  # type: ignore[misc]
    """Stands for an image, or a stack of them, until a loader makes it.

    It is a tensor so that collating functions stack it, but it has no values.
    """

    picks: list[tuple[Deferred, int]]  # for each image, with the number of its view
    stacked: bool

    @property
    def shape(self) -> Any:
        """Some collating functions compare shapes before they stack."""
        image, view = self.picks[0]
        transform = image.views.transforms[view]
        if transform.output_size is None:
            _refuse("shape")
        shape = transform.shape_of(len(self.picks), *transform.output_size)
        return torch.Size(shape if self.stacked else shape[1:])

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
            if given.get("dim", 0) == 0 and given.get("out") is None:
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


def placeholder(picks: list[tuple[Deferred, int]], stacked: bool = False) -> Placeholder:
    made: Placeholder = torch.Tensor._make_subclass(Placeholder, _NO_VALUES)
    made.picks, made.stacked = picks, stacked
    return made


def stack(members: Sequence[Any], **_: Any) -> Placeholder:
    if set(map(type, members)) != {Placeholder}:
        raise InvalidArgumentError("placeholders cannot be stacked with anything else")
    if any(member.stacked for member in members):
        raise InvalidArgumentError(
            "a stack of placeholders cannot be stacked again; keep an image's views in a list"
        )
    return placeholder([member.picks[0] for member in members], stacked=True)


default_collate_fn_map[Placeholder] = stack


def _file_of(image: Any) -> Any:
    """The path or file that a PIL image has yet to be read from."""
    untouched = image._im is None and not image.tell() and not getattr(image, "decoderconfig", ())
    if untouched and (file := getattr(image, "filename", None) or getattr(image, "fp", None)):
        return os.fsdecode(file) if isinstance(file, bytes) else file
    raise InvalidArgumentError(
        "a deferred transform was given a PIL image that is decoded, changed or closed already. "
        "Give it the path, the bytes, or Image.open(file) without .convert(). For a Hugging Face "
        "dataset, use cast_column(name, datasets.Image(decode=False)); for a WebDataset, leave "
        'out decode("pil"); for a subclass of ImageFolder, pass loader=str; for create_dataset of '
        "timm, load_bytes=True. A plain ImageFolder needs only warmpix.torch.DataLoader in place "
        "of torch's. A data set of decoded pixels, such as CIFAR, cannot be deferred"
    )


def _source_and_name(given: Any) -> tuple[Any, str | None]:
    if isinstance(given, Image.Image):
        given = _file_of(given)
    if isinstance(given, Key):
        return given, given
    name = given.get("path") if isinstance(given, dict) else getattr(given, "name", None)
    try:
        source: Any = plain(given, 0)
    except SourceError as error:  # the loader raises or skips it, with the rest
        source = Refused(detached(error))
    if isinstance(source, str | os.PathLike):
        source = name = os.fsdecode(source)
    return source, name if isinstance(name, str) else None


class StandIn:
    """What `defer` returns."""

    def __init__(self, views: Views, several: bool) -> None:
        self.views, self.several = views, several

    def __call__(self, source: Any) -> Any:
        image = Deferred(*_source_and_name(source), self.views)
        if not self.several:
            return placeholder([(image, 0)])
        return [placeholder([(image, view)]) for view in range(len(self.views.transforms))]

    def __repr__(self) -> str:
        transforms = self.views.transforms
        return f"defer({list(transforms) if self.several else transforms[0]!r})"


def defer(reference: Any) -> Callable[[Any], Any]:
    """A stand-in for a torchvision or timm pipeline, or a Transform, in a data set.

    It takes an encoded image: a path, bytes, a file object, a {"bytes", "path"} dict, or a PIL
    image that is opened and not loaded. It returns a placeholder, in whose place
    `warmpix.torch.DataLoader` puts a tensor. For a list of pipelines it returns a list, and the
    image is decoded once. It uses no CUDA.
    """
    return stand_in_for(reference)


def stand_in_for(reference: Any) -> StandIn:
    if isinstance(reference, StandIn):
        return reference
    several = isinstance(reference, list | tuple)
    listed = reference if several else [reference]
    read = iter(Transform.like([one for one in listed if not isinstance(one, Transform)]))
    transforms = tuple(one if isinstance(one, Transform) else next(read) for one in listed)
    if not transforms:
        raise InvalidArgumentError("defer needs a pipeline, and was given an empty list")
    if not all(transform.has_row_for_each for transform in transforms):
        raise InvalidArgumentError("defer needs a transform that gives one row for each image")
    return StandIn(views_of(transforms), several)
