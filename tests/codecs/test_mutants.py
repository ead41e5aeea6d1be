import ast
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

import warmpix
from tests.support import damage, fuzz_kernels, mutants
from tests.support.emulated import sanitizer_environment
from tests.support.images import assert_same, jpeg, reference
from tests.support.jpeg_writer import segment
from tests.support.server import ROOT

needs_sanitizers = pytest.mark.skipif(
    sys.platform != "linux", reason="preloads GCC's sanitizer runtime"
)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_files_give_pillows_pixels_or_a_named_error(open_engine, kernel_device):
    outcomes = mutants.run(open_engine(kernel_device, "256MiB", max_pixels=1 << 20), 2000, seed=1)
    assert min(outcomes[kind] for kind in ("cuda", "pillow", "corrupt", "truncated")) > 20


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_pngs_do_so_too(open_engine, kernel_device):
    engine = open_engine(kernel_device, "256MiB", max_pixels=1 << 20)
    outcomes = mutants.run(engine, 2000 if kernel_device == "cuda:0" else 300, seed=1, kind="png")
    assert min(outcomes[kind] for kind in ("cuda", "pillow", "corrupt", "truncated")) > 10


@needs_sanitizers
@pytest.mark.slow
def test_the_kernel_fuzzer_reaches_every_stage_of_png():
    outcomes = fuzz_kernels.run(600, 1, "png")
    assert outcomes.total() == 600
    ends = ("bad_deflate", "wrong_size", "cut_short", "bad_checksum", "bad_filter")
    assert min(outcomes[end] for end in ("decoded", *(f"scan: {end}" for end in ends))) > 2


@needs_sanitizers
@pytest.mark.slow
def test_kernels_stay_in_bounds_under_sanitizers():
    command = [sys.executable, "-m", "tests.support.mutants", "sanitized", "600", "2"]
    printed = subprocess.check_output(command, cwd=ROOT, env=sanitizer_environment(), text=True)
    assert ast.literal_eval(printed)["cuda"] > 50


@needs_sanitizers
@pytest.mark.parametrize("kind", damage.KINDS)
@pytest.mark.slow
def test_the_kernel_fuzzer_reaches_every_stage(kind):
    outcomes = fuzz_kernels.run(4000, 1, kind)
    assert outcomes.total() == 4000
    ends = ("bad_code", "short_scan", "bad_restart", "out_of_range")
    assert min(outcomes[end] for end in ("decoded", *(f"scan: {end}" for end in ends))) > 10


@needs_sanitizers
@pytest.mark.slow
def test_the_kernel_fuzzer_notices_one_stray_byte_and_keeps_the_files(tmp_path, monkeypatch, capfd):
    (tmp_path / "sitecustomize.py").write_text(
        "from tests.support.emulated import EmulatedDevice as Device\n"
        "allocate = Device.allocate\n"
        "Device.allocate = lambda self, size, stream: allocate(self, size - size % 2, stream)\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [tmp_path, ROOT])))
    monkeypatch.setattr(fuzz_kernels, "FAILURES", tmp_path)
    with pytest.raises(AssertionError, match="a batch failed"):
        fuzz_kernels.run(1000, seed=1)
    assert "heap-buffer-overflow" in capfd.readouterr().err
    assert list(tmp_path.glob("1-*.jpg"))


@pytest.mark.skipif(not find_spec("atheris"), reason="atheris is not installed")
@pytest.mark.slow
def test_the_header_walk_survives_atheris():
    # libFuzzer limits peak memory. A child inherits pytest's peak; a grandchild does not.
    forked = ["sh", "-c", '"$@"; exit $?', "sh"]
    command = [*forked, sys.executable, "-m", "tests.support.fuzz_outline", "10000", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
    assert "Done 10000 runs" in done.stderr
    assert "\tNEW " in done.stderr  # coverage did guide it


def test_headers_that_list_thousands_of_components_are_refused(open_engine):
    """Work that grew with these lists would take hours."""
    frame = segment(0xC2, b"\x08\0\x08\0\x08\x03" + b"\1\x11\0" * 21000)
    scan = segment(0xDA, b"\1" + bytes(range(255)) * 250 + b"\0\xfe\0")
    [result] = open_engine("cpu").add(b"\xff\xd8" + frame * 200 + scan * 250)
    assert isinstance(result.error, warmpix.SourceError)


def test_a_reserved_marker_in_a_scan_hides_neither_the_end_nor_later_scans(open_engine):
    engine = open_engine("cpu", max_scans=4)
    whole, progressive = (
        jpeg(1, restart_marker_blocks=1, progressive=kind).replace(
            b"\xff\xd1", b"\xff\x7f\xfb\x36\xff\xd1", 1
        )
        for kind in (False, True)
    )
    assert_same(engine.get(whole).numpy(), reference(whole))
    with pytest.raises(warmpix.TooLargeError, match="max_scans"):
        engine.get(progressive)
