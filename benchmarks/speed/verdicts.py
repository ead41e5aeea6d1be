"""Turns the sides' figures into a row of the results."""

import operator
import statistics

from benchmarks.speed.process import AbsentError
from benchmarks.speed.rows import PEER_NAMES

_BOUNDS = {
    "least": ("ours", operator.ge),
    "most": ("ours", operator.le),
    "least_ratio": ("ratio", operator.ge),
    "most_ratio": ("ratio", operator.le),
}


def _figures(row, record):
    if record is None or record.error:
        return []
    return [figures[row.figure] for figures in record.rounds if row.figure in figures]


def _compare(row, our_record, peer_record):
    ours, peer = _figures(row, our_record), _figures(row, peer_record)
    ratios = [a / b for a, b in zip(ours, peer, strict=False)]
    pick = max if row.worst_round else statistics.median
    found = {"ours": pick(ours) if ours else None, "peer": pick(peer) if peer else None}
    if row.worst_round and ratios:
        return found | {"ratio": found["ours"] / found["peer"], "ratios": ratios}
    return found | {"ratio": statistics.median(ratios) if ratios else None, "ratios": ratios}


def _outcome(row, found, target, ours, peer):
    """One of `met`, `missed`, `no peer`, `skipped` and `failed`."""
    errors = [record.error for record in (ours, peer) if record and record.error]
    if not all(isinstance(error, AbsentError) for error in errors):
        return "failed"
    if ours.error:
        return "skipped"
    if found["ours"] is None:
        return "failed"
    if row.peer and found["ratio"] is None:
        return "no peer"
    within = all(_BOUNDS[name][1](found[_BOUNDS[name][0]], bound) for name, bound in target.items())
    return "met" if within and _kept_pace(ours) else "missed"


def _kept_pace(record):
    """A loader that gives less than it is asked for leaves more to others, and must not gain."""
    return statistics.median(figures.get("pace", 1) for figures in record.rounds) >= 0.95


def judge(row, records):
    ours, peer = records[row.ours], records.get(row.peer)
    found = _compare(row, ours, peer)
    target = {name: getattr(row, name) for name in _BOUNDS if getattr(row, name) is not None}
    sides = {
        side: records[side] for side in (row.ours, row.peer, *row.reference) if side in records
    }
    problems = [f"{side}: {record.error}" for side, record in sides.items() if record.error]
    if not ours.error and found["ours"] is None:
        problems.append(f"{row.ours}: gave no figure for {row.figure!r}")
    problems += [
        f"{side}: fell behind the pace"
        for side, record in sides.items()
        if record.rounds and not _kept_pace(record)
    ]
    return {
        "name": row.name,
        "title": row.title,
        "headline": row.headline,
        "unit": row.unit,
        "peer_name": row.peer and (row.peer_name or PEER_NAMES[row.peer.contender]),
        **found,
        "baseline": _compare(row, *map(records.get, row.reference)),
        "target": target,
        "outcome": _outcome(row, found, target, ours, peer),
        "problems": problems,
        "sides": {
            str(side): {"rounds": record.rounds, "notes": record.notes, "seconds": record.seconds}
            for side, record in sides.items()
        },
    }
