"""WARMPIX_API_KEY, and what guards a service without one."""

import itertools

import pytest
from fastapi.testclient import TestClient
from openapi_spec_validator import validate

import warmpix
from tests.support.images import jpeg
from tests.support.server import Cluster, Server, problem
from warmpix.cli import main
from warmpix.service.app import create_app
from warmpix.service.server.run import announce
from warmpix.settings import ServiceSettings

KEY, READ_KEY = "a-secret-for-this-test", "another-for-reading"
SHARED_WITH = "access-control-allow-origin"


def test_every_route_but_the_probes_needs_the_key(monkeypatch):
    with Server("--device", "cpu", env={"WARMPIX_API_KEY": KEY}) as server:
        schema = server.http.get("/openapi.json", headers={"authorization": f"bearer {KEY}"}).json()
        validate(schema)
        routes = [(m, path) for path, methods in schema["paths"].items() for m in methods]
        for given in ("", KEY, f"Basic {KEY}", f"Bearer {KEY[:-1]}", f"Bearer {KEY}x", "Bearer é"):
            for method, path in [*routes, ("get", "/openapi.json")]:
                response = server.http.request(
                    method, path, headers={"authorization": given.encode()}
                )
                assert response.status_code == (200 if path in ("/healthz", "/readyz") else 401)
        assert response.headers["www-authenticate"] == "Bearer"
        with pytest.raises(warmpix.UnauthorizedError):
            warmpix.Client(server.url).add(jpeg(0))
        with pytest.raises(warmpix.UnauthorizedError):
            warmpix.Client(server.url).info("0" * 64)
        assert warmpix.Client(server.url, api_key=KEY).add(jpeg(0))[0].stored
        monkeypatch.setenv("WARMPIX_API_KEY", KEY)
        assert warmpix.Client(server.url).add(jpeg(0))[0].cached
        elsewhere = {"host": "example.com", "origin": "https://example.org"}
        signed = elsewhere | {"authorization": f"Bearer {KEY}"}
        assert server.http.get("/v1/stats", headers=signed).status_code == 200
        assert KEY not in server.log


def test_the_key_is_shown_nowhere(monkeypatch, capsys):
    monkeypatch.setenv("WARMPIX_API_KEY", f"{KEY}\n")
    assert KEY not in repr(ServiceSettings.load())
    monkeypatch.setenv("WARMPIX_API_KEY", f"{KEY} é")
    with pytest.raises(warmpix.InvalidArgumentError) as raised:
        warmpix.Client()
    assert main(["serve"]) == 1
    said = capsys.readouterr().err
    assert "WARMPIX_API_KEY" in said
    assert KEY not in said + str(raised.value)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_read_key_reads_and_changes_nothing(tmp_path_factory, workers):
    root, data = tmp_path_factory.mktemp("r"), jpeg(0)
    (root / "a.jpg").write_bytes(data)
    flags = "--device", "cpu", "--workers", workers, "--root", root, "--share", root / "share"
    with (
        Server(*flags, env={"WARMPIX_API_KEY": KEY, "WARMPIX_READ_KEY": READ_KEY}) as server,
        warmpix.Client(server.url, api_key=KEY) as owner,
        warmpix.Client(server.url, api_key=READ_KEY, share=True) as reader,
    ):
        pinned, loose = (result.key for result in reader.add([data, jpeg(1)]))
        owner.pin(pinned)
        assert reader.batch([pinned, jpeg(2)]).shape == (2, 48, 64, 3)
        for call in (reader.pin, reader.unpin, reader.remove, lambda key: reader.clear()):
            with pytest.raises(warmpix.ReadOnlyError, match="needs its WARMPIX_API_KEY"):
                call(pinned)
        server.http.headers["authorization"] = f"Bearer {READ_KEY}"
        for path, methods in server.http.get("/openapi.json").json()["paths"].items():
            for method, key in itertools.product(methods, (pinned, loose)):
                body = {"content": data} if "decode" in path else {"json": {"keys": [key]}}
                answer = server.http.request(method, path.format(key=key, path="a.jpg"), **body)
                assert answer.status_code == (403 if method in ("put", "delete") else 200), path
        assert [owner.info(key).pinned for key in (pinned, loose)] == [True, False]
        assert owner.remove(loose)
        assert READ_KEY not in server.log


