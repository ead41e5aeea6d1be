"""Which GPU an engine takes, and that it leaves the others alone."""

import gc
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import uvicorn

import warmpix
from tests.support.fake_cuda import FakeCuda
from tests.support.images import assert_same, jpeg, picture, reference, save
from tests.support.machines import install_torch
from tests.support.server import ROOT
from warmpix.service.app import create_app
from warmpix.settings import ServiceSettings


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda()
    fake.install(monkeypatch)
    return fake


def on_a_new_thread(function, *args):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


def use_from_many_threads(device):
    """Each step has a thread without a context, and so has each release."""
    files = [jpeg(0), jpeg(1, progressive=True), save(picture(2), "PNG")]
    files.append(save(picture(3), "BMP"))
    engine = on_a_new_thread(warmpix.Engine, device, "16MiB")
    held = [
        on_a_new_thread(engine.get, files[0]),
        *on_a_new_thread(engine.read, files),
        on_a_new_thread(engine.batch, files, warmpix.Transform(resize=(8, 8))),
    ]
    for index, data in enumerate([files[0], *files]):
        assert_same(on_a_new_thread(held[index].numpy), reference(data))
    on_a_new_thread(held.pop(0).release)
    on_a_new_thread(held.pop().numpy)
    assert on_a_new_thread(engine.stats)["entries"] == 4
    on_a_new_thread(engine.clear)
    held.append(engine)
    del engine
    while held:  # first the engine, which is not closed but dropped
        on_a_new_thread(held.__delitem__, -1)
        on_a_new_thread(gc.collect)


@pytest.mark.parametrize("index", [0, 2])
def test_an_engine_opens_a_context_on_its_own_gpu_only(cuda, index):
    use_from_many_threads(f"cuda:{index}")
    assert cuda.opened == set(cuda.calls) == {index}
    assert not cuda.live


@pytest.mark.parametrize("name", ["auto", "cuda"])
@pytest.mark.parametrize("chosen", [None, 3])
def test_the_default_is_the_gpu_chosen_in_cupy_or_else_the_first(cuda, open_engine, name, chosen):
    if chosen:
        cuda.set_device(chosen)
    assert open_engine(name).device == f"cuda:{chosen or 0}"
    assert cuda.opened == {chosen or 0}


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_the_default_is_the_gpu_chosen_in_torch(cuda, open_engine, monkeypatch, name):
    install_torch(monkeypatch, "13.0", is_initialized=lambda: True, current_device=lambda: 2)
    assert open_engine(name).device == "cuda:2"
    assert open_engine("cuda:1").device == "cuda:1"
    assert cuda.opened == {1, 2}


def test_choosing_does_not_import_torch(cuda, open_engine, monkeypatch):
    monkeypatch.delitem(sys.modules, "torch")
    assert open_engine("auto").device == "cuda:0"
    assert "torch" not in sys.modules


def test_a_torch_device_names_the_gpu(monkeypatch, open_engine):
    torch = pytest.importorskip("torch")
    cuda = FakeCuda()
    cuda.install(monkeypatch)
    monkeypatch.setitem(sys.modules, "torch", torch)
    assert open_engine(torch.device("cuda", 3)).device == "cuda:3"
    assert open_engine(torch.device("cpu")).device == "cpu"
    assert cuda.opened == {3}


@pytest.mark.parametrize("chosen", [None, 0, 1, 3])
def test_the_thread_keeps_its_device_also_after_an_error(cuda, open_engine, chosen):
    if chosen is not None:
        cuda.set_device(chosen)
    engine = open_engine("cuda:1")
    engine.get(jpeg(0)).release()
    with pytest.raises(warmpix.NotAnImageError):
        engine.get(b"words")
    engine.close()
    assert cuda.bound == chosen
    assert set(cuda.calls) == {1}


def test_gpu_0_stays_open_to_a_thread_that_had_no_context(cuda, open_engine):
    open_engine("cuda:0")
    assert cuda.bound == 0  # or CuPy, which checks only once, would launch with none


