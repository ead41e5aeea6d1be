"""A loader's tensors behave as torch's own."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from types import SimpleNamespace

import pytest

import warmpix
from tests.support.datasets import FILES, Pairs, assert_equal, torch, with_bad
from tests.support.fake_cuda import FakeCuda
from tests.support.server import ROOT
from tests.support.waiting import wait_until
from warmpix.torch import DataLoader, ImageLoader, defer, outputs

pytestmark = pytest.mark.filterwarnings("ignore:skipping")

ODD = warmpix.Transform(resize=(5, 7), layout="NCHW")  # an image has 105 bytes
LAST = warmpix.Transform(resize=(5, 7), layout="channels_last", dtype="bfloat16")
NUMBERED = [(data, n) for n, data in enumerate(FILES)]
LOADERS = {
    "stacked": lambda **more: DataLoader(Pairs(defer(ODD)), 3, **more),
    "with bad files": lambda **more: DataLoader(Pairs(defer(ODD), with_bad([0, 7])), 3, **more),
    "views": lambda **more: DataLoader(Pairs(defer([ODD, ODD, LAST])), 3, **more),
    "listed": lambda **more: DataLoader(Pairs(defer(ODD)), 3, collate_fn=list, **more),
    "ragged": lambda **more: DataLoader(
        Pairs(defer(warmpix.Transform())), 3, collate_fn=list, **more
    ),
    "ImageLoader": lambda engine, **more: ImageLoader(NUMBERED, engine, 3, ODD, **more),
}


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for member in value for tensor in tensors_in(member)]
    return [value] if torch.is_tensor(value) else []


@pytest.mark.parametrize("kind", LOADERS)
def test_every_tensor_is_aligned_and_has_memory_of_torchs(engine, kind):
    tensors = tensors_in(list(LOADERS[kind](engine=engine, seed=0, prefetch=4, on_error="skip")))
    assert len(tensors) >= 10
    for tensor in tensors:
        assert tensor.data_ptr() % (256 if tensor.is_cuda else 64) == 0
        assert tensor.untyped_storage().resizable()  # which memory from DLPack is not


def test_channels_last_is_kept(engine):
    for transform in LAST, [LAST, LAST]:
        for images, _ in DataLoader(Pairs(defer(transform)), 3, engine=engine, seed=0):
            for view in tensors_in(images):
                assert view.is_contiguous(memory_format=torch.channels_last)
                assert view.dtype == torch.bfloat16


def test_a_batch_that_is_dropped_lasts_until_the_next_is_asked_for(cpu):
    """Until then a prefetcher's stream may be reading it."""
    batches = iter(ImageLoader(NUMBERED, cpu, 7, ODD, prefetch=0))
    for _ in range(2):
        latest = weakref.ref(next(batches)[0])
        assert latest() is not None
    assert next(batches, None) is None
    assert latest() is None


def test_an_error_leaves_no_batch_to_the_garbage_collector(engine, monkeypatch):
    made, empty = [], outputs.SideStreams.empty

    def noted_empty(side, like):
        made.append(weakref.ref(tensor := empty(side, like)))
        return tensor

    monkeypatch.setattr(outputs.SideStreams, "empty", noted_empty)
    of_two_sizes = Pairs(defer(warmpix.Transform()), [FILES[0]] * 4 + list(FILES))
    gc.disable()
    try:
        with pytest.raises(warmpix.InvalidArgumentError, match="comes out as"):
            list(DataLoader(of_two_sizes, 3, engine=engine, seed=0))
        wait_until(lambda: made and all(tensor() is None for tensor in made))
    finally:
        gc.enable()


class TorchOnFakeCuda:
    """torch, whose CUDA tensors are on the host. It notes the stream of each allocation."""

    def __init__(self, allocator="native"):
        self.allocated_on, self._kept, self._thread = {}, [], threading.local()
        self.cuda = SimpleNamespace(ExternalStream=int, current_stream=self._now)
        self.cuda.set_stream = lambda stream: setattr(self._thread, "stream", stream)
        self.cuda.get_allocator_backend = lambda: allocator

    def __getattr__(self, name):
        return getattr(torch, name)

    def _now(self, device=None):
        return getattr(self._thread, "stream", "the model's")

    def empty_strided(self, *layout, dtype, device):
        tensor = torch.empty_strided(*layout, dtype=dtype)
        self.allocated_on[tensor.data_ptr()] = self._now()
        self._kept.append(tensor)  # so that each address is used once
        return tensor


def test_tensors_are_allocated_on_a_lasting_stream_and_recorded_for_the_models(cpu, monkeypatch):
    wanted = [images for images, _ in LOADERS["stacked"](engine=cpu)]
    cuda, model, recorded, waits = FakeCuda(), TorchOnFakeCuda(), {}, []
    cuda.install(monkeypatch)
    sys.modules["cupy.cuda"].runtime.streamWaitEvent = lambda stream, event: waits.append(stream)
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr(outputs, "torch", model)
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda self, s: recorded.update({self.data_ptr(): s})
    )
    with warmpix.Engine("cuda:2", "1MiB") as engine:
        got = [images for images, _ in LOADERS["stacked"](engine=engine, seed=0)]
    del engine
    assert_equal(got, wanted)
    assert [recorded[images.data_ptr()] for images in got] == ["the model's"] * len(got)
    (side,) = set(model.allocated_on.values())
    assert side in cuda.live
    assert cuda.opened == {2}
    assert 1 not in waits  # the default stream


def test_a_pluggable_allocator_gives_no_memory_of_the_side_streams(cpu, monkeypatch):
    """It ignores `record_stream`, and would reuse that while the model's reads are queued."""
    wanted = [images for images, _ in LOADERS["stacked"](engine=cpu)]
    model, waits = TorchOnFakeCuda("pluggable"), []
    model.cuda.current_stream = lambda device: SimpleNamespace(synchronize=lambda: waits.append(1))
    FakeCuda().install(monkeypatch)
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr(outputs, "torch", model)
    with warmpix.Engine("cuda:0", "1MiB") as engine:
        batches = iter(LOADERS["stacked"](engine=engine, seed=0))
        for number, expected in enumerate(wanted, 1):
            images = next(batches)[0]
            assert_equal(images, expected)
            assert images.data_ptr() not in model.allocated_on
            assert len(waits) == number
            images = weakref.ref(images)
            assert images() is not None  # for a prefetcher
        batches.close()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "allocator", ["backend:native", "backend:cudaMallocAsync", "expandable_segments:True"]
)
def test_batches_are_right_on_other_streams(allocator):
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": allocator}
    command = [sys.executable, "-m", "tests.torch.prefetchers"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.gpu
def test_a_loader_does_not_wait_for_the_models_stream(open_engine):
    loader = LOADERS["stacked"](engine=open_engine("cuda:0"), seed=0)
    for _ in range(2):  # misses and hits, after which torch has memory for an epoch
        wanted = [images.cpu() for images, _ in list(loader)]
    torch.cuda.synchronize()
    torch.cuda._sleep(4_000_000_000)
    (awake := torch.cuda.Event()).record()
    got = [images for images, _ in loader]
    assert not awake.query()
    assert_equal(got, wanted)
