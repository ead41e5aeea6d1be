"""bfloat16, which NumPy lacks. It is held as its bits, and gets its name in DLPack capsules."""

import ctypes
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
UINT16 = np.dtype(np.uint16)

_UNSIGNED, _BRAIN_FLOAT = 1, 4  # DLPack's type codes
# Where that code is: after a tensor's address, device and rank, and a versioned one's preamble.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_name_of_capsule = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_content_of_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def dtype_named(name: str) -> np.dtype[Any]:
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


@functools.cache
def name_of(dtype: np.dtype[Any]) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.name


def bits_of(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(f"u{array.itemsize}")


def _code_in(capsule: Any) -> ctypes.c_uint8:
    name = _name_of_capsule(capsule)
    return ctypes.c_uint8.from_address(_content_of_capsule(capsule, name) + _CODE_OFFSETS[name])


def as_bfloat16(capsule: Any) -> Any:
    """Renames the type in an unused capsule of uint16."""
    _code_in(capsule).value = _BRAIN_FLOAT
    return capsule


class AsBits:
    """Exports another library's tensor of bfloat16 as uint16."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack_device__(self) -> Any:
        return self._tensor.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        _code_in(capsule).value = _UNSIGNED
        return capsule
