"""CUDA source files that are compiled together."""

import re
from dataclasses import dataclass
from pathlib import Path

_PRELUDE = Path(__file__).parent / "kernels" / "prelude.cuh"

OPTIONS = ("--std=c++17", "--fmad=false")  # fused multiply-adds would round unlike Pillow


@dataclass(frozen=True)
class Program:
    folder: Path
    files: tuple[str, ...]  # in order of use

    def source(self) -> str:
        """The files joined up. CuPy's compile cache would not notice a change behind #include."""
        paths = [_PRELUDE, *(self.folder / name for name in self.files)]
        return "".join(f'#line 1 "{p.name}"\n{p.read_text(encoding="utf-8")}' for p in paths)

    def kernels(self) -> dict[str, int]:
        """Each kernel's name, and the threads per block that it declares."""
        source = self.source()
        constants = dict(re.findall(r"^constexpr u32 (\w+) = (\d+);", source, re.MULTILINE))
        declared = re.findall(r"^KERNEL\((\w+)(?:, \d+)?\)\s+(\w+)\(", source, re.MULTILINE)
        return {name: int(constants[threads]) for threads, name in declared}
