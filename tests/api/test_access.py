"""Keys, origins and Host, and what logs and metrics give away."""

import json

import httpx
import pytest

from lorakeet.api.access import Access
from lorakeet.errors import UnauthorizedError
from lorakeet.settings import Settings
from support.server import wait_until

SHORT = {"prompt": "a", "max_tokens": 1}
WRITES = [("POST", "/adapters/new"), ("POST", "/adapters/new/activate"), ("DELETE", "/adapters/new")]


def status(server, method, path, key=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.request(method, server.url + path, json=SHORT, headers=headers, trust_env=False).status_code


def test_every_route_but_the_open_ones_wants_a_key(guarded):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    for path in paths.keys() - {"/health", "/metrics"}:
        for method in paths[path]:
            assert status(guarded, method, path) == 401, path
    for path in ("/health", "/metrics", "/", "/docs", "/openapi.json"):
        assert status(guarded, "GET", path) == 200
    for key, expected in {"user-secre": 401, "user-secret2": 401, "user-secret": 200, "admin-secret": 200}.items():
        assert status(guarded, "POST", "/generate", key) == expected
    assert guarded.http.get("/adapters", headers={"Authorization": "Bearer é".encode()}).status_code == 401


@pytest.mark.parametrize(("method", "path"), WRITES)
def test_writes_want_the_admin_key(guarded, method, path):
    assert status(guarded, method, path, "user-secret") == 403
    assert status(guarded, method, path, "admin-secret") in (400, 404)
    assert status(guarded, method, path, "admin-secret", origin="https://example.com") == 403


@pytest.mark.parametrize(("method", "path"), [*WRITES, ("POST", "/generate")])
def test_only_the_servers_own_pages_may_post(server, method, path):
    for origin in ("https://example.com", "null", "http://127.0.0.1:1"):
        assert status(server, method, path, origin=origin) == 403
    assert status(server, method, path, sec_fetch_site="same-site") == 403
    assert status(server, method, path, origin=server.url) in (200, 400, 404)


def test_a_foreign_host_is_refused_unless_there_is_a_key(server, guarded):
    for host, expected in {"localhost:1": 200, "[::1]": 200, "example.com": 403, "127.0.0.1.example.com": 403}.items():
        assert status(server, "GET", "/adapters", host=host) == expected
    assert status(guarded, "GET", "/adapters", "user-secret", host="example.com") == 200


def test_a_public_address_gets_an_admin_key():
    assert Access.of(Settings()).admin_key is None
    access, other = (Access.of(Settings(host="0.0.0.0")) for _ in range(2))
    assert access.made_admin_key and access.admin_key != other.admin_key
    access.check("POST", "/generate", {b"host": b"example.com"})
    access.check("DELETE", "/adapters/a", {b"authorization": f"Bearer {access.admin_key}".encode()})
    with pytest.raises(UnauthorizedError):
        access.check("DELETE", "/adapters/a", {})


def test_logs_have_request_ids_and_no_secrets(guarded):
    body = {"prompt": "my diary", "max_tokens": 2, "adapter": "secret-project", "ignore_eos": True}
    guarded.http.post("/generate?key=user-secret", json=body | {"my diary": 1})
    response = guarded.http.post("/generate", json=body, headers={"X-Request-ID": "trace-1"})
    assert response.headers["X-Request-ID"] == "trace-1"
    wait_until(lambda: "trace-1" in guarded.log())
    line = next(line for line in map(json.loads, guarded.log().splitlines()) if line.get("request_id") == "trace-1")
    assert (line["status"], line["outcome"], line["completion_tokens"]) == (200, "length", 2)
    assert line["adapter"] == response.json()["adapter"]
    assert not any(secret in guarded.log() for secret in ("my diary", "user-secret", "admin-secret"))


def test_a_users_text_cannot_forge_a_log_line(server):
    response = server.http.get("/x%0Aforged%1B[2J", headers={"X-Request-ID": "a status=200"})
    wait_until(lambda: f"request_id={response.headers['X-Request-ID']} " in server.log())
    assert r'path="/x\nforged\u001b[2J" status=404' in server.log()


def test_metrics_hide_adapter_names_when_there_is_a_key(guarded, long_model):
    with guarded.stream(**long_model.endless, adapter="secret-project") as events:
        next(events)
        assert "secret-project" not in guarded.http.get("/metrics").text
