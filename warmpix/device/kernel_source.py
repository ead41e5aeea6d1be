"""CUDA source files that are compiled together, and the host's view of what they declare.

Constants, enums and structs are defined once, in the source, and read from there.
"""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_PRELUDE = Path(__file__).parent / "kernels" / "prelude.cuh"
_SCALARS = {f"{kind}{8 * size}": f"{kind}{size}" for kind in "ui" for size in (1, 2, 4, 8)}
_SCALARS |= {"float": "f4", "double": "f8"}

OPTIONS = ("--std=c++17", "--fmad=false")  # fused multiply-adds would round unlike Pillow


@dataclass(frozen=True)
class KernelSource:
    folder: Path
    files: tuple[str, ...]  # in order of use
    macros: str = ""  # generated text that comes before them

    def source(self) -> str:
        """The files joined up. CuPy's compile cache would not notice a change behind #include."""
        paths = [_PRELUDE, *(self.folder / name for name in self.files)]
        texts = (f'#line 1 "{p.name}"\n{p.read_text(encoding="utf-8")}' for p in paths)
        return self.macros + "".join(texts)

    @functools.cached_property
    def _code(self) -> str:
        return re.sub(r"//.*", "", self.source())

    def _declared(self, pattern: str) -> re.Match[str]:
        if found := re.search(pattern, self._code, re.MULTILINE | re.DOTALL):
            return found
        raise LookupError(f"the kernels declare nothing like {pattern}")

    def kernels(self) -> dict[str, int]:
        """Each kernel's name, and the threads per block that it declares."""
        declared = re.findall(r"^KERNEL\((\w+)(?:, \w+)?\)\s+(\w+)\(", self._code, re.MULTILINE)
        return {name: self.constant(threads) for threads, name in declared}

    def constant(self, expression: str) -> int:
        """The value of whole-number arithmetic on literals and `constexpr u32` constants."""

        def value(name: re.Match[str]) -> str:
            return str(self.constant(self._declared(rf"^constexpr u32 {name[0]} = ([^,;]+)")[1]))

        arithmetic = re.sub(r"\b[A-Z]\w*", value, expression).replace("/", "//")
        return int(eval(arithmetic, {"__builtins__": {}}))

    def enum(self, name: str) -> list[str]:
        """An enum's members, which must count from zero."""
        return re.findall(r"\w+", self._declared(rf"^enum {name}\b[^{{]*{{(.*?)}}")[1])

    def rows(self, name: str) -> list[list[int]]:
        """The values of a `__device__ const` array of two dimensions, written in decimal."""
        body = self._declared(rf"^__device__ const \w+ {name}\[[^=]*= {{(.*?)^}};")[1]
        return [list(map(int, row.split(","))) for row in re.findall(r"{(.*?)}", body, re.DOTALL)]

    def struct(self, name: str) -> np.dtype[Any]:
        """A struct's layout. Its members must come before its functions."""
        alignment, body = self._declared(
            rf"^struct (?:alignas\((\d+)\) )?{name} {{(.*?)(?:^}};|\bstatic |\bDEVICE )"
        ).groups()
        fields: list[tuple[Any, ...]] = []
        for kind, star, members in re.findall(r"(?:const |struct )?(\w+)(\*?) ([^;]+);", body):
            element = "u8" if star else _SCALARS.get(kind) or self.struct(kind)
            for member, length in re.findall(r"(\w+)(?:\[(.*?)\])?", members):
                fields.append((member, element, (self.constant(length),) if length else ()))
        layout = np.dtype(fields, align=True)
        if layout.itemsize % int(alignment or 1):
            raise ValueError(f"struct {name} must spell its padding out")
        return layout
