"""`warmpix doctor`."""

import sys

import pytest
from PIL import ImageOps

from warmpix import doctor
from warmpix.cli import main
from warmpix.decoder import pillow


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


@pytest.fixture
def examine(capsys, monkeypatch):
    """Returns the exit status, and the report with its spacing evened out."""

    def run(*flags, **driver):
        if driver:
            monkeypatch.setattr(doctor, "_load_driver", lambda: driver["driver"])
        return main(["doctor", *flags]), " ".join(capsys.readouterr().out.split())

    return run


def test_no_gpu_is_a_note_unless_one_is_asked_for(examine):
    status, report = examine(driver=None)
    assert status == 0
    assert "note driver" in report
    assert "ok test decode right" in report
    status, report = examine("--device", "cuda:99", driver=None)
    assert status == 1
    assert "FAIL driver" in report
    assert "--gpus all" in report
    assert "FAIL test decode cannot use cuda:99" in report


def test_a_gpu_without_cupy_fails_and_names_the_extra_for_its_driver(examine, monkeypatch):
    for name in ("cupy", "cupy.cuda", "cuda.pathfinder"):
        monkeypatch.setitem(sys.modules, name, None)
    status, report = examine(driver=Driver(12040))
    assert status == 1
    assert "ok driver CUDA 12.4, 2 GPU(s) FAIL CuPy" in report
    assert '".[cuda12]" FAIL NVRTC' in report
    assert '".[cuda12]" note nvJPEG' in report
    assert '".[nvjpeg12]"' in report
    assert examine("--device", "cpu")[0] == 0


@pytest.mark.parametrize(
    ("driver", "finding"),
    [(Driver(13000, 100), "CUDA error 100"), (Driver(11080), "only CUDA 11.8")],
)
def test_a_driver_that_cannot_serve(examine, driver, finding):
    status, report = examine(driver=driver)
    assert status == 1
    assert finding in report


def test_cupy_that_is_newer_than_the_driver(examine):
    if pytest.importorskip("cupy").cuda.driver.get_build_version() < 13000:
        pytest.skip("needs CuPy for CUDA 13")
    status, report = examine(driver=Driver(12080))
    assert status == 1
    assert "uninstall cupy-cuda13x" in report
    assert "ok NVRTC 13." in report


def test_the_kernel_cache_and_the_helper(examine, monkeypatch, tmp_path):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "new/cache"))
    assert "ok kernel cache" in examine("--device", "cpu")[1]
    (tmp_path / "new").touch()
    monkeypatch.setattr("warmpix.device.native.helper", None)
    status, report = examine("--device", "cpu")
    assert status == 0
    assert "cannot be written: Not a directory -> set CUPY_CACHE_DIR" in report
    assert "note C helper" in report


def test_wrong_pixels_fail(examine, monkeypatch):
    decode = pillow.decode
    monkeypatch.setattr(pillow, "decode", lambda *args: ImageOps.invert(decode(*args)))
    status, report = examine("--device", "cpu")
    assert status == 1
    assert "FAIL test decode" in report


@pytest.mark.gpu
@pytest.mark.parametrize("decoder", ["cuda", "nvjpeg"])
def test_a_working_gpu_passes(examine, decoder):
    status, report = examine("--decoder", decoder)
    assert status == 0, report
    assert "ok driver CUDA 1" in report
    assert f"right, by decoder {decoder} on cuda:0" in report