def test_a_read_key_alone_closes_the_service(open_engine):
    app = create_app(open_engine("cpu"), ServiceSettings.load(read_key=READ_KEY))
    with TestClient(app) as http:
        for given in ("", "Bearer", f"Bearer {KEY}"):
            assert statuses(http, authorization=given) == {401}
            assert http.delete("/v1/images", headers={"authorization": given}).status_code == 401
        http.headers["authorization"] = f"Bearer {READ_KEY}"
        assert statuses(http) == {200}
        problem(http.delete("/v1/images"), 403, "read_only")


@pytest.mark.parametrize(("given", "words"), [(f"{KEY}\n", "differ"), (f"{KEY} é", "ASCII")])
def test_a_bad_read_key_is_refused_unseen(monkeypatch, given, words):
    monkeypatch.setenv("WARMPIX_READ_KEY", given)
    with pytest.raises(warmpix.InvalidArgumentError, match=f"WARMPIX_READ_KEY.*{words}") as raised:
        ServiceSettings.load(api_key=KEY)
    assert KEY not in str(raised.value)


def test_a_listed_site_may_ask_for_leave_to_send_the_key(open_engine):
    settings = ServiceSettings.load(api_key=KEY, allowed_hosts="a.example")
    asking = {"access-control-request-method": "POST"}
    asking["access-control-request-headers"] = "authorization"
    with TestClient(create_app(open_engine("cpu"), settings).state.with_shortcut) as http:
        for origin, is_listed in {"https://a.example": True, "https://b.example": False}.items():
            http.headers["origin"] = origin
            leave, refusal = http.options("/v1/decode", headers=asking), http.post("/v1/decode")
            assert (leave.is_success, refusal.status_code) == (is_listed, 401)
            for answer in (leave, refusal):
                assert (answer.headers.get(SHARED_WITH) == origin) == is_listed


@pytest.fixture(scope="module")
def keyless():
    allowed = "Photos.example, https://*.lab.example/ localhost:3000"
    with Server("--device", "cpu", "--allowed-hosts", allowed) as server:
        yield server