def test_out_is_taken_from_a_torch_that_counts_another_gpu_as_current(
    cuda, open_engine, monkeypatch
):
    current, array = [0], np.zeros((1, 48, 64, 3), np.uint8)

    @contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()
        cuda.set_device(0)

    class TorchTensor:
        def __dlpack_device__(self):
            return 2, 1

        def export(self):
            if current[-1] != 1:
                raise BufferError("Can't export tensors on a different CUDA device index")
            return array

    engine = open_engine("cuda:1")
    install_torch(
        monkeypatch,
        "13.0",
        is_initialized=lambda: True,
        current_device=lambda: current[-1],
        current_stream=lambda index: type("Stream", (), {"cuda_stream": 0}),
        device=device,
    )
    engine.batch([jpeg(0)], out=TorchTensor())
    assert_same(array[0], reference(jpeg(0)))
    assert set(cuda.calls) == {1}


@contextmanager
def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        while thread.is_alive() and not server.started:
            time.sleep(0.01)
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


def test_a_service_and_a_sharing_client_keep_to_their_gpu(cuda, tmp_path):
    settings = ServiceSettings.load(share=str(tmp_path / "share"))
    with warmpix.Engine("cuda:2", "16MiB") as engine, serving(create_app(engine, settings)) as url:
        with warmpix.Client(url, share=True) as client:
            held = [client.batch([jpeg(0)]), *client.read([jpeg(1)])]
        assert [tensor.device for tensor in held] == ["cuda:2"] * 2
        assert_same(on_a_new_thread(held[0].numpy)[0], reference(jpeg(0)))
        assert_same(on_a_new_thread(held[1].numpy), reference(jpeg(1)))
        held.append(client)
        del client
        on_a_new_thread(held.clear)
        on_a_new_thread(gc.collect)
    assert cuda.opened == set(cuda.calls) == {2}


def test_the_model_has_no_call_or_constant_that_cupy_lacks():
    runtime = pytest.importorskip("cupy").cuda.runtime
    assert set(vars(FakeCuda().runtime())) - set(dir(runtime)) == set()


def run_alone(script):
    """In a process where CUDA has not started."""
    ended = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert (ended.returncode, "Exception ignored" in ended.stderr) == (0, False), ended.stderr


@pytest.mark.gpu
def test_finding_the_gpu_opens_no_context():
    run_alone("""
import ctypes, sys, warmpix
from warmpix.device.select import find_gpu

def is_open():
    flags, active = ctypes.c_uint(), ctypes.c_int()
    get_state = ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState
    assert get_state(0, ctypes.byref(flags), ctypes.byref(active)) == 0
    return active.value

assert find_gpu("auto") == 0
assert not is_open()
assert "torch" not in sys.modules
with warmpix.Engine(cache_size="16MiB"):
    assert is_open()
""")


@pytest.mark.gpu
def test_an_engine_works_from_threads_that_it_leaves_without_a_context():
    run_alone("""
import cupy, warmpix
from tests.support.images import jpeg
from tests.device.test_several_gpus import use_from_many_threads
from warmpix.device import cuda_context

cuda_context.DEFAULT_GPU = -1  # so GPU 0 is treated as any other is
use_from_many_threads("cuda:0")
with warmpix.Engine("cuda:0", "16MiB") as engine:
    engine.batch([jpeg(0)], warmpix.Transform(resize=8)).numpy()
assert cupy.cuda.driver.ctxGetCurrent() == 0
""")


@pytest.mark.gpu
def test_a_thread_gets_its_own_context_back():
    run_alone("""
import ctypes, warmpix
from tests.support.images import assert_same, jpeg, reference

driver, own, current = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
assert driver.cuInit(0) == driver.cuCtxCreate_v2(ctypes.byref(own), 0, 0) == 0
with warmpix.Engine("cuda:0", "16MiB") as engine:
    assert_same(engine.read(jpeg(0))[0].numpy(), reference(jpeg(0)))
assert driver.cuCtxGetCurrent(ctypes.byref(current)) == 0
assert current.value == own.value
""")
