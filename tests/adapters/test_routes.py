"""An adapter's life cycle, through a real server."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from support.adapters import PROMPT, edited, expected_logprobs, make_peft, served_logprobs, upload
from support.server import wait_until

LONG = {"prompt": PROMPT, "max_tokens": 230, "seed": 1, "ignore_eos": True, "logprobs": 0}


def streamed(events):
    """The whole sequence and the log-probabilities of its new tokens."""
    events = list(events)
    assert events[-1].get("finish_reason") == "length", events[-1]
    tokens = PROMPT + [token for event in events for token in event["token_ids"]]
    return tokens, [logprob for event in events for logprob in event.get("logprobs") or ()]


def check_stream(events, oracle):
    tokens, logprobs = streamed(events)
    assert logprobs == pytest.approx(expected_logprobs(oracle, tokens).expected[len(PROMPT) - 1 :], abs=1e-3)


def temporary_files(server):
    return [path for path in server.log_file.parent.glob("lorakeet-adapters-*/**/*") if path.name != "claimed"]


def test_versions(server, plain):
    (first_folder, first), (second_folder, second) = plain[:2]
    created = upload(server.http, "Bard", first_folder)
    old = created.json()["version"]
    assert created.status_code == 201
    assert created.json() == server.http.get("/adapters/Bard").json()
    assert created.json() in server.http.get("/adapters").json()["adapters"]
    assert (created.json()["rank"], created.json()["format"]) == (8, "peft")
    assert created.json()["targets"] == ["c_attn", "c_fc", "c_proj"]
    assert server.http.get("/adapters/bard").status_code == 404

    new = upload(server.http, "Bard", second_folder).json()["version"]
    assert server.http.get("/adapters/Bard").json()["versions"] == [old, new]
    assert server.generate(prompt=PROMPT, adapter="Bard", max_tokens=1)["adapter"] == f"Bard@{new}"
    assert served_logprobs(server, "Bard") == expected_logprobs(second)
    assert served_logprobs(server, f"Bard@{old}") == expected_logprobs(first)

    assert server.http.post("/adapters/Bard/activate", json={"version": "0" * 16}).status_code == 404
    assert server.http.post("/adapters/Bard/activate", content=f'{{"version": "{old}"}}').json()["version"] == old
    assert served_logprobs(server, "Bard") == expected_logprobs(first)
    assert server.http.delete(f"/adapters/Bard@{old}").status_code == 409

    again = upload(server.http, "Bard", second_folder).json()
    assert (again["version"], again["versions"]) == (new, [old, new])
    assert server.http.delete(f"/adapters/Bard@{old}").status_code == 204
    assert server.http.get("/adapters/Bard").json()["versions"] == [new]
    assert server.http.delete("/adapters/Bard").status_code == 204
    assert server.http.delete("/adapters/Bard").status_code == 404


def test_an_unknown_or_deleted_name_is_404_on_each_route(server, plain):
    version = upload(server.http, "gone", plain[0][0]).json()["version"]
    server.generate(prompt=PROMPT, adapter="gone", max_tokens=1)
    server.http.delete("/adapters/gone")
    upload(server.http, "here", plain[0][0])
    for name in ("never", "gone", f"gone@{version}", "here@", "here@0", "../adapters/here", "x" * 5000):
        responses = [
            server.http.post("/generate", json={"prompt": PROMPT, "adapter": name}),
            server.http.post("/generate", json={"prompt": PROMPT, "adapter": {"here": 1, name: 1}}),
            server.http.post("/generate/stream", json={"prompt": PROMPT, "adapter": name}),
            server.http.post("/v1/completions", json={"prompt": PROMPT, "model": name, "stream": True}),
        ]
        assert {response.status_code for response in responses} <= ({404} if len(name) < 200 else {400, 404}), name
    assert server.http.get("/adapters/gone").status_code == 404
    assert server.http.post("/adapters/gone/activate", json={"version": version}).status_code == 404


@pytest.mark.parametrize("name", [".hidden", "-a", "a@1", "a b", "é", "a%0A", "x" * 129, "a~0"])
def test_bad_names(server, plain, name):
    response = upload(server.http, name, plain[0][0])
    assert (response.status_code, response.json()["error"]["param"]) == (400, "name")


@pytest.mark.parametrize(
    ("request_fields", "reason"),
    [
        ({"json": {"files": []}}, "multipart/form-data"),
        ({"files": {"file": ("a.pt", b"")}}, "'file'"),
        ({"files": {"files": (None, "a.pt")}}, "files=@PATH"),
        ({"files": {"files": ("a.pt", b"")}, "data": {"alpha": "much"}}, "must be a number"),
        ({"files": {"files": ("README.md", b"")}}, "no adapter among"),
    ],
)
def test_bad_forms(server, request_fields, reason):
    response = server.http.post("/adapters/form", **request_fields)
    assert response.status_code == 400
    assert reason in response.json()["error"]["message"]


def test_an_upload_that_breaks_off_leaves_nothing(server):
    def parts():
        return [path for path in temporary_files(server) if path.name.startswith("part-")]

    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(
            b"POST /adapters/broken HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 9000000\r\n"
            b"Content-Type: multipart/form-data; boundary=x\r\n\r\n"
            b'--x\r\nContent-Disposition: form-data; name="files"; filename="a.pt"\r\n\r\n' + bytes(5 << 20)
        )
        wait_until(parts)
    wait_until(lambda: not parts())
    assert server.http.get("/adapters/broken").status_code == 404


def test_a_replacement_is_not_answered_from_the_old_prefix_cache(server, base, plain, tmp_path):
    prompt = PROMPT * 12
    doubled = make_peft(base.model, tmp_path / "unused", lora_alpha=32)
    only_alpha = edited(plain[0][0], tmp_path / "alpha", lora_alpha=32)
    for folder, oracle in (plain[0], plain[1], (only_alpha, doubled)):
        upload(server.http, "x", folder)
        for _ in range(2):
            answer = server.generate(prompt=prompt, adapter="x", max_tokens=1, seed=0, logprobs=0)
            expected = expected_logprobs(oracle, prompt + answer["token_ids"]).expected[-1:]
            assert answer["logprobs"] == pytest.approx(expected, abs=1e-3)
        assert answer["usage"]["cached_tokens"] > 200


def test_streams_keep_their_version_through_replacement_and_deletion(server, plain):
    done = threading.Event()

    def churn():
        while not done.is_set():
            for name in ("left", "right"):
                assert upload(server.http, name, plain[2][0]).status_code == 201
                assert server.http.delete(f"/adapters/{name}").status_code == 204

    for name, (folder, _) in zip(("left", "right"), plain, strict=False):
        upload(server.http, name, folder)
    with (
        server.stream(adapter="left", **LONG) as left,
        server.stream(adapter="right", **LONG) as right,
        ThreadPoolExecutor() as threads,
    ):
        churning = threads.submit(churn)
        try:
            left, right = list(left), list(right)
        finally:
            done.set()
    churning.result()
    check_stream(left, plain[0][1])
    check_stream(right, plain[1][1])


@pytest.fixture(scope="module")
def small_server(base):
    """It has room for at most two of the plain adapters."""
    with base.serve("--adapter-memory", "250KiB") as running:
        yield running


def test_rounds_of_upload_generate_and_delete_leave_nothing(small_server, plain, tmp_path):
    server, process = small_server, psutil.Process(small_server.process.pid)

    def rounds(numbers):
        for number in numbers:
            folder = edited(plain[0][0], tmp_path / str(number), lora_alpha=number + 1)
            assert upload(server.http, f"round-{number}", folder).status_code == 201
            server.generate(prompt=PROMPT, adapter=f"round-{number}", max_tokens=2)
            assert server.http.delete(f"/adapters/round-{number}").status_code == 204
        wait_until(lambda: not temporary_files(server) and server.metrics()["lorakeet_adapters_resident"] == 0)
        return process.num_fds(), set(server.metrics())

    descriptors, series = rounds(range(5))
    later_descriptors, later_series = rounds(range(5, 45))
    assert later_descriptors <= descriptors
    assert len(later_series) == len(series)
    store = server.log_file.parent / "store"
    assert {path.relative_to(store) for path in store.rglob("*")} <= {
        *map(Path, ["format.json", "incoming", "adapters"])
    }


def test_a_cold_adapter_is_not_starved(small_server, plain):
    """Overlapping requests keep both resident adapters in use for as long as the cold one waits.

    How many may pass it depends here on the machine's pace, so the scheduler's own tests hold that bound.
    """
    server, done, finished = small_server, threading.Event(), []
    for index, (folder, _) in enumerate(plain):
        upload(server.http, f"a{index}", folder)

    def keep_busy(name, max_tokens):
        while not done.is_set():
            finished.append(server.generate(adapter=name, **LONG | {"max_tokens": max_tokens}))

    with ThreadPoolExecutor(8) as threads:
        busy = [threads.submit(keep_busy, f"a{index % 2}", 40 + 7 * index) for index in range(8)]
        try:
            wait_until(lambda: len(finished) >= 8)
            assert server.metrics()["lorakeet_adapters_resident"] <= 2
            cold = served_logprobs(server, "a2")
        finally:
            done.set()
    for client in busy:
        client.result()
    assert cold == expected_logprobs(plain[2][1])


def test_a_file_that_is_damaged_while_the_server_runs(small_server, plain):
    """The engine reads it again after an eviction. It fails alone, and the same upload repairs it."""
    server = small_server
    for index, (folder, _) in enumerate(plain):
        upload(server.http, f"d{index}", folder)
    for index in range(4):
        served_logprobs(server, f"d{index}")
    (held,) = [p for p in temporary_files(server) if server.http.get("/adapters/d0").json()["version"] in p.name]
    held.write_bytes(held.read_bytes()[:-4] + bytes(4))
    response = server.http.post("/generate", json={"prompt": PROMPT, "adapter": "d0"})
    assert "damaged" in response.json()["error"]["message"]
    assert served_logprobs(server, "d1") == expected_logprobs(plain[1][1])
    upload(server.http, "d0", plain[0][0])
    assert served_logprobs(server, "d0") == expected_logprobs(plain[0][1])
