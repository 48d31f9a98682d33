"""The commands' connection to a running server."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

from lorakeet.errors import LorakeetError

Json = dict[str, Any]

# Only connecting is limited: a request may wait in the queue, and a large upload takes time to check.
TIMEOUT = httpx.Timeout(None, connect=10)


class Client:
    def __init__(self, url: str, key: str | None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        self.headers = {b"Authorization": f"Bearer {key.strip()}".encode()} if key else {}

    def call(self, method: str, path: str, **options: Any) -> Json:
        with self._open(method, path, **options) as response:
            answer: Json = json.loads(response.read() or "{}")
        return answer

    def generate(self, request: Json) -> Iterator[Json]:
        with self._open("POST", "/generate/stream", json=request) as response:
            # Split as bytes: as text, characters such as U+2028 inside an event would also end a line.
            unfinished = b""
            for chunk in response.iter_bytes():
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                for event in (json.loads(line.removeprefix(b"data:")) for line in lines if line.startswith(b"data:")):
                    if "error" in event:
                        raise LorakeetError(event["error"]["message"])
                    yield event
                    if event.get("finish_reason"):
                        return
        raise LorakeetError("The connection closed before the text was complete.")

    def upload(self, name: str, files: Sequence[Path], alpha: float | None = None) -> Json:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TransferSpeedColumn()
        with Progress(*columns, console=Console(stderr=True)) as progress, ExitStack() as stack:
            readers = [stack.enter_context(progress.open(file, "rb", description=file.name)) for file in files]
            parts = [("files", (file.name, reader)) for file, reader in zip(files, readers, strict=True)]
            return self.call("POST", adapter_path(name), files=parts, data={} if alpha is None else {"alpha": alpha})

    @contextmanager
    def _open(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with httpx.stream(method, self.url + path, headers=self.headers, timeout=TIMEOUT, **options) as response:
                if not response.is_success:
                    raise LorakeetError(_refusal(response))
                yield response
        except httpx.ConnectError as error:
            advice = "Start one with `lorakeet serve`, or give --url."
            raise LorakeetError(f"No server answers at {self.url} ({error}). {advice}") from error
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise LorakeetError(f"The request to {self.url} failed: {error}") from error


def adapter_path(name: str) -> str:
    return f"/adapters/{quote(name, safe='@')}"


def _refusal(response: httpx.Response) -> str:
    advice = " Give it with --key." if response.status_code == httpx.codes.UNAUTHORIZED else ""
    try:
        return f"{json.loads(response.read())['error']['message']}{advice}"
    except (ValueError, KeyError, TypeError):
        return f"{response.url} answered {response.status_code} {response.reason_phrase}."
