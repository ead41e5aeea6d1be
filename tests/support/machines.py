"""Stand-ins for what another machine has installed: a driver, nvidia-smi and torch."""

import sys
from types import SimpleNamespace

from warmpix.device import extras


class Driver:
    """Stands for libcuda."""

    def __init__(self, version, status=0):
        self.version, self.status = version, status

    def cuDriverGetVersion(self, version):
        version._obj.value = self.version

    def cuInit(self, flags):
        return self.status

    def cuDeviceGetCount(self, count):
        count._obj.value = 2
        return 0


def install_driver(monkeypatch, driver):
    monkeypatch.setattr(extras, "load_driver", lambda: driver)


def install_torch(monkeypatch, cuda, **cuda_functions):
    """One that is imported already, and built for that version of CUDA."""
    functions = SimpleNamespace(**{"is_initialized": lambda: False} | cuda_functions)
    torch = SimpleNamespace(version=SimpleNamespace(cuda=cuda), cuda=functions)
    monkeypatch.setitem(sys.modules, "torch", torch)


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def write_nvidia_smi(folder, header, cards=("9.0",), release="580.65.06"):
    write_program(
        folder / "nvidia-smi",
        f"""case "$1" in
  --query-gpu=compute_cap) printf '%s\\n' {" ".join(cards)} ;;
  --query-gpu=driver_version) echo '{release}' ;;
  *) echo '{header}' ;;
esac""",
    )
