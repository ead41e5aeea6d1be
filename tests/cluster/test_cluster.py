"""`warmpix cluster` on a real local Ray. The service's and the client's tests also run on one."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import warmpix
from tests.conftest import GPU
from tests.support.images import assert_same, jpeg, reference, unfinished
from tests.support.pipeline import expected_batch
from tests.support.server import ROOT, Cluster, await_stats, pixels, problem
from warmpix import Key, RandomBoxes, Transform
from warmpix.cli import main
from warmpix.cluster.command import _with_port
from warmpix.cluster.config import ClusterConfig
from warmpix.cluster.placement import ranking
from warmpix.service.server.sockets import bind_port

KEY = "a-secret-for-this-test"
FILES = [jpeg(seed, 40 + seed, 50) for seed in range(48)]
KEYS = [Key.of(data) for data in FILES]
PIXELS = [reference(data) for data in FILES]


def owned_by(shard, count=3):
    return [key for key in KEYS if ranking(key, count)[0] == shard]


@pytest.mark.parametrize("count", [1, 3, 8, 63])
def test_a_new_shard_takes_its_share_and_nothing_else_moves(count):
    keys = [Key.of(number.to_bytes(4)) for number in range(8000)]
    before, after = ([ranking(key, n)[0] for key in keys] for n in (count, count + 1))
    assert {new for old, new in zip(before, after, strict=True) if new != old} == {count}
    shares = Counter(after)
    assert all(shares[n] == pytest.approx(8000 / (count + 1), rel=0.3) for n in range(count + 1))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--shards", "0"], "shards='0'"),
        (["--share", "x"], "share is for one process"),
        (["--detach"], "--detach needs --address"),
        (["--address", "local"], "leave address out"),
        (["--address", "auto", "--device", "cuda:1"], "Ray picks the GPUs"),
        (["--stop"], "--stop needs --address"),
    ],
)
def test_bad_flags(flags, words, capsys):
    assert main(["cluster", *flags]) == 1
    assert words in capsys.readouterr().err


def test_a_chosen_port_is_kept_for_the_replicas():
    with _with_port(ClusterConfig.load(device="cpu", port=0)) as config:
        address = config.service.host, config.service.port
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(address)
        with bind_port(*address, shared=True) as one, bind_port(*address, shared=True) as two:
            one.listen()
            two.listen()


@pytest.fixture(scope="module", params=["cpu", GPU])
def running(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    flags = ["--cache-size", "8MiB", "--root", root, "--shard-timeout", 4]
    flags += ["--max-pixels-in-flight", 20_000_000]  # so that a ticket which leaks would show
    with Cluster("--device", request.param, *flags, env={"WARMPIX_API_KEY": KEY}) as cluster:
        assert cluster.http.get("/v1/stats").status_code == 401
        cluster.http.headers["authorization"], cluster.root = f"Bearer {KEY}", root
        yield cluster
        assert KEY not in cluster.log
        assert cluster.stop() == 0


def await_all_shards(cluster):
    """Each replica finds out for itself, so ask on many connections."""
    deadline, agreeing = time.monotonic() + 90, 0
    while agreeing < 16:
        stats = cluster.http.get("/v1/stats", headers={"connection": "close"}).json()
        agreeing = agreeing + 1 if stats["shards_up"] == 3 else 0
        assert time.monotonic() < deadline, cluster.log[-2000:]


@pytest.fixture
def cluster(running):
    await_all_shards(running)
    running.http.delete("/v1/images")
    return running


@pytest.fixture
def client(cluster):
    with warmpix.Client(cluster.url, api_key=KEY) as opened:
        yield opened


def post_afresh(cluster, data):
    """On a connection of its own, as curl would."""
    return cluster.http.post("/v1/decode", content=data, headers={"connection": "close"})


def test_each_key_has_one_owner_and_hits_on_any_replica(cluster, client):
    for expected in ("MISS", "HIT"):
        answers = [post_afresh(cluster, data) for data in FILES]
        assert {answer.headers["x-cache"] for answer in answers} == {expected}
    assert len({answer.headers["x-request-id"].partition("-")[0] for answer in answers}) == 2
    stats = cluster.stats()
    assert [shard["entries"] for shard in stats["shards"]] == [len(owned_by(n)) for n in range(3)]
    assert (stats["entries"], stats["capacity_bytes"]) == (len(FILES), 3 * 8 << 20)
    assert sorted(client.keys()) == sorted(KEYS)


def test_batches_are_put_together_in_order(client):
    spec = Transform(resize=(20, 24), dtype="float16", layout="NCHW")
    boxes, flips = RandomBoxes(range(len(FILES))), [n % 3 == 0 for n in range(len(FILES))]
    drawn = boxes.draw([image.shape[:2] for image in PIXELS]).tolist()
    client.add(FILES[::2])
    for given in (boxes, drawn):
        batch = client.batch(FILES, spec, boxes=given, flips=flips)
        assert_same(batch.numpy(), expected_batch(FILES, spec, drawn, flips))
    batch = client.batch([b"junk", *FILES[:9], Key("0" * 64), *FILES[9:]], spec, on_error="skip")
    assert {n: error.code for n, error in batch.errors.items()} == {
        0: "not_an_image",
        10: "not_cached",
    }
    assert_same(batch.numpy(), expected_batch(FILES, spec))
    with pytest.raises(warmpix.InvalidArgumentError, match="give the Transform a crop"):
        client.batch([owned_by(0)[0], owned_by(1)[0]])
    with pytest.raises(warmpix.InvalidArgumentError, match="source 3 comes out"):
        client.batch([*[owned_by(0)[0]] * 2, *owned_by(1)[:2]])
    for huge in (Transform(resize=(6000, 6000)), Transform(resize=6000)):
        with pytest.raises(warmpix.TooLargeError, match="max_output_size"):
            client.batch([owned_by(n)[0] for n in range(3)] * 20, huge)


def test_a_slow_image_does_not_hold_up_its_shards_hits(cluster):
    slow = unfinished(0, 3000, 2000, quality=98)
    quick = FILES[KEYS.index(owned_by(ranking(Key.of(slow), 3)[0])[0])]
    with ThreadPoolExecutor(1) as thread:
        waiting, served = thread.submit(cluster.http.post, "/v1/decode", content=slow), 0
        while not waiting.done():
            served += post_afresh(cluster, quick).is_success
    assert_same(pixels(waiting.result()), reference(slow))
    assert served > 1
    assert all(post_afresh(cluster, slow).is_success for _ in range(5))


def test_paths_go_to_their_owners(cluster):
    for number, data in enumerate(FILES[:9]):
        (cluster.root / f"{number}.jpg").write_bytes(data)
    paths = [*(f"{number}.jpg" for number in range(9)), "absent.jpg", "../outside.jpg"]
    for cached in (False, True, True):
        images = cluster.http.post("/v1/images", json={"paths": paths}).json()["images"]
        assert [(i["key"], i["cached"]) for i in images[:9]] == [(k, cached) for k in KEYS[:9]]
        assert [i["error"]["code"] for i in images[9:]] == ["unreadable_path", "forbidden_path"]
    assert {post_afresh(cluster, data).headers["x-cache"] for data in FILES[:9]} == {"HIT"}


def test_one_scrape_covers_every_shard_and_replica(cluster, client):
    client.add(FILES)
    deadline, replicas = time.monotonic() + 30, set()
    while len(replicas) < 2:
        assert time.monotonic() < deadline
        families = text_string_to_metric_families(cluster.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        replicas = {s.labels["replica"] for s in samples if s.name == "warmpix_requests_in_flight"}
    entries = {s.labels["shard"]: s.value for s in samples if s.name == "warmpix_entries"}
    assert entries == {str(n): len(owned_by(n)) for n in range(3)}
    assert len({(s.name, *sorted(s.labels.items())) for s in samples}) == len(samples)


def test_everything_listens_on_loopback(cluster):
    parent = psutil.Process(cluster.process.pid)
    family = [parent, *parent.children(recursive=True)]
    sockets = [s for process in family for s in process.net_connections()]
    assert len(sockets) > 10
    assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} <= {"127.0.0.1", "::1"}


def test_a_shard_killed_under_load_costs_only_its_entries(cluster, client):
    client.add(FILES)
    victim, over = cluster.stats()["shards"][1]["pid"], threading.Event()
    files = [jpeg(seed, 120, 90) for seed in range(100, 124)]
    spec = Transform(crop=16)
    expected, rows = list(map(reference, files)), expected_batch(files, spec)

    def load(number):
        turns = 0
        while not over.is_set():
            pick, turns = (number + turns) % len(files), turns + 1
            if number % 3:
                assert_same(pixels(post_afresh(cluster, files[pick])), expected[pick])
            else:
                assert_same(client.batch(files, spec).numpy(), rows)
        return turns

    with ThreadPoolExecutor(6) as threads:
        turns = threads.map(load, range(6))
        try:
            time.sleep(1)
            os.kill(victim, signal.SIGKILL)
            problem(cluster.http.get(f"/v1/images/{owned_by(1)[0]}"), 404, "not_cached")
            assert cluster.http.get("/readyz").status_code == 200
            await_all_shards(cluster)
            time.sleep(1)
        finally:
            over.set()
        assert min(turns) > 3
    assert cluster.stats()["shards"][1]["pid"] != victim
    assert client.missing(KEYS) == owned_by(1)
    assert [
        key for key, r in zip(KEYS, client.add(FILES), strict=True) if not r.cached
    ] == owned_by(1)
    assert client.missing(KEYS) == []


def test_two_shards_lost_at_once(cluster):
    for shard in cluster.stats()["shards"][:2]:
        os.kill(shard["pid"], signal.SIGKILL)
    pick = next(n for n, key in enumerate(KEYS) if ranking(key, 3)[-1] == 2)
    assert_same(pixels(post_afresh(cluster, FILES[pick])), PIXELS[pick])


def test_a_frozen_shard_is_gone_around(cluster):
    key = owned_by(2)[0]
    data, victim = FILES[KEYS.index(key)], cluster.stats()["shards"][2]["pid"]
    os.kill(victim, signal.SIGSTOP)
    try:
        for expected in ("MISS", "HIT"):
            answer = cluster.http.post("/v1/decode", content=data)
            assert (answer.headers["x-cache"], pixels(answer).shape) == (
                expected,
                reference(data).shape,
            )
        assert [shard["up"] for shard in cluster.stats()["shards"]] == [True, True, False]
    finally:
        os.kill(victim, signal.SIGCONT)
    await_all_shards(cluster)
    cluster.http.delete(f"/v1/images/{key}")
    assert cluster.stats()["entries"] == 0  # also the stand-in's copy


BARE_RAY = """
import sys
from warmpix.cluster import embedded, config
embedded.start(config.ClusterConfig.load(device="cpu"))
import ray
print(ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.read()
"""


def test_joining_a_cluster_growing_it_and_deploying_the_manifest(tmp_path):
    """Here requests go through Ray Serve's proxy."""
    pytest.importorskip("ray")
    import yaml

    env = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with bind_port("127.0.0.1", 0) as probe, bind_port("127.0.0.1", 0) as other:
        port, direct = probe.getsockname()[1], other.getsockname()[1]
    url, pipes = f"http://127.0.0.1:{port}", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    def run(*arguments):
        subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, env=env, check=True)

    with (
        subprocess.Popen(
            [sys.executable, "-c", BARE_RAY], cwd=ROOT, env=env, text=True, **pipes
        ) as ray,
        warmpix.Client(url) as client,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as http,
    ):
        address = ray.stdout.readline().strip()
        command = ["-m", "warmpix", "cluster", "--address", address, "--port", port]
        flags = ["--device", "cpu", "--cache-size", "8MiB", "--replicas", 1, "--detach"]
        run(*command, *flags, "--shards", 2)
        for expected in ("MISS", "HIT"):
            answer = http.post("/v1/decode", content=FILES[0])
            assert answer.headers["x-cache"] == expected
            assert_same(pixels(answer), PIXELS[0])
        problem(http.post("/v1/decode", content=b"junk"), 415, "not_an_image")
        client.add(FILES)

        with pytest.raises(subprocess.CalledProcessError):
            run(*command, *flags, "--shards", 2, "--decoder", "cuda")
        assert client.missing(KEYS) == []

        run(*command, *flags, "--shards", 3)
        await_stats(http, shards_up=3)
        assert client.missing(KEYS) == owned_by(2)

        manifest, _ = yaml.safe_load_all((ROOT / "deploy/rayservice.yaml").read_text())
        config = yaml.safe_load(manifest["spec"]["serveConfigV2"])
        config["http_options"] = {"host": "127.0.0.1", "port": port}
        config["applications"][0]["args"] |= {"device": "cpu", "cache_size": "8MiB", "replicas": 1}
        config["applications"][0]["args"] |= {"host": "127.0.0.1", "port": direct}
        del config["applications"][0]["args"]["replica_cpus"]  # this Ray offers none
        (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
        serve = "from ray.serve.scripts import cli; cli()"
        run("-c", serve, "run", "--address", address, "--non-blocking", tmp_path / "serve.yaml")
        await_stats(http, shards_up=4)
        kept = [key for key in KEYS if ranking(key, 4)[0] < 2]
        assert sorted(client.keys()) == sorted(kept)
        assert http.get(f"http://127.0.0.1:{direct}/v1/images/{kept[0]}").status_code == 200

        run(*command, "--stop")
        assert http.get("/healthz").status_code == 404
        run(
            "-c",
            f"import ray; ray.init({address!r}); assert len(ray.util.list_named_actors(True)) == 2",
        )
