"""Metrics, logs, request ids and the OpenAPI description."""

import json
import subprocess
import sys

import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from tests.support.images import jpeg, unfinished
from tests.support.server import ROOT, Server, problem
from warmpix.service.app import create_app
from warmpix.service.logs import Formatter
from warmpix.service.stats import Stats
from warmpix.settings import ServiceSettings


def scrape(http):
    return {
        (sample.name.removeprefix("warmpix_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(http.get("/metrics").text)
        for sample in family.samples
    }


def test_metrics_follow_the_work(open_engine, kernel_device):
    with TestClient(create_app(open_engine(kernel_device, 20_000))) as http:
        before = scrape(http)
        for data in (jpeg(0), jpeg(0), jpeg(1), unfinished(2), b"junk"):
            http.post("/v1/decode", content=data)
        for number in range(3):
            http.get(f"/v1/images/{number}")
            http.request(f"VERB{number}", f"/nowhere/{number}")
        after = scrape(http)
    expected = {
        ("hits_total",): 1,
        ("evictions_total",): 1,
        ("used_bytes",): 2 * 64 * 48 * 3,
        ("fallbacks_total", "progressive"): 1,
        ("decodes_by_decoder_total", "cuda"): 2,
        ("batch_size_count",): 8,
        ("stage_seconds_count", "upload"): 5,
        ("stage_seconds_count", "decode"): 8,
        ("requests_total", "POST", "/v1/decode", "200"): 4,
        ("requests_total", "POST", "/v1/decode", "415"): 1,
        ("requests_total", "GET", "/v1/images/{key}", "404"): 3,
        ("requests_total", "other", "none", "404"): 3,
    }
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected
    assert after["up",] == 1


def test_every_statistic_is_described(open_engine, tmp_path):
    settings = ServiceSettings.load(share=str(tmp_path / "share"))
    with TestClient(create_app(open_engine("cpu"), settings)) as http:
        stats = http.get("/v1/stats").json()
    assert not Stats.model_validate(stats, strict=True).model_extra
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in Stats.model_fields if f"`{name}`" not in page] == []


def test_traceparent_is_in_the_requests_line(open_engine, caplog):
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    caplog.set_level("INFO", "warmpix.requests")
    with TestClient(create_app(open_engine("cpu"))) as http:
        for headers in ({"traceparent": trace}, {"traceparent": '"' * 5000}, {}):
            http.get("/v1/images", headers=headers)
    records = [record for record in caplog.records if record.name == "warmpix.requests"]
    lines = [json.loads(Formatter(as_json=True).format(record)) for record in records]
    assert [line.get("traceparent") for line in lines] == [trace, '"' * 128, None]


@pytest.mark.parametrize("form", ["json", "text"])
def test_each_request_has_an_id_and_one_line(form):
    with Server("--device", "cpu", "--log-format", form) as server:
        http, start = server.http, len(server.log)
        answers = [
            http.post("/v1/decode", content=jpeg(0), headers={"x-request-id": "mine-1"}),
            http.get("/v1/images/a%0Aforged%1B[2J", headers={"x-request-id": 'not "plain"'}),
            http.get("/nowhere"),
        ]
        http.get("/healthz")
        server.stop()
        *lines, last = server.log[start:].splitlines()
    assert "stopped" in last
    ids = [answer.headers["x-request-id"] for answer in answers]
    assert ids[0] == "mine-1"
    assert len({*ids, 'not "plain"'}) == 4
    assert [identity in line for identity, line in zip(ids, lines, strict=True)] == [True] * 3
    assert "\x1b" not in lines[1]
    if form == "json":
        first, second, _ = map(json.loads, lines)
        assert (first["status"], first["cache"], first["path"]) == (200, "MISS", "/v1/decode")
        assert (second["path"], second["code"]) == ("/v1/images/a\nforged\x1b[2J", "not_cached")


def test_an_unexpected_error_is_logged_and_not_shown(open_engine, monkeypatch, caplog):
    engine = open_engine("cpu")
    monkeypatch.setattr(engine, "keys", lambda: {}["a secret"])
    with TestClient(create_app(engine)) as http:
        response = http.get("/v1/images")
        assert http.get("/v1/stats").json()["requests_in_flight"] == 0
    assert "a secret" not in problem(response, 500, "internal_error")
    assert "a secret" in caplog.text
    assert response.headers["x-request-id"]


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_and_no_answer_outside_the_schema(tmp_path):
    pytest.importorskip("schemathesis")
    flags = ["--cache-size", "8MiB", "--max-output-size", "8MiB", "--max-pixels", 1 << 20]
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    checks += ",response_headers_conformance,response_schema_conformance"
    (tmp_path / "a.jpg").write_bytes(jpeg(0))
    with Server("--device", "cpu", "--root", tmp_path, *flags) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += ["--checks", checks, "--seed", "1", "--max-examples", "25"]
        command += ["--phases", "examples,coverage,fuzzing"]
        ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stdout + ended.stderr
        assert server.log.count('"message": "request"') > 300
        assert "Traceback" not in server.log
