"""Knows two kinds of a program's own steps by their code, whatever they are called."""

import dis
from types import FunctionType
from typing import Any


def _code_of(function: Any) -> list[tuple[str, Any]] | None:
    """Lists a plain function's instructions, with its variables by their numbers."""
    if type(function) is not FunctionType:
        return None
    return [
        (one.opname, one.arg if "FAST" in one.opname else one.argval)
        for one in dis.get_instructions(function)
    ]


_TO_RGB = _code_of(lambda image: image.convert("RGB"))
_CALLING_A_MEMBER = _code_of(lambda self, image: self.transforms(image)) or []


def converts_to_rgb(step: Any) -> bool:
    """Tells whether a step is a function, or torchvision's `Lambda` of one, that does only that."""
    is_lambda = type(step).__name__ == "Lambda" and type(step).__module__.startswith("torchvision.")
    return _code_of(step.lambd if is_lambda else step) == _TO_RGB


def wrapped_by(step: Any) -> Any:
    """Gives the member that an object's call is only passed on to, as in torchvision's reference
    presets, or else None."""
    code = _code_of(type(step).__call__) if callable(step) else None
    if code is None or len(code) != len(_CALLING_A_MEMBER):
        return None
    members = []
    for own, usual in zip(code, _CALLING_A_MEMBER, strict=True):
        if own[0] == usual[0] and usual[1] == "transforms":
            members.append(getattr(step, own[1], None))
        elif own != usual:
            return None
    return members[0]
