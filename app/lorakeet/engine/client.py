"""The HTTP process's handle on the engine process."""

import asyncio
import contextlib
import socket
import sys
import time
from collections.abc import Callable
from typing import Protocol

from lorakeet.engine.wire import Unframer, frame
from lorakeet.errors import LorakeetError, StartupError, UnavailableError
from lorakeet.messages import Cancel, Command, Failed, Generate, Output, Ready, Reply, Start, Stats


class Listener(Protocol):
    """Hears of one request until its last output, its failure or its cancellation."""

    def on_output(self, output: Output) -> None: ...

    def on_failure(self, error: LorakeetError) -> None: ...


class EngineClient(asyncio.Protocol):
    ready: Ready
    _process: asyncio.subprocess.Process
    _transport: asyncio.Transport

    def __init__(self, on_stats: Callable[[Stats], None]) -> None:
        self.stats = Stats()
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # why the engine is gone
        self._started: asyncio.Future[Ready | Failed] = asyncio.get_running_loop().create_future()
        self._on_stats = on_stats
        self._listeners: dict[int, Listener] = {}
        self._unframer = Unframer[Reply](Reply)
        self._heard_at = time.monotonic()

    async def spawn(self) -> None:
        """Starts the process, which imports torch while the caller finds the model."""
        ours, theirs = socket.socketpair()
        with theirs:
            # In its own session, the engine outlives a Ctrl-C long enough for running streams to finish.
            # It exits when its standard input closes, which happens however this process ends.
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "lorakeet.engine.process", str(theirs.fileno())),
                pass_fds=[theirs.fileno()],
                stdin=asyncio.subprocess.PIPE,
                start_new_session=True,
            )
        self._transport, _ = await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=ours)

    async def start(self, start: Start) -> None:
        """Returns once the engine can generate."""
        self.send(start)
        outcome = await self._started
        if isinstance(outcome, Failed):
            await self.close()
            raise StartupError(outcome.message)
        self.ready = outcome

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def open_requests(self) -> int:
        return len(self._listeners)

    @property
    def silent_seconds(self) -> float:
        """How long the engine has owed a report."""
        return time.monotonic() - self._heard_at if self._listeners else 0.0

    def submit(self, request: Generate, listener: Listener) -> None:
        if self.lost.done():
            raise UnavailableError(self.lost.result())
        if not self._listeners:
            self._heard_at = time.monotonic()
        self._listeners[request.id] = listener
        self.send(request)

    def cancel(self, request_id: int) -> None:
        """Does nothing if the request has ended."""
        if self._listeners.pop(request_id, None) is not None:
            self.send(Cancel(request_id))

    def send(self, command: Start | Command) -> None:
        if not self.lost.done():
            self._transport.write(frame(command))

    async def close(self, reason: str = "The server is shutting down.") -> None:
        """Fails every open request and ends the engine, which holds nothing that could be lost."""
        self._lose(reason)
        self._transport.abort()
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()

    def data_received(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        for reply in self._unframer.feed(data):
            if isinstance(reply, Ready | Failed):
                self._started.set_result(reply)
                continue
            self.stats = reply.stats
            self._on_stats(reply.stats)
            for output in reply.outputs:
                last = output.finish_reason is not None or output.error is not None
                listener = self._listeners.pop(output.id, None) if last else self._listeners.get(output.id)
                if listener is not None:
                    listener.on_output(output)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lose("The engine process ended unexpectedly.")

    def _lose(self, reason: str) -> None:
        if not self._started.done():
            self._started.set_result(Failed(reason))
        if not self.lost.done():
            self.lost.set_result(reason)
        while self._listeners:
            self._listeners.popitem()[1].on_failure(UnavailableError(reason))
