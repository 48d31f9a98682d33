"""`lorakeet serve --replicas 2` on a real local Ray and a real bucket. The tests share one fleet; the last ends it."""

import contextlib
import ipaddress
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path

import httpx
import psutil
import pytest

from support.adapters import PROMPT, expected_logprobs, served_logprobs, upload
from support.catalogs import plain_adapters, small_base
from support.s3 import BUCKET, running_s3
from support.server import START_SECONDS, running_server, serve_command, wait_until

API_KEY = "api-key"
CONTEXT = 1 << 17
ENDLESS = {"prompt": PROMPT, "max_tokens": CONTEXT - len(PROMPT), "ignore_eos": True}
MAX_BATCH, MAX_WAITING = 24, 2


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return small_base("gpt2", tmp_path_factory.mktemp("base"), n_positions=CONTEXT)


@pytest.fixture(scope="module")
def plain(base, tmp_path_factory):
    return plain_adapters(base, tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def fleet(base, plain):
    """It has the adapters a0 to a3, and its client has the admin key that it made."""
    options = ["--replicas", 2, "--store", f"s3://{BUCKET}/fleet", "--api-key", API_KEY, "--drain-timeout", 2]
    options += ["--max-batch", MAX_BATCH, "--max-waiting", MAX_WAITING, "--max-body", "2MiB", "--max-upload", "16MiB"]
    with running_s3(), running_server(base.folder, *options) as server:
        (admin_key,) = wait_until(lambda: re.findall(r"admin key +(\w+)", server.log()))
        server.http.headers["Authorization"] = f"Bearer {admin_key}"
        for index, (folder, _) in enumerate(plain):
            assert upload(server.http, f"a{index}", folder).status_code == 201
        yield server


def by_replica(server, name):
    pattern = re.compile(rf"{name}\{{replica=(\w+)\}}")
    return {match[1]: value for key, value in server.metrics().items() if (match := pattern.fullmatch(key))}


def running(server):
    return by_replica(server, "lorakeet_requests_running")


def wait_until_at_rest(server):
    wait_until(lambda: not any(by_replica(server, "lorakeet_kv_cache_usage_ratio").values()))


def descendants(server, containing=""):
    found = []
    for process in psutil.Process(server.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] if containing in " ".join(process.cmdline()) else []
    return found


@contextlib.contextmanager
def endless_streams(server, count, **body):
    """Each has begun."""
    with contextlib.ExitStack() as stack:
        streams = []
        for _ in range(count):
            streams.append(stack.enter_context(server.stream(**ENDLESS, **body)))
            assert next(streams[-1])["token_ids"]
        yield streams


def last_event(events):
    *_, last = events
    return last


@contextlib.contextmanager
def reading(streams):
    """Yields each stream's future last event."""
    enough = threading.Event()
    with ThreadPoolExecutor(len(streams)) as threads:
        try:
            yield [threads.submit(last_event, takewhile(lambda _: not enough.is_set(), each)) for each in streams]
        finally:
            enough.set()


def test_everything_listens_on_loopback_and_there_is_no_dashboard(fleet):
    processes = [psutil.Process(fleet.process.pid), *descendants(fleet)]
    sockets = [each for process in processes for each in process.net_connections()]
    hosts = [ipaddress.ip_address(end.ip) for each in sockets for end in (each.laddr, each.raddr) if end]
    assert len(descendants(fleet, "ServeReplica")) == 2
    assert [host for host in hosts if not (getattr(host, "ipv4_mapped", None) or host).is_loopback] == []
    assert descendants(fleet, "dashboard/dashboard.py") == []  # the process that asks for cloud metadata


def test_an_upload_to_one_replica_is_served_exactly_by_both(fleet, plain):
    folder, oracle = plain[0]
    assert upload(fleet.http, "popular", folder).status_code == 201
    # With one replica busy on this adapter, its further requests go to the other.
    with endless_streams(fleet, 14, adapter="popular"):
        wait_until(lambda: sum(running(fleet).values()) == 14)
        assert min(running(fleet).values()) > 0
    wait_until_at_rest(fleet)

    def both_have_scored():
        assert served_logprobs(fleet, "popular") == expected_logprobs(oracle)
        return all(count > before[name] for name, count in by_replica(fleet, "lorakeet_prompt_tokens_total").items())

    before = by_replica(fleet, "lorakeet_prompt_tokens_total")
    wait_until(both_have_scored)


def test_requests_go_where_their_adapter_is(fleet):
    def served_by(path, **body):
        before = by_replica(fleet, "lorakeet_prompt_tokens_total")
        assert fleet.http.post(path, json={"prompt": PROMPT, "max_tokens": 1} | body).status_code == 200
        return {
            name for name, count in by_replica(fleet, "lorakeet_prompt_tokens_total").items() if count > before[name]
        }

    home = served_by("/generate", adapter="a1")
    # Routers learn of it a moment later. Until then, it could gain a second home.
    for _ in range(20):
        served_by("/generate")
    version = fleet.http.get("/adapters/a1").json()["version"]
    for _ in range(6):
        assert served_by("/generate", adapter=f"a1@{version}") == served_by("/v1/completions", model="a1") == home


def test_a_stream_equals_the_whole_answer(fleet):
    body = {"prompt": PROMPT, "adapter": {"a0": 0.5, "a2": 0.5}, "max_tokens": 200, "seed": 3, "ignore_eos": True}
    events, whole = fleet.events(**body), fleet.generate(**body)
    assert "".join(event["text"] for event in events) == whole["text"]
    assert (events[-1]["adapter"], events[-1]["finish_reason"]) == (whole["adapter"], "length")


def test_hanging_up_cancels(fleet):
    def cancelled():
        return sum(value for key, value in fleet.metrics().items() if "outcome=cancelled" in key)

    before = cancelled()
    with endless_streams(fleet, 2):
        pass
    with pytest.raises(httpx.ReadTimeout):
        fleet.http.post("/generate", json=ENDLESS, timeout=3)
    wait_until(lambda: cancelled() == before + 3)
    wait_until_at_rest(fleet)


def test_only_the_engine_limits_the_batch_and_the_queue(fleet):
    with endless_streams(fleet, 2 * MAX_BATCH), contextlib.ExitStack() as stack:
        wait_until(lambda: [*running(fleet).values()] == [MAX_BATCH, MAX_BATCH])
        for _ in range(2 * MAX_WAITING):
            stack.enter_context(fleet.stream(**ENDLESS))
        refused = fleet.http.post("/generate", json=ENDLESS)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert "queue is full" in refused.text
    wait_until_at_rest(fleet)


def test_keys_and_origins(fleet, plain):
    with httpx.Client(base_url=fleet.url, trust_env=False, timeout=60) as http:
        assert http.get("/health").json()["status"] == "ok"
        assert http.get("/").status_code == http.get("/metrics").status_code == 200
        assert http.post("/generate", json={"prompt": PROMPT}).status_code == 401
        http.headers["Authorization"] = f"Bearer {API_KEY}"
        answer = http.post("/generate", json={"prompt": PROMPT, "max_tokens": 1}, headers={"X-Request-ID": "mine"})
        assert (answer.status_code, answer.headers["x-request-id"]) == (200, "mine")
        assert upload(http, "new", plain[0][0]).status_code == 403
    assert fleet.http.delete("/adapters/a0", headers={"Origin": "https://example.com"}).status_code == 403
    # Each goes to either replica, and 404 comes only after the key is accepted.
    assert {fleet.http.delete("/adapters/missing").status_code for _ in range(20)} == {404}
    wait_until(lambda: "request_id=mine" in fleet.log())


def test_a_replica_refuses_a_request_that_skips_the_ingress(fleet):
    replica = descendants(fleet, "ServeReplica")[0]
    (port,) = (each.laddr.port for each in replica.net_connections("tcp4") if each.status == psutil.CONN_LISTEN)
    assert fleet.http.get(f"http://127.0.0.1:{port}/adapters").status_code == 403


def test_limits_and_bad_input(fleet, plain):
    def chunks(megabytes):
        yield b'--x\r\nContent-Disposition: form-data; name="files"; filename="a.zip"\r\n\r\n'
        yield from [b" " * (1 << 20)] * megabytes

    form = {"Content-Type": "multipart/form-data; boundary=x"}
    assert fleet.http.post("/adapters/big", content=chunks(20), headers=form).status_code == 413
    assert fleet.http.post("/generate", content=b" " * (3 << 20)).status_code == 413
    assert fleet.http.post("/generate", content=chunks(3)).status_code == 413
    for body in (b"", b"{", b'{"prompt": [1], "adapter": 5}', b'{"a": ' + b"[" * 100_000, b'{"adapter": "\xff"}'):
        assert fleet.http.post("/generate", content=body).status_code == 400
    assert fleet.http.post("/generate", json={"prompt": PROMPT, "adapter": "missing"}).status_code == 404
    assert "a b" in fleet.http.get("/adapters/a%20b?x=%0a").json()["error"]["message"]
    # Longer than the ingress reads for its hint.
    long = fleet.http.post("/generate", content=b" " * (3 << 19) + b'{"prompt": [1], "adapter": "a0", "max_tokens": 1}')
    assert long.json()["adapter"].startswith("a0@")
    assert "Traceback" not in fleet.log()


@pytest.mark.parametrize("victim", ["ServeReplica", "lorakeet.engine.process"])
def test_a_death_fails_only_its_own_requests_and_loses_no_adapter(fleet, plain, victim):
    with endless_streams(fleet, 7) as streams, reading(streams) as endings:
        before = wait_until(lambda: sum((counts := running(fleet)).values()) == 7 and counts)
        descendants(fleet, victim)[0].kill()
        wait_until(lambda: any(ending.done() for ending in endings))
        for index, (_, oracle) in enumerate(plain):
            assert served_logprobs(fleet, f"a{index}") == expected_logprobs(oracle)

        (survivor,) = wait_until(lambda: len(left := running(fleet).keys() & before.keys()) == 1 and left)
        wait_until(lambda: sum(ending.done() for ending in endings) >= 7 - before[survivor])
        ended = [ending.result() for ending in endings if ending.done()]
        assert len(ended) == 7 - before[survivor], (ended, fleet.log()[-4000:])
        assert {event["error"]["type"] for event in ended} == {"unavailable_error"}
        assert running(fleet)[survivor] == before[survivor] > 0
    wait_until(lambda: [*running(fleet).values()] == [0, 0], START_SECONDS)
    with endless_streams(fleet, 4):
        wait_until(lambda: [*running(fleet).values()] == [2, 2])


def test_sigterm_drains_and_leaves_nothing_behind(fleet):
    processes = descendants(fleet)
    folder = Path(re.search(r"/tmp/lorakeet-ray-\w+", " ".join(descendants(fleet, "gcs_server")[0].cmdline()))[0])
    with endless_streams(fleet, 1) as (endless,), fleet.stream(**ENDLESS | {"max_tokens": 50}) as short:
        fleet.process.terminate()
        assert last_event(short)["finish_reason"] == "length"
        assert "shutting down" in last_event(endless)["error"]["message"]
    assert fleet.process.wait(60) == 0

    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(alive, processes)), 10)
    assert not folder.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--replicas", 1], "no-model"),
        (["--replicas", 2, "--device", "cuda:1"], "Ray assigns the GPUs"),
        (["--ray-address", "auto"], "needs --replicas"),
        (["--replicas", 2, "--ray-address", "127.0.0.1:1"], "a different folder on each node"),
    ],
)
def test_a_bad_start_is_explained(tmp_path, options, message):
    (tmp_path / "no-model").mkdir()
    command = serve_command(tmp_path / "no-model", "--port", 0, *options)
    ended = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=START_SECONDS)
    assert ended.returncode == 1
    assert re.fullmatch(f"error: .*{message}.*", ended.stderr.splitlines()[-1]), ended.stderr


def test_without_ray_the_message_names_the_extra():
    program = "import sys; sys.modules['ray'] = None; from lorakeet.cli import app; app(['serve', '--replicas', '2'])"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ended.returncode, "lorakeet[ray]" in ended.stderr) == (1, True)
