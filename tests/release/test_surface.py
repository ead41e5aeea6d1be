"""Today's public surface only adds to the release's."""

import importlib.util

import pytest

from tests.release import snapshot
from tests.release.compare import breaks
from tests.release.describe import NEEDS, PARTS, describe
from tests.release.environment import only_settings
from tests.support.images import unfinished
from tests.support.server import Server

RELEASED = snapshot.load()["surface"]


@pytest.mark.filterwarnings("ignore:Using extra keyword arguments on `Field`")  # in Ray
@pytest.mark.parametrize("part", sorted({*PARTS, *RELEASED}))
def test_only_adds_to_the_release(part):
    if part in NEEDS and importlib.util.find_spec(NEEDS[part]) is None:
        pytest.skip(f"{NEEDS[part]} is not installed")
    found = list(breaks(RELEASED[part], describe(part), part))
    assert not found, "\n".join(found)


@pytest.mark.gpu
def test_what_only_a_gpu_reports():
    with only_settings(), Server("--device", "cuda:0", "--cache-size", "8MiB") as server:
        server.http.post("/v1/decode", content=unfinished(0))
        metrics = server.http.get("/metrics").text
        assert isinstance(server.stats()["scratch_peak_bytes"], int)
        assert "\nwarmpix_scratch_peak_bytes " in metrics
        assert 'warmpix_fallbacks_total{reason="progressive"} 1' in metrics
