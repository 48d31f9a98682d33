"""Limits, clients that leave or stall, and the metrics that show it."""

import json
import socket
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import httpx
import pytest

from support.adapters import make_peft, upload
from support.server import wait_until

SEATS = 16


@contextmanager
def raw_request(server, path, body, missing_bytes=0):
    """Sends a request and reads nothing. Leaving hangs up."""
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer user-secret\r\n"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", urlsplit(server.url).port))
        connection.sendall(f"{head}Content-Length: {len(content) + missing_bytes}\r\n\r\n".encode() + content)
        yield connection


def wait_for_gauge(server, name, value):
    wait_until(lambda: server.metrics()[f"lorakeet_requests_{name}"] == value)


@contextmanager
def full_batch(server, long_model):
    server.wait_until_at_rest()
    with raw_request(server, "/v1/completions", long_model.endless | {"model": "base", "n": SEATS}):
        wait_for_gauge(server, "running", SEATS)
        yield
    server.wait_until_at_rest()


@pytest.mark.parametrize("path", ["/generate", "/generate/stream"])
@pytest.mark.parametrize("prompt", ["hello", [300] * 90_000], ids=["decode", "prefill"])
def test_a_client_that_leaves_frees_its_request(guarded, path, prompt):
    guarded.wait_until_at_rest()
    before = guarded.metrics()["lorakeet_requests_total{outcome=cancelled}"]
    with raw_request(guarded, path, {"prompt": prompt, "max_length": 99_000, "ignore_eos": True}):
        wait_until(lambda: guarded.metrics()["lorakeet_kv_cache_usage_ratio"] > 0)
    guarded.wait_until_at_rest()
    assert guarded.metrics()["lorakeet_requests_total{outcome=cancelled}"] == before + 1


def test_a_queued_stream_is_kept_alive_and_can_leave(guarded, long_model):
    with full_batch(guarded, long_model):
        with guarded.http.stream("POST", "/generate/stream", json={"prompt": "hello"}) as response:
            lines = response.iter_lines()
            assert [next(lines) for _ in range(3)] == [": keep-alive", "", ": keep-alive"]
            wait_for_gauge(guarded, "waiting", 1)
        wait_for_gauge(guarded, "waiting", 0)


def test_a_full_queue_says_when_to_retry(guarded, long_model):
    with full_batch(guarded, long_model), ExitStack() as queued:
        for _ in range(2):
            queued.enter_context(guarded.stream(prompt="hello"))
        response = guarded.http.post("/generate/stream", json={"prompt": "hello"})
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert guarded.http.get("/health").status_code == 200
    assert guarded.generate(prompt="hello", max_tokens=1)["token_ids"]


def test_an_adapter_can_be_deleted_under_16_choices(guarded, long_model):
    guarded.wait_until_at_rest()
    with httpx.Client(base_url=guarded.url, headers={"Authorization": "Bearer admin-secret"}, timeout=60) as admin:
        assert upload(admin, "doomed", long_model.adapters / "secret-project").status_code == 201
        with guarded.stream("/v1/completions", **long_model.endless, model="doomed", n=16, stream=True) as events:
            next(events)
            assert admin.delete("/adapters/doomed").status_code == 204
            assert all("choices" in next(events) for _ in range(200))
    guarded.wait_until_at_rest()