def statuses(http, **headers):
    """Of the busiest route, which takes a path of its own, and of another."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return {
        http.post("/v1/decode", content=jpeg(0), headers=headers).status_code,
        http.get("/v1/images", headers=headers).status_code,
    }


@pytest.mark.parametrize(
    "origin",
    [
        *("https://other.example", "null", "http://127.0.0.1:1", "http://localhost:3001"),
        *("https://photos.example.other.example", "https://notphotos.example"),
    ],
)
def test_another_sites_page_is_refused(keyless, origin):
    key = keyless.http.post("/v1/decode", content=jpeg(1)).headers["x-image-key"]
    assert statuses(keyless.http, origin=origin, sec_fetch_site="cross-site") == {403}
    refused = keyless.http.delete("/v1/images", headers={"origin": origin})
    assert "allowed_hosts" in problem(refused, 403, "forbidden_origin")
    assert SHARED_WITH not in refused.headers
    assert keyless.http.head(f"/v1/images/{key}").status_code == 200


@pytest.mark.parametrize("host", ["other.example", "localhost.other.example:80", "127.0.0.1.x"])
def test_a_name_that_was_pointed_at_loopback_is_refused(keyless, host):
    same_site = {"origin": f"http://{host}", "sec_fetch_site": "same-origin"}
    assert statuses(keyless.http, host=host) == statuses(keyless.http, host=host, **same_site)
    assert host in problem(keyless.http.get("/", headers={"host": host}), 403, "forbidden_origin")
    assert statuses(keyless.http, host=host) == {403}
    for probe in ("/healthz", "/readyz"):
        assert keyless.http.get(probe, headers={"host": host}).status_code == 200


def test_own_and_listed_names_pass(keyless):
    http = keyless.http
    for host in ("LocalHost:9", "localhost.", "a.localhost", "[::1]:8000", "photos.example:8443"):
        assert statuses(http, host=host) == statuses(http, host=host, origin=f"http://{host}")
        assert statuses(http, host=host) == {200}
    for origin in (keyless.url, "https://a.lab.example", "http://localhost:3000"):
        assert statuses(http, origin=origin) == {200}
    behind_proxy = {"origin": "https://proxy.example", "sec_fetch_site": "same-origin"}
    assert statuses(http, **behind_proxy) == {200}


@pytest.mark.parametrize(
    "origin", ["https://photos.example:8443", "https://a.lab.example", "http://localhost:3000"]
)
def test_a_listed_site_can_read_answers(keyless, origin):
    for path in ("/v1/decode", "/v1/images", "/nowhere"):
        headers = keyless.http.post(path, content=jpeg(0), headers={"origin": origin}).headers
        assert (headers[SHARED_WITH], headers["vary"]) == (origin, "Origin")
        assert headers["access-control-expose-headers"] == "*"


PRIVATE_HOSTS = [
    *("warmpix:8000", "warmpix", "10.1.2.3:8000", "[fd00::5]:8000", "gpu-box.local"),
    *("warmpix-api.default.svc:8080", "warmpix-api.default.svc.cluster.local.:8080"),
    *("host.docker.internal:8000", "app.localhost"),
]
PUBLIC_HOSTS = ["other.example:8000", "local.example", "a.svc.example", "a.internal.example."]


def check_hosts(http):
    for host in PRIVATE_HOSTS:
        assert statuses(http, host=host) == {200}, host
        assert statuses(http, host=host, origin=f"http://{host}") == {200}, host
    for host in PUBLIC_HOSTS:
        assert statuses(http, host=host, origin=f"http://{host}") == {403}, host
    refused = http.get("/v1/images", headers={"host": PUBLIC_HOSTS[0]})
    assert "WARMPIX_ALLOWED_HOSTS" in problem(refused, 403, "forbidden_origin")
    assert statuses(http, origin="http://printer.local") == {403}


def test_only_names_that_public_dns_cannot_give_pass(keyless):
    check_hosts(keyless.http)


@pytest.mark.parametrize(
    ("host", "reached_at"),
    [("0.0.0.0", "127.0.0.1"), ("0.0.0.0", "172.17.0.2"), ("::", "[::1]"), ("10.0.0.7",) * 2],
)
def test_host_is_checked_on_every_address(open_engine, host, reached_at):
    """The application is only told of these addresses. Nothing listens."""
    app = create_app(open_engine("cpu"), ServiceSettings.load(host=host, allowed_hosts="a.example"))

    async def on_that_address(scope, receive, send):
        await app(scope | {"server": (reached_at.strip("[]"), 8000)}, receive, send)

    with TestClient(on_that_address) as http:
        check_hosts(http)
        assert statuses(http, host="a.example:8000") == {200}


def test_host_is_checked_on_a_unix_socket(tmp_path_factory):
    with Server("--device", "cpu", "--uds", tmp_path_factory.mktemp("s") / "http") as server:
        check_hosts(server.http)
        assert warmpix.Client(server.url).add(jpeg(0))[0].cached


def test_listening_beyond_loopback_without_a_key_is_warned_of(caplog):
    announce(ServiceSettings.load(), ("127.0.0.1", 8000))
    assert "WARMPIX_API_KEY" not in caplog.text
    announce(ServiceSettings.load(), ("0.0.0.0", 8000))
    assert "set WARMPIX_API_KEY" in caplog.text


@pytest.mark.slow
def test_a_cluster_behind_rays_proxy_is_guarded_too():
    flags = ["--shards", 1, "--replicas", 1, "--ingress", "proxy", "--allowed-hosts", "a.example"]
    with Cluster("--device", "cpu", *flags) as cluster:
        assert statuses(cluster.http) == statuses(cluster.http, host="a.example") == {200}
        check_hosts(cluster.http)
