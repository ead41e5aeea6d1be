"""Starts real servers, and describes them over HTTP."""

import http.client
import tempfile
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.release.describe.answers import describe_answer, describe_answers
from tests.release.describe.routes import describe_routes
from tests.release.describe.shapes import shape_of
from tests.release.samples import MAX_PIXELS
from tests.support.images import jpeg
from tests.support.server import Cluster, Server

_SMALL = ("--device", "cpu", "--cache-size", "8MiB")


def _describe_metrics(server):
    return {
        family.name: {
            "type": family.type,
            "labels": sorted({label for sample in family.samples for label in sample.labels}),
        }
        for family in text_string_to_metric_families(server.http.get("/metrics").text)
        if not family.name.endswith("_created")  # the Prometheus library's own choice
    }


def describe():
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--root", folder, "--share", f"{folder}/share", "--max-pixels", MAX_PIXELS]
        with Server(*_SMALL, *flags) as server:
            named = server.http.get("/healthz", headers={"X-Request-Id": "mine"})
            return {
                "routes": describe_routes(server.http.get("/openapi.json").json()),
                "answers": describe_answers(server.http, Path(folder)),
                "a given request id": named.headers.get("x-request-id"),
                "metrics": _describe_metrics(server),
            }


def describe_refusals():
    """Of a server that wants a key, and has room for one request."""
    flags, key = ["--max-requests-in-flight", 1, "--stall-timeout", 3], "Bearer a-key"
    with Server(*_SMALL, *flags, env={"WARMPIX_API_KEY": "a-key"}) as server:
        paths = ("/", "/healthz", "/readyz", "/metrics", "/v1/stats", "/v1/images")
        described = {
            "statuses without the key": {p: server.http.get(p).status_code for p in paths},
            "unauthorized": describe_answer(server.http.get("/v1/images")),
        }
        server.http.headers["Authorization"] = key
        server.await_stats(requests_in_flight=0)
        slow = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
        slow.request("POST", "/v1/decode", b"\xff", {"Authorization": key, "Content-Length": "99"})
        server.await_stats(requests_in_flight=1)
        described["overloaded"] = describe_answer(server.http.get("/v1/images"))
        with slow.getresponse() as late:
            stalled = httpx.Response(late.status, headers=late.getheaders(), content=late.read())
        slow.close()
        return described | {"stalled": describe_answer(stalled)}


def describe_cluster():
    with Cluster(*_SMALL, "--shards", 1, "--replicas", 1) as cluster:
        cluster.await_stats(shards_up=1)
        decoded = describe_answer(cluster.http.post("/v1/decode", content=jpeg(0)))
        deadline = time.monotonic() + 30  # a replica's series may be some seconds old
        while "warmpix_requests_total{" not in cluster.http.get("/metrics").text:
            assert time.monotonic() < deadline, "no request was counted"
            time.sleep(0.1)
        return {
            "POST /v1/decode": decoded,
            "statistics": shape_of(cluster.stats()),
            "metrics": _describe_metrics(cluster),
        }
