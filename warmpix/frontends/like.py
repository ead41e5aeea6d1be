"""Other libraries' preprocessing, read into a Transform. Each library has a file.

A class is known by its exact name, since a subclass may do anything. No library is imported here
that the caller has not imported already.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from warmpix.errors import InvalidArgumentError
from warmpix.frontends import open_clip, timm, timm_random, torchvision, torchvision_random
from warmpix.frontends.reading import Pipeline, name_of

_STEPS = torchvision.STEPS | torchvision_random.STEPS | timm.STEPS | timm_random.STEPS
_STEPS |= open_clip.STEPS
_OTHERWISE = (
    "To run it on the finished batch, leave it and the steps after it out of the pipeline, and "
    "call those on each row: torch.stack([rest(row) for row in batch]). If it makes several "
    "views, hand it warmpix.torch.defer(pipeline) in place of each of its pipelines. If it only "
    "converts to RGB, leave it out: decoded images are RGB"
)


T = TypeVar("T")


def read_pipeline(reference: Any, input: str, make: Callable[..., T]) -> T:
    """Reads a pipeline into fields, and gives the Transform that `make` makes of them."""
    if input not in ("pil", "tensor"):
        raise InvalidArgumentError(f"input must be pil or tensor, not {input!r:.80}")
    pipeline = Pipeline(_STEPS, make, is_tensor=input == "tensor")
    try:
        pipeline.read(reference)
    except InvalidArgumentError as error:
        is_step = not name_of(reference).startswith("transformers.")
        raise InvalidArgumentError(f"{error}. {_OTHERWISE}" if is_step else str(error)) from None
    return make(**pipeline.fields())
