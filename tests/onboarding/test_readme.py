"""The README's requests, as written, against what `make serve` starts."""

import json
import subprocess
from pathlib import Path

from support.models import GPT2
from support.server import running_server

ROOT = Path(__file__).parents[2]


def events(stream):
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: {")]


def test_the_readmes_requests_work():
    commands = [line for line in (ROOT / "README.md").read_text().splitlines() if line.startswith("curl ")]
    with running_server(GPT2, "--preload", ROOT / "weights/examples") as server:
        base, tuned, upload, openai = (
            subprocess.check_output(command.replace("localhost:8000", server.url), shell=True, cwd=ROOT, text=True)
            for command in commands
        )
    assert events(base)[-1]["adapter"] is None
    assert events(tuned)[-1]["adapter"] == f"shakespeare@{json.loads(upload)['version']}"
    assert events(openai)[-1]["choices"][0]["finish_reason"] in ("length", "stop")
    assert openai.rstrip().endswith("data: [DONE]")
