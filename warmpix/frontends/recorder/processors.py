"""Records the steps that transformers' processors share as one call each."""

from typing import Any

from warmpix.frontends.recorder.arrays import LazyArray
from warmpix.frontends.recorder.escapes import stays_within
from warmpix.frontends.recorder.scope import caller, replaces
from warmpix.frontends.recorder.tensors import LazyTensor


def _reads_only_the_shape(function: Any) -> bool | None:
    name = getattr(function, "__module__", ""), getattr(function, "__name__", "")
    return False if name == ("transformers.image_utils", "get_image_size") else None


@replaces("transformers.image_utils", "to_numpy")
def _to_numpy(real: Any, obj: Any) -> Any:
    """LLaVA's processors call `get_image_size(to_numpy_array(pixels))`."""
    frame = caller()
    is_measured = frame.f_code.co_name == "to_numpy_array" and type(obj) is LazyTensor
    if is_measured and stays_within(frame.f_back, _reads_only_the_shape, frame.f_code):
        return LazyArray(obj)
    return real(obj)
