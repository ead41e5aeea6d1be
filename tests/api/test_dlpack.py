"""DLPack's `copy` and `dl_device`."""

import gc

import numpy as np
import pytest

from tests.support.images import assert_same, jpeg, reference

DATA = jpeg(0)


def results_of(engine):
    return [engine.get(DATA), engine.read(DATA)[0], engine.batch(DATA)]


def test_a_copy_is_the_consumers_own(engine, device):
    xp = pytest.importorskip("cupy") if device == "cuda:0" else np
    for result in results_of(engine):
        copy = xp.from_dlpack(result, copy=True)
        assert_same(getattr(xp, "asnumpy", np.array)(copy).squeeze(), reference(DATA))
        copy[...] = 0
        assert_same(result.numpy().squeeze(), reference(DATA))


def test_a_copy_does_not_hold_the_lease(engine):
    with engine.get(DATA) as lease:
        capsule = lease.__dlpack__(copy=True)
    assert engine.stats()["leased_entries"] == 0
    del capsule
    gc.collect()
    assert engine.stats()["scratch_used_bytes"] == 0


def test_any_result_can_be_had_on_the_cpu(engine):
    for result in results_of(engine):
        assert_same(np.from_dlpack(result, device="cpu").squeeze(), reference(DATA))
        with pytest.raises(BufferError, match="can be copied to the CPU"):
            result.__dlpack__(dl_device=(2, 99))


@pytest.mark.gpu
def test_no_copy_is_made_where_it_is_forbidden(open_engine):
    with pytest.raises(BufferError):
        np.from_dlpack(open_engine("cuda:0").get(DATA), device="cpu", copy=False)
