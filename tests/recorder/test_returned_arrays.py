"""An array that a function returns is lazy only if its caller keeps it within known code."""

import zlib

import numpy as np
import pytest

from tests.support.recording import both_ways, opened, torch


def load(image):
    return np.array(image)


def passed_on(image):
    return load(image)[2:]


def to_torch():
    return torch.from_numpy(passed_on(opened()))


def to_c_code():
    return zlib.crc32(passed_on(opened()))


def through_map():
    return torch.from_numpy(next(map(load, [opened()])))


@pytest.mark.parametrize(("make", "on_host"), [(to_torch, 0), (to_c_code, 1), (through_map, 1)])
def test_where_it_goes(open_engine, make, on_host):
    assert both_ways(open_engine("cpu"), make)[1].on_host == on_host
