"""Hit rates by policy, and occupancy under churn: python -m benchmarks.cache

Needs no GPU: this is all host bookkeeping.
"""

import numpy as np

from benchmarks.replay import Replay, epochs, mixed_sizes, zipf

POLICIES = ("lru", "s3fifo", "threshold", "largest")


def traces(rng, fitting):
    """By name: accesses, for a cache that holds about `fitting` images."""
    popular = zipf(rng, 10 * fitting, 40 * fitting)
    scanned = list(popular)
    for number in range(1, 8):
        first = (10 + 2 * number) * fitting
        at = number * 7 * fitting
        scanned[at:at] = range(first, first + 2 * fitting)
    lots = [range(n * fitting // 2, (n + 1) * fitting // 2) for n in range(40)]
    return {
        "popular keys (Zipf 0.9, 10x the cache)": popular,
        "the same, with scans of 2x the cache": scanned,
        "reshuffled epochs, 2x the cache": epochs(rng, 2 * fitting, 20),
        "upload half the cache, read it once, repeat": [k for lot in lots for k in [*lot, *lot]],
    }


def hit_rates(fitting=2000):
    rng = np.random.default_rng(0)
    sizes = mixed_sizes(rng, 30 * fitting, giants=0)
    capacity = sum(sizes[: 2 * fitting]) // 2
    for name, trace in traces(rng, fitting).items():
        rates = [f"{p} {Replay(p, capacity).hit_rate(trace, sizes):.1%}" for p in POLICIES]
        print(f"{name}: {', '.join(rates)}")


def occupancy():
    for policy in POLICIES[:2]:
        for batch in (1, 64):
            rng = np.random.default_rng(1)
            sizes, trace = mixed_sizes(rng, 50_000), zipf(rng, 50_000, 200_000, 0.7)
            replay, seen = Replay(policy, 4 << 30), []
            for at in range(0, len(trace), batch):
                replay.access(trace[at : at + batch], sizes)
                if at > 50_000 and at % 128 == 0:
                    seen.append(replay.occupancy())
            print(f"{policy}, batch {batch}: mean {np.mean(seen):.1%}, lowest {min(seen):.1%} live")


if __name__ == "__main__":
    hit_rates()
    occupancy()
