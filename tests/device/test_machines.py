"""Other cards, drivers and installations: each works, or gives the cause and a remedy."""

import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

import warmpix
from tests.support.fake_cuda import CUDADriverError, CUDARuntimeError, FakeCuda
from tests.support.machines import (
    Driver,
    install_driver,
    install_torch,
    write_nvidia_smi,
    write_program,
)
from tests.support.server import ROOT
from warmpix.device import extras

HEADER = "| NVIDIA-SMI 550.54.15   Driver Version: 550.54.15   CUDA Version: {}     |"
NEW_HEADER = "| NVIDIA-SMI 610.43.02   KMD Version: 610.43.02   CUDA UMD Version: {}     |"


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda()
    fake.install(monkeypatch)
    install_driver(monkeypatch, Driver(13000))
    monkeypatch.setattr(extras, "_installed_series", lambda: fake.nvrtc[:1])
    return fake


def refusal(device="cuda"):
    with pytest.raises(warmpix.DeviceUnavailableError) as raised:
        warmpix.Engine(device, "1MiB")
    return str(raised.value)


@pytest.mark.parametrize(
    ("arch", "nvrtc", "error", "expected"),
    [
        (61, (12, 4), Exception("log"), "sm_61 is too old .*; use a newer card, or device 'cpu'"),
        (70, (13, 0), Exception("log"), r"NVRTC 13.0 .* sm_70; .*uninstall cupy-cuda13x.*\[cuda12"),
        (120, (12, 4), CUDADriverError(209), "12.4 does not know sm_120.*nvidia-cuda-nvrtc-cu12"),
        (90, (13, 0), PermissionError("denied"), r"\(denied\); set CUPY_CACHE_DIR"),
        (90, (13, 0), Exception("the log"), "NVRTC 13.0 could not compile .*: the log; .*install"),
    ],
)
def test_a_card_that_the_kernels_cannot_be_loaded_on(cuda, arch, nvrtc, error, expected):
    cuda.arch, cuda.nvrtc, cuda.compile_error = arch, nvrtc, error
    cuda.nvrtc_archs = (61, 70, 90) if nvrtc < (13, 0) else (75, 90, 120)
    assert re.search(rf"cannot use cuda:0 \(Model card\): .*{expected}", refusal())


def test_a_card_that_another_process_holds(cuda):
    cuda.open_status = 46
    assert re.search("cannot open cuda:1 .* exclusive mode", refusal("cuda:1"))


def check_the_answers_without_pools():
    assert re.search("no stream-ordered memory pools.*; have unified memory enabled", refusal())
    with warmpix.Engine("auto", "1MiB") as engine:
        assert engine.device == "cpu"
        assert "no stream-ordered memory pools" in engine.description


def test_a_card_without_pools(cuda):
    cuda.has_pools = False
    check_the_answers_without_pools()
    assert not cuda.opened


@pytest.mark.gpu
def test_a_real_card_that_denies_having_pools(monkeypatch):
    from cupy.cuda import runtime

    real, pools = runtime.deviceGetAttribute, runtime.cudaDevAttrMemoryPoolsSupported
    assert real(pools, 0) == 1
    monkeypatch.setattr(
        runtime, "deviceGetAttribute", lambda name, index: name != pools and real(name, index)
    )
    check_the_answers_without_pools()


@pytest.mark.parametrize(
    ("driver", "torch", "expected"),
    [
        (
            12040,
            "12.4",
            r'12.4; update the driver to 580 or later, or run pip uninstall .*cuda12]"',
        ),
        (12040, "13.0", "580 or later, or install a build of torch for CUDA 12, then"),
        (11080, None, "only CUDA 11.8; update the driver to 525"),
    ],
)
def test_a_driver_that_is_too_old_for_the_extra(cuda, monkeypatch, driver, torch, expected):
    def count():
        raise CUDARuntimeError(35)

    monkeypatch.setattr(sys.modules["cupy.cuda"].runtime, "getDeviceCount", count)
    install_driver(monkeypatch, Driver(driver))
    install_torch(monkeypatch, torch)
    assert re.search(expected, refusal())


