"""Starting, stopping and losing the engine. Each test has a server of its own."""

import asyncio
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from lorakeet.api.service import open_service
from lorakeet.checkpoint.locate import fetch
from lorakeet.settings import Settings
from support.models import GPT2, save_tiny_model
from support.server import running_server, serve_command, wait_until


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def failed_start(model, *args):
    result = subprocess.run(serve_command(model, *args), capture_output=True, text=True, timeout=120)
    assert result.returncode != 0 and "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(("blow", "cause"), [(signal.SIGKILL, "ended unexpectedly"), (signal.SIGSTOP, "hung")])
def test_without_its_engine_the_server_fails_every_request_and_exits(long_model, blow, cause):
    with (
        running_server(long_model.folder, "--stall-timeout", "3") as server,
        server.stream(**long_model.endless) as events,
        ThreadPoolExecutor(1) as threads,
    ):
        whole = threads.submit(server.http.post, "/generate", json=long_model.endless)
        wait_until(lambda: server.metrics()["lorakeet_requests_running"] == 2)
        engine = server.engine
        engine.send_signal(blow)
        if blow == signal.SIGSTOP:
            wait_until(lambda: server.http.get("/health").status_code == 503)
        assert cause in list(events)[-1]["error"]["message"]
        assert whole.result().status_code == 503 and cause in whole.result().text
        assert server.process.wait(30) == 1
        assert is_gone(engine) and cause in server.log() and "Traceback" not in server.log()


def test_sigterm_lets_streams_finish_up_to_the_deadline(long_model):
    with running_server(long_model.folder, "--drain-timeout", "4") as server:
        engine = server.engine
        engine.suspend()  # so that both streams are still open when the signal comes
        with (
            server.stream(**long_model.endless | {"max_tokens": 20}) as short,
            server.stream(**long_model.endless) as long,
        ):
            server.process.terminate()
            wait_until(lambda: "Stopping" in server.log())
            engine.resume()
            assert list(short)[-1]["usage"]["completion_tokens"] == 20
            assert "shutting down" in list(long)[-1]["error"]["message"]
        assert server.process.wait(30) == 0
        assert is_gone(engine) and "Traceback" not in server.log()


def test_a_killed_server_leaves_no_process(tmp_path):
    """Its model has only GPT-2's older files, from which the engine's and the grammars' tokenizer must be made."""
    save_tiny_model("custom_transformer", tmp_path)
    for name in ("vocab.json", "merges.txt"):
        shutil.copyfile(fetch(GPT2, [name]) / name, tmp_path / name)
    with running_server(tmp_path, "--api-key", "k") as server:
        admin_key = re.search(r"admin key +(\w+)", server.log())[1]
        server.http.headers["Authorization"] = f"Bearer {admin_key}"
        assert server.generate(prompt="a", choices=["made"])["text"] == "made"
        assert server.log().count(admin_key) == 1
        assert re.search(r"model .*\n +device +cpu, float32.*\n +memory +weights .* KV cache .* adapters", server.log())
        assert "torch" not in {
            part for each in psutil.Process(server.process.pid).memory_maps() for part in each.path.split("/")
        }
        children = psutil.Process(server.process.pid).children(recursive=True)
        assert len(children) == 2
        server.process.kill()
        wait_until(lambda: all(map(is_gone, children)))


def test_the_service_runs_under_any_asgi_host(tmp_path):
    """Its model has no tokenizer and no template, and its KV cache is too small for all that is asked of it."""
    save_tiny_model("custom_transformer", tmp_path)
    settings = Settings(model=str(tmp_path), store=str(tmp_path / "store"), served_name="base", kv_memory="512KiB")

    async def use():
        async with (
            open_service(settings) as service,
            httpx.AsyncClient(transport=httpx.ASGITransport(service.app), base_url="http://localhost") as http,
        ):
            assert (await http.post("/tokenize", json={"prompt": "Hello"})).json()["tokens"] == [15496]
            chat = {"model": "base", "messages": [{"role": "user", "content": "Hello"}]}
            assert "--chat-template" in (await http.post("/v1/chat/completions", json=chat)).text
            bodies = [{"prompt": [index] * 150, "max_tokens": 100, "ignore_eos": True} for index in range(6)]
            answers = await asyncio.gather(*(http.post("/generate", json=body) for body in bodies))
            assert [answer.json()["usage"]["completion_tokens"] for answer in answers] == [100] * 6
            assert service.engine.stats.preemptions > 0
            return psutil.Process(service.engine.pid)

    assert is_gone(asyncio.run(use()))


def test_a_busy_port_is_found_before_the_model():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in failed_start("/no/such/model", "--port", port)


def test_a_failed_start_says_why_in_one_line(long_model, tmp_path):
    common = ("--port", 0, "--store", tmp_path / "store")
    assert failed_start(long_model.folder, *common, "--max-body", "lots").startswith("error: --max-body")
    assert "100,000 positions" in failed_start(long_model.folder, *common, "--max-context", 200_000)
    for name in ("config.json", "model.safetensors"):
        shutil.copyfile(long_model.folder / name, tmp_path / name)
    assert "--tokenizer" in failed_start(tmp_path, *common)


def test_a_json_log_holds_nothing_else_when_the_model_comes_from_the_hub():
    with running_server(GPT2, "--log-format", "json") as server:
        messages = [json.loads(line)["message"] for line in server.log().splitlines()]
    assert messages[0] == f"Loading {GPT2}"


def test_help_lists_every_option_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "lorakeet", "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, env={"COLUMNS": "200"}, check=True)
    assert all(f"--{name.replace('_', '-')} " in result.stdout for name in Settings.model_fields)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert not imported & {"torch", "numpy", "fastapi", "huggingface_hub", "uvicorn", "tokenizers"}
