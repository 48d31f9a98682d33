"""Starts Lorakeet as the tests do, and measures what it takes to be up."""

import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("tests", "examples")]
from support.server import Server, running_server, wait_until

# Every model can chat with this, and a chat is then as long as its twin's prompt.
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
QUIET_SECONDS = 0.25


@contextmanager
def serve(
    model: str,
    options: Sequence[str],
    adapters: Sequence[Path] = (),
    chat: bool = False,
    env: dict[str, str] | None = None,
) -> Iterator[tuple[Server, dict[str, Any]]]:
    """Yields the server, and its /health with the seconds that it took to get there."""
    with tempfile.TemporaryDirectory() as folder:
        preload, template = Path(folder, "adapters"), Path(folder, "chat.jinja")
        preload.mkdir()
        for adapter in adapters:
            (preload / adapter.name).symlink_to(adapter.resolve())
        template.write_text(CHAT_TEMPLATE)
        own_options = ["--preload", preload, *(["--chat-template", template] if chat else [])]
        started = time.monotonic()
        with running_server(model, *own_options, *options, env=env) as server:
            health = wait_until(lambda: (response := server.http.get("/health")).is_success and response.json())
            yield server, health | {"seconds_to_healthy": time.monotonic() - started, "adapters": len(adapters)}


def resident_bytes_at_rest(server: Server) -> int:
    """Of all its processes, once they have stopped working: adapters may still be loading when it is healthy."""
    root = psutil.Process(server.process.pid)
    processes = [root, *root.children(recursive=True)]

    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    def is_quiet() -> bool:
        before = cpu_seconds()
        time.sleep(QUIET_SECONDS)
        return cpu_seconds() - before < 0.05 * QUIET_SECONDS

    wait_until(is_quiet, seconds=120)
    return sum(process.memory_info().rss for process in processes)
