"""Other libraries' preprocessing, read into a Transform. Each library has a file.

A class is known by its exact name, since a subclass may do anything. No library is imported here
that the caller has not imported already.
"""

from typing import Any

from warmpix.errors import InvalidArgumentError
from warmpix.transform.readers import timm, torchvision
from warmpix.transform.readers.pipeline import Pipeline
from warmpix.transform.spec import Transform

_STEPS = torchvision.STEPS | timm.STEPS


def read_pipeline(reference: Any, input: str) -> Transform:
    if input not in ("pil", "tensor"):
        raise InvalidArgumentError(f"input must be pil or tensor, not {input!r:.80}")
    pipeline = Pipeline(_STEPS, is_tensor=input == "tensor")
    pipeline.read(reference)
    return pipeline.transform()
