"""WARMPIX_API_KEY."""

import pytest

import warmpix
from tests.support.images import jpeg
from tests.support.server import Server
from warmpix.cli import main
from warmpix.settings import ServiceSettings

KEY = "a-secret-for-this-test"


def test_every_route_but_the_probes_needs_the_key(monkeypatch):
    with Server("--device", "cpu", env={"WARMPIX_API_KEY": KEY}) as server:
        schema = server.http.get("/openapi.json", headers={"authorization": f"bearer {KEY}"}).json()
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