def test_a_client_that_stops_reading_is_dropped_and_slows_nobody(guarded, long_model):
    guarded.wait_until_at_rest()
    body = {"prompt": "hello", "max_tokens": 20, "seed": 1}
    alone = guarded.generate(**body)
    greedy_for_bytes = {"model": "base", "messages": [{"role": "user", "content": "a"}], "n": 12, "stream": True}
    greedy_for_bytes |= {"logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    with raw_request(guarded, "/v1/chat/completions", greedy_for_bytes):
        wait_for_gauge(guarded, "running", 12)
        assert guarded.generate(**body) == alone
        guarded.wait_until_at_rest()


def test_a_body_that_never_ends_is_refused(guarded):
    with raw_request(guarded, "/generate", {"prompt": "a"}, missing_bytes=1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 400"


@pytest.mark.parametrize("path", ["/generate", "/adapters/a/activate"])
def test_a_body_over_the_limit_is_refused(guarded, path):
    content, headers = json.dumps({"prompt": "a" * (1 << 20)}).encode(), {"Authorization": "Bearer admin-secret"}
    for declared_or_chunked in (content, iter([content])):
        response = guarded.http.post(path, content=declared_or_chunked, headers=headers)
        assert response.status_code == 413 and "1,048,576" in response.text


def test_a_schema_over_the_limit_is_refused(guarded):
    response = guarded.http.post("/generate", json={"prompt": "a", "json_schema": {"const": "a" * 2048}})
    assert response.status_code == 413 and "2,048" in response.text


def test_an_adapter_that_overflows_fails_alone(server, models, tmp_path):
    make_peft(models.oracles["base"], tmp_path, strength=1e25)
    assert upload(server.http, "nan", tmp_path).status_code == 201
    body = {"prompt": "A neighbour", "adapter": "bard", "seed": 1, "max_tokens": 200}
    with server.stream(**body) as neighbour:
        response = server.http.post("/generate", json=body | {"adapter": "nan"})
        assert response.status_code == 400 and "NaN" in response.text
        assert "NaN" in server.events(**body | {"adapter": "nan"})[-1]["error"]["message"]
        assert (
            "NaN" in server.events("/v1/completions", model="nan", prompt="a", n=3, stream=True)[-1]["error"]["message"]
        )
        assert "".join(event["text"] for event in neighbour) == server.generate(**body)["text"]
    server.wait_until_at_rest()


def test_metrics_count_what_was_delivered(server):
    server.wait_until_at_rest()
    body = {"prompt": "Count me", "temperature": 0, "max_tokens": 50}
    stop = server.generate(**body)["text"][15:25]
    before = server.metrics()
    usage = server.generate(**body, stop=stop)["usage"]
    server.http.post("/generate", json={})
    server.wait_until_at_rest()
    after = server.metrics()
    for name, growth in {
        "generated_tokens_total": usage["completion_tokens"],
        "prompt_tokens_total": usage["prompt_tokens"],
        "requests_total{outcome=stop}": 1,
        "requests_total{outcome=refused}": 1,
        "time_to_first_token_seconds_count": 1,
        "queue_wait_seconds_count": 1,
        "time_between_tokens_seconds_count": usage["completion_tokens"] - 1,
    }.items():
        assert after[f"lorakeet_{name}"] - before[f"lorakeet_{name}"] == growth, name
    assert after["lorakeet_batch_size_count"] > before["lorakeet_batch_size_count"]
    assert after.keys() == before.keys()


def test_the_gateways_gauges_name_the_adapters_in_use(server):
    body = {"model": "clerk", "prompt": "a", "max_tokens": 255, "n": 128, "ignore_eos": True, "stream": True}
    with server.stream("/v1/completions", **body) as events:
        next(events)
        metrics = server.metrics()
    assert "vllm:lora_requests_info{max_lora=64}{running_lora_adapters=clerk}{waiting_lora_adapters=clerk}" in metrics
    assert metrics["vllm:num_requests_waiting"] > 0 and metrics["vllm:kv_cache_usage_perc"] > 0
    server.wait_until_at_rest()
    assert "clerk" not in server.http.get("/metrics").text


def test_too_many_prompt_logprobs_are_refused(guarded):
    body = {"model": "base", "prompt": [300] * 30_000, "max_tokens": 0, "echo": True, "logprobs": 20, "n": 2}
    response = guarded.http.post("/v1/completions", json=body)
    assert response.status_code == 400
    assert "1,260,000" in response.json()["error"]["message"]


def test_clients_that_leave_while_their_schemas_wait_are_released(server):
    def cancelled():
        return server.metrics()["lorakeet_requests_total{outcome=cancelled}"]

    before = cancelled()
    branches = [
        {"anyOf": [{"required": [f"k{i}{j}"], "properties": {f"k{i}{j}": {}}} for j in range(6)]} for i in range(12)
    ]
    for number in range(20):  # were they tried out, each would be refused instead
        with raw_request(
            server, "/generate", {"prompt": "a", "json_schema": {"allOf": branches, "title": str(number)}}
        ):
            pass
    wait_until(lambda: cancelled() == before + 20)
    assert server.generate(prompt="a", regex="still there")["text"] == "still there"
