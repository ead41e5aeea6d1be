"""Leases and copies in CuPy and torch, on their streams."""

import gc
import subprocess
import sys
from contextlib import closing

import pytest

import warmpix
from tests.support.images import assert_same, reference
from tests.support.rigs import open_rig
from tests.support.server import ROOT
from tests.test_hazards import SIZE, A, B, C

pytestmark = pytest.mark.gpu


class Cupy:
    def __init__(self):
        self.library = pytest.importorskip("cupy")
        self.stream = self.library.cuda.Stream(non_blocking=True)

    def scope(self):
        return self.stream

    def take(self, source, protocol):
        if protocol == "dlpack":
            return self.library.from_dlpack(source)
        return self.library.asarray(source)

    def clone(self, array):
        return array.copy()

    def to_host(self, array):
        return array.get()


class Torch:
    def __init__(self):
        self.library = pytest.importorskip("torch")
        self.stream = self.library.cuda.Stream()

    def scope(self):
        return self.library.cuda.stream(self.stream)

    def take(self, source, protocol):
        if protocol == "dlpack":
            return self.library.from_dlpack(source)
        return self.library.as_tensor(source, device="cuda")

    def clone(self, array):
        return array.clone()

    def to_host(self, array):
        return array.cpu().numpy()


@pytest.fixture(params=[Cupy, Torch])
def user(request):
    return request.param()


@pytest.fixture
def rig():
    with closing(open_rig("cuda:0", SIZE)) as opened:
        yield opened


PROTOCOLS = pytest.mark.parametrize("protocol", ["dlpack", "array interface"])


@PROTOCOLS
def test_a_consumer_waits_for_the_write(rig, user, protocol):
    with user.scope():
        user.clone(user.take(rig.engine.get(B), protocol))  # loads the library's kernels
    rig.finish()
    rig.stall(rig.pillow_stream, brief=True)
    with rig.engine.get(A, stream=rig.a) as lease, user.scope():
        clone = user.clone(user.take(lease, protocol))
    rig.finish()
    assert_same(user.to_host(clone), reference(A))


@PROTOCOLS
def test_a_consumers_queued_reads_are_not_overwritten(rig, user, protocol):
    with rig.engine.get(A, stream=rig.a) as lease, user.scope():
        array = user.take(lease, protocol)
        user.clone(array)
        rig.stall(rig.device.stream(user.stream))
        clone = user.clone(array)
    del array, lease
    assert rig.engine.add(B)[0].stored
    rig.finish()
    assert_same(user.to_host(clone), reference(A))


@PROTOCOLS
@pytest.mark.parametrize("method", ["get", "read"])
def test_a_tensor_outlives_eviction_removal_and_close(user, protocol, method):
    engine = warmpix.Engine("cuda:0", SIZE)
    if method == "get":
        with engine.get(A) as lease:
            array = user.take(lease, protocol)
        del lease
    else:
        array = user.take(engine.read(A)[0], protocol)
    engine.read([B, C])
    engine.clear()
    engine.read([B, C])
    engine.close()
    del engine
    gc.collect()
    with warmpix.Engine("cuda:0", SIZE) as successor:
        successor.read([B, C])
    assert_same(user.to_host(array), reference(A))


def test_a_lease_in_a_cycle_with_its_stream_and_its_closed_engine(user):
    stream = type(user)().stream
    with warmpix.Engine("cuda:0", SIZE) as engine:
        cycle = [stream, engine, engine.get(A, stream=stream), engine.read(B, stream=stream)]
        device = engine._runtime.device
    cycle.append(cycle)
    syncs = device.host_syncs
    del cycle, engine, stream
    gc.collect()
    assert device.host_syncs > syncs  # the blob was freed


def test_ways_to_name_a_stream(rig, user):
    handle = rig.device.stream(user.stream).ptr

    class Foreign:
        def __cuda_stream__(self):
            return 0, handle

    with user.scope():
        identities = {rig.device.stream(s).id for s in (None, user.stream, handle, Foreign())}
    assert len(identities) == 1
    assert rig.device.stream(None).id not in identities
    assert {rig.device.stream(s).id for s in (None, 0, 1, 2)} == {"default"}
    with pytest.raises(warmpix.InvalidArgumentError, match="not a stream"):
        rig.engine.get(A, stream="fast")


FAULT = """
import cupy, pytest, warmpix
from tests.support.images import jpeg
engine = warmpix.Engine("cuda:0", "1MiB")
engine.add(jpeg(0))
cupy.RawKernel('extern "C" __global__ void k() { __trap(); }', "k")((1,), (1,), ())
pytest.raises(RuntimeError, cupy.cuda.runtime.deviceSynchronize)
for call in (lambda: engine.add(jpeg(1)), lambda: engine.get(jpeg(0)), engine.close):
    pytest.raises(warmpix.DeviceFaultError, call)
assert engine.fault
"""


def test_a_real_fault_is_named_and_nothing_hangs():
    subprocess.run([sys.executable, "-c", FAULT], cwd=ROOT, check=True, timeout=60)
