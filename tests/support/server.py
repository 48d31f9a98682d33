"""A real `lorakeet serve` on a free loopback port, with its store in a temporary folder."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

START_SECONDS = 600  # a GPU's first start compiles for minutes
GAUGES = ("lorakeet_requests_running", "lorakeet_requests_waiting", "lorakeet_kv_cache_usage_ratio")


@dataclass
class Server:
    url: str
    http: httpx.Client
    process: subprocess.Popen
    log_file: Path

    def log(self):
        """All that it has printed."""
        return self.log_file.read_text()

    def generate(self, **body):
        response = self.http.post("/generate", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    @contextmanager
    def stream(self, path="/generate/stream", **body):
        """Yields the events one by one. Leaving early hangs up."""
        with self.http.stream("POST", path, json=body) as response:
            assert response.status_code == 200, response.read()
            yield (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))

    def events(self, path="/generate/stream", **body):
        with self.stream(path, **body) as events:
            return list(events)

    def metrics(self):
        """Values by name, with any labels as `name{a=b}`."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {
            sample.name + "".join(f"{{{key}={value}}}" for key, value in sample.labels.items()): sample.value
            for family in families
            for sample in family.samples
        }

    @property
    def engine(self):
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if "lorakeet.engine.process" in child.cmdline())

    @contextmanager
    def engine_paused(self):
        engine = self.engine
        engine.suspend()
        try:
            yield
        finally:
            engine.resume()

    def wait_until_at_rest(self):
        wait_until(lambda: not any(map(self.metrics().get, GAUGES)))


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def serve_command(model, *args):
    return [sys.executable, "-m", "lorakeet", "serve", "--model", str(model), *map(str, args)]


@contextmanager
def running_server(model, *args, env=None):
    """Options in `args` win over the free port and the temporary store."""
    with tempfile.TemporaryDirectory() as folder:
        log_file = Path(folder) / "server.log"
        defaults = {"LORAKEET_PORT": "0", "LORAKEET_STORE": f"{folder}/store", "TMPDIR": folder}
        environment = os.environ | defaults | (env or {})
        with log_file.open("w") as log:
            process = subprocess.Popen(serve_command(model, *args), stdout=log, stderr=log, env=environment)

        def announced_port():
            assert process.poll() is None, log_file.read_text()
            return re.search(r'(?:serving at |"address": ")http://\S+:(\d+)', log_file.read_text())

        try:
            url = f"http://127.0.0.1:{wait_until(announced_port, START_SECONDS)[1]}"
            limits = httpx.Limits(max_connections=None)
            with httpx.Client(base_url=url, timeout=120, limits=limits, trust_env=False) as http:
                yield Server(url, http, process, log_file)
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
