"""Scouts only save rounds, which pixels cannot show. So these tests read and forge their notes."""

import ctypes

import numpy as np
import pytest

from tests.decoder.test_kernels import check
from tests.support.images import jpeg
from warmpix.decoder.jpeg import layout
from warmpix.decoder.jpeg.launches import _SHORT_RUN_BYTES

SLOTS = 16
KNOWN = 1 << 31


def watch_notes(engine, data, use):
    """Calls `use` with the notes on the one scan of `data`, a row for each run."""
    header = data.rindex(b"\xff\xda") + 2
    begin, end = header + int.from_bytes(data[header : header + 2]), len(data) - 2
    runs = -(-end // _SHORT_RUN_BYTES) - begin // _SHORT_RUN_BYTES
    assert runs > 2 * layout.TILE_RUNS
    kernels = engine._runtime.codec.kernels
    scout = kernels["scout_runs"]

    def watched(stream, blocks, *args, shared):
        scout(stream, blocks, *args, shared=shared)
        use(np.ctypeslib.as_array((ctypes.c_uint32 * SLOTS * runs).from_address(args[-1])))

    kernels["scout_runs"] = watched


@pytest.mark.parametrize("restart", [0, 5])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:0"])
def test_the_notes_hold_the_chain_from_the_scans_start(open_engine, subsampling, restart):
    engine, notes = open_engine("emulated"), []
    data = jpeg(0, 500, 375, subsampling=subsampling, restart_marker_blocks=restart)
    watch_notes(engine, data, lambda found: notes.extend(found.tolist()))
    check(engine, [data])
    assert notes
    state = gaps = 0
    for row in notes:
        assert all(fact & KNOWN and not fact & 0x8000 for fact in row), "a slot is unwritten"
        exits = {fact >> 16 & 0x7FFF: fact & 0x7FFF for fact in row}
        gaps += state not in exits
        state = exits.get(state, row[0] & 0x7FFF)
    assert gaps <= len(notes) // 100


@pytest.mark.parametrize("share", [0.02, 1])
def test_false_notes_change_no_pixel(open_engine, share):
    engine, rng, forged = open_engine("emulated"), np.random.default_rng(0), []
    data = jpeg(1, 500, 375)

    def forge(notes):
        chosen = rng.random(notes.shape) < share
        notes[chosen] = notes[chosen] & 0xFFFF0000 | rng.integers(1 << 11, size=chosen.sum())
        forged.append(chosen.sum())

    watch_notes(engine, data, forge)
    check(engine, [data])
    assert sum(forged) > 100
