"""What shards add in capacity, and replicas in requests per second.

python -m benchmarks.cluster FOLDER [DEVICE [REPLICAS,...]]
"""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks import service
from benchmarks.common import fresh_batch, median_seconds, typical_of
from tests.support.server import Cluster, Server

SHARDS, SHARD_BYTES, WORKING_SET = 4, 256 << 20, 3


def hit_rate(server, files):
    """Over two reshuffled passes, after one that fills the cache."""
    count = round(len(files) * WORKING_SET * SHARD_BYTES / sum(size for _, size in files))
    images, rng = fresh_batch([data for data, _ in files], count), random.Random(0)

    def hits(data):
        return server.http.post("/v1/decode?format=json", content=data).json()["cached"]

    with ThreadPoolExecutor(8) as threads:
        passes = [list(threads.map(hits, rng.sample(images, count))) for _ in range(3)]
    return sum(passes[1] + passes[2]) / (2 * count), count


def cpu_seconds(server):
    """Of the server and all of Ray."""
    parent = psutil.Process(server.process.pid)
    return sum(sum(p.cpu_times()[:2]) for p in (parent, *parent.children(recursive=True)))


def measure(name, server, files):
    server.http.delete("/v1/images")
    service.warm(server, files)
    typical = typical_of([data for data, _ in files])
    alone = median_seconds(lambda: server.http.post("/v1/decode", content=typical))
    hits, seconds = server.stats()["hits"], cpu_seconds(server)
    rates = [service.rate(server.port, files, fresh=False, warm_up=1, seconds=2)]
    cost = (cpu_seconds(server) - seconds) / (server.stats()["hits"] - hits)
    rates.append(service.rate(server.port, files, fresh=True, warm_up=1, seconds=2))
    print(
        f"{name}: {rates[0]:,.0f} hits/s, {rates[1]:,.0f} misses/s; "
        f"a hit takes {cost * 1e3:.2f} ms of CPU, and {alone * 1e3:.1f} ms alone"
    )


def main(folder, device="cuda:0", replicas="1,2,4"):
    files = service.with_reply_sizes(folder)
    flags = ["--device", device, "--cache-size", SHARD_BYTES]
    with Server(*flags) as server:
        print("one process: {:.1%} hits on {} images".format(*hit_rate(server, files)))
        measure("one process", server, files)
    counts = replicas.split(",")
    for count, ingress in [*((count, "direct") for count in counts), (counts[-1], "proxy")]:
        with Cluster(
            *flags, "--shards", SHARDS, "--replicas", count, "--ingress", ingress
        ) as server:
            if count == counts[0] and ingress == "direct":
                print(
                    "{} shards: {:.1%} hits on {} images".format(SHARDS, *hit_rate(server, files))
                )
            measure(f"{count} replicas, {ingress}", server, files)


if __name__ == "__main__":
    main(*sys.argv[1:])