@pytest.mark.parametrize(
    ("driver", "card", "torch", "extra"),
    [
        (13000, "9.0", None, "cuda13"),
        (13000, "9.0", "12.6", "cuda12"),
        (13000, "9.0", "13.0", "cuda13"),
        (13000, "9.0", "11.8", "cuda13"),
        (13000, "7.0", None, "cuda12"),
        (12080, "9.0", None, "cuda12"),
    ],
)
def test_the_extra_to_install_follows_torch_the_driver_and_the_card(
    monkeypatch, tmp_path, driver, card, torch, extra
):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise AssertionError('torch was imported')")
    (tmp_path / "torch/version.py").write_text(f"cuda = {torch!r}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    write_nvidia_smi(tmp_path, "", ["12.0", card])
    monkeypatch.setenv("PATH", str(tmp_path))
    install_driver(monkeypatch, Driver(driver))
    assert f'pip install ".[{extra}]"' in refusal()


@pytest.fixture
def make_run(tmp_path):
    """Runs `make run` with a Python that only notes its arguments. Returns them, and stderr."""
    if not shutil.which("make"):
        pytest.skip("needs make")
    (tmp_path / "bin").mkdir()
    for tool in ("make", "sh", "sed", "grep", "sort", "head", "uname", "touch", "rm", "echo"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    venv = tmp_path / "venv"
    write_program(venv / "bin/warmpix", "")

    def run(*variables, installed="none"):
        script = f'[ "$3" != show ] || {{ [ "$5" = {installed} ]; exit; }}\necho "$@" >>{venv}/log'
        write_program(venv / "bin/python", script)
        (venv / "log").write_text("")
        command = ["make", "run", f"VENV={venv}", *variables]
        env = {"PATH": os.fspath(tmp_path / "bin")}
        ended = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        return (venv / "log").read_text(), ended.stderr

    return run


@pytest.mark.parametrize(
    ("smi", "target", "said"),
    [
        ((HEADER.format("12.4"),), ".[cuda12]", "using cuda12, as the driver has CUDA 12"),
        ((HEADER.format("13.0"),), ".[cuda13]", "using cuda13"),
        ((NEW_HEADER.format("13.3"), ["9.0"], ""), ".[cuda13]", "using cuda13"),
        ((NEW_HEADER.format("14.0"), ["12.0"]), ".[cuda13]", "using cuda13"),
        ((HEADER.format("13.0"), ["12.0", "7.0"]), ".[cuda12]", "a card of sm_70"),
        ((HEADER.format("13.0"), ["7.5"]), ".[cuda13]", "using cuda13"),
        ((HEADER.format("13.0"), ["N/A"]), ".[cuda13]", "using cuda13"),
        (("a third spelling", ["9.0"], "700.1"), ".[cuda13]", "using cuda13"),
        ((HEADER.format("N/A"), ["9.0"], "535.1.2"), ".[cuda12]", "using cuda12"),
        ((HEADER.format("11.8"),), ".", "NO GPU SUPPORT, as the driver has only CUDA 11"),
        (("Failed to initialize NVML", [], "Failed"), ".", "NO GPU SUPPORT.*Failed to initialize"),
        (None, ".", "no GPU support, as there is no nvidia-smi"),
    ],
)
def test_make_run_follows_the_driver_and_says_so(make_run, tmp_path, smi, target, said):
    if smi:
        write_nvidia_smi(tmp_path / "bin", *smi)
    calls, stderr = make_run()
    assert calls == f"-m pip install -q -e {target}\n"
    assert len(re.findall(said, stderr)) == 1


def test_make_run_takes_an_extra_and_removes_the_other(make_run, tmp_path):
    write_nvidia_smi(tmp_path / "bin", HEADER.format("13.0"))
    assert make_run()[0].endswith(".[cuda13]\n")
    calls, _ = make_run("CUDA=cuda12", installed="cupy-cuda13x")
    assert re.fullmatch(r".*uninstall .*cupy-cuda13x nvidia-cuda-nvrtc\n.*\[cuda12\]\n", calls)
    calls, _ = make_run(installed="cupy-cuda12x")
    assert re.fullmatch(r".*uninstall .*cupy-cuda12x.*\n.*\[cuda13\]\n", calls)
    assert make_run("CUDA=") == ("-m pip install -q -e .\n", "")


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = [*project["dependencies"], *sum(project["optional-dependencies"].values(), [])]  # noqa: RUF017
    declared = {re.match(r"[\w-]+", need)[0].replace("-", "_") for need in needs}
    packages = {"PIL": "pillow", "cupy": "cupy_cuda13x", "cuda": "cuda_bindings"}
    packages |= {"nvjpeg": "pynvjpeg", "pydantic_core": "pydantic"}
    source = "".join(path.read_text() for path in (ROOT / "warmpix").rglob("*.py"))
    statement = r"^ *(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?: as \w+)?$)"
    imported = {a or b for a, b in re.findall(statement, source, re.MULTILINE)}
    libraries = {packages.get(name, name) for name in imported - sys.stdlib_module_names}
    assert libraries - declared == {"warmpix", "sglang"}  # which loads our plug-in


def test_kuberay_starts_no_second_cluster_to_upgrade():
    yaml = pytest.importorskip("yaml")
    service, _ = yaml.safe_load_all((ROOT / "deploy/rayservice.yaml").read_text())
    assert service["spec"]["upgradeStrategy"] == {"type": "None"}
