"""What shards add in capacity, and replicas in requests per second.

python -m benchmarks.cluster FOLDER [DEVICE [REPLICAS,...]]
"""

import io
import math
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
from PIL import Image

from benchmarks import service
from benchmarks.common import fresh_batch
from benchmarks.http_load import Load
from tests.support.server import Cluster, Server

SHARDS, SHARD_BYTES, WORKING_SET = 4, 256 << 20, 3


def hit_rate(server, files):
    """Over two reshuffled passes, after one that fills the cache."""
    decoded = sum(3 * math.prod(Image.open(io.BytesIO(data)).size) for data in files)
    count = round(len(files) * WORKING_SET * SHARD_BYTES / decoded)
    images, rng = fresh_batch(files, count), random.Random(0)

    def hits(data):
        return server.http.post("/v1/decode?format=json", content=data).json()["cached"]

    with ThreadPoolExecutor(8) as threads:
        passes = [list(threads.map(hits, rng.sample(images, count))) for _ in range(3)]
    return sum(passes[1] + passes[2]) / (2 * count), count


def cpu_seconds(server):
    """Of the server and all of Ray."""
    parent = psutil.Process(server.process.pid)
    return sum(sum(p.cpu_times()[:2]) for p in (parent, *parent.children(recursive=True)))


def measure(name, server, load):
    server.http.delete("/v1/images")
    alone = service.measure(server, load.bodies, load, Load.alone)
    hits, seconds = server.stats()["hits"], cpu_seconds(server)
    rates = [service.measure(server, load.bodies, load, Load.rate)]
    cost = (cpu_seconds(server) - seconds) / (server.stats()["hits"] - hits)
    rates.append(service.measure(server, load.bodies, load._replace(fresh=True), Load.rate))
    print(
        f"{name}: {rates[0]:,.0f} hits/s, {rates[1]:,.0f} misses/s; "
        f"a hit takes {cost * 1e3:.2f} ms of CPU, and {alone:.1f} ms alone"
    )


def main(folder, device="cuda:0", replicas="1,2,4"):
    load = service.load_for(folder, warm_up=1, seconds=2)
    files = load.bodies
    flags = ["--device", device, "--cache-size", SHARD_BYTES]
    with Server(*flags, "--workers", 0) as server:
        print("one process: {:.1%} hits on {} images".format(*hit_rate(server, files)))
        measure("one process", server, load)
    counts = replicas.split(",")
    for count, ingress in [*((count, "direct") for count in counts), (counts[-1], "proxy")]:
        with Cluster(
            *flags, "--shards", SHARDS, "--replicas", count, "--ingress", ingress
        ) as server:
            if count == counts[0] and ingress == "direct":
                print(
                    "{} shards: {:.1%} hits on {} images".format(SHARDS, *hit_rate(server, files))
                )
            measure(f"{count} replicas, {ingress}", server, load)


if __name__ == "__main__":
    main(*sys.argv[1:])
