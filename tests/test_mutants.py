import ast
import subprocess
import sys

import pytest

from tests.support import mutants
from tests.support.emulated import sanitizer_environment
from tests.support.server import ROOT


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_files_give_pillows_pixels_or_a_named_error(open_engine, kernel_device):
    outcomes = mutants.run(open_engine(kernel_device, "256MiB", max_pixels=1 << 20), 2000, seed=1)
    assert min(outcomes[kind] for kind in ("cuda", "pillow", "corrupt", "truncated")) > 20


@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer runtime")
def test_kernels_stay_in_bounds_under_sanitizers():
    command = [sys.executable, "-m", "tests.support.mutants", "sanitized", "600", "2"]
    printed = subprocess.check_output(command, cwd=ROOT, env=sanitizer_environment(), text=True)
    assert ast.literal_eval(printed)["cuda"] > 50
