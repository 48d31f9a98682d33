"""Hosts the service on uvicorn: the socket, signals, draining, and the exit status."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from lorakeet.api.service import Service, open_service
from lorakeet.errors import StartupError
from lorakeet.settings import Settings

if TYPE_CHECKING:
    import uvicorn
    from starlette.types import ASGIApp

logger = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
LAST_WORDS_SECONDS = 2  # for errors to reach the clients whose requests were cut short
IDLE_CONNECTION_SECONDS = 75  # longer than most proxies and clients keep theirs, so that they close first


async def serve(
    settings: Settings,
    announce: Callable[[str, Service], None],
    opener: Callable[[Settings], AbstractAsyncContextManager[Service]] = open_service,
) -> int:
    """Runs until a signal or the loss of the engine, and returns the exit status."""
    for number in STOP_SIGNALS:
        # While starting there is nothing to drain, and the engine follows this process out.
        signal.signal(number, lambda number, _: os._exit(128 + number))
    with suppress(ValueError, OSError):  # every waiting request holds a socket
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with reserve(settings.host, settings.port) as listener:
        async with opener(settings) as service:
            listen(listener, settings.client_timeout)
            gc.freeze()  # or each full collection would walk all that was loaded, and pause every stream
            gc.set_threshold(20_000)  # the default is less than a large batch's short-lived objects
            host = f"[{settings.host}]" if ":" in settings.host else settings.host
            signals: asyncio.Queue[int] = asyncio.Queue()
            for number in STOP_SIGNALS:
                asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
            announce(f"http://{host}:{listener.getsockname()[1]}", service)
            return await _host(service, listener, signals, settings)


def reserve(host: str, port: int) -> socket.socket:
    """Takes the port before the model loads, but refuses connections until there is someone to answer."""
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise StartupError(f"Cannot listen on {host}, port {port}: {error.strerror}. See --host and --port.") from error
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)  # or a second server could bind it meanwhile
    return listener


def listen(listener: socket.socket, client_timeout: float) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if sys.platform == "linux":
        # A closed connection keeps its unsent bytes for as long as the client lives. This ends that too.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * client_timeout))
    listener.listen(socket.SOMAXCONN)


def http_server(app: "ASGIApp", client_timeout: float) -> "uvicorn.Server":
    """uvicorn, leaving signals and logs to its caller."""
    import uvicorn

    from lorakeet.api.connection import Connection

    config = uvicorn.Config(
        app,
        http=cast(type[Connection], partial(Connection, client_timeout)),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=socket.SOMAXCONN,
        timeout_keep_alive=IDLE_CONNECTION_SECONDS,
    )
    server = uvicorn.Server(config)
    server.capture_signals = nullcontext  # type: ignore[assignment, method-assign]
    return server


async def _host(service: Service, listener: socket.socket, signals: asyncio.Queue[int], settings: Settings) -> int:
    server, drain_timeout = http_server(service.app, settings.client_timeout), settings.drain_timeout
    serving = asyncio.create_task(server.serve([listener]))

    async def until_interrupted(seconds: float | None) -> None:
        signalled = asyncio.create_task(signals.get())
        endings: list[asyncio.Future[Any]] = [serving, signalled, service.engine.lost]
        await asyncio.wait(endings, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        signalled.cancel()

    await until_interrupted(None)
    server.should_exit = True
    if not service.engine.lost.done():
        logger.info("Stopping. Open requests have %g s to finish; a second signal ends them now.", drain_timeout)
        await until_interrupted(drain_timeout)
    if failed := service.engine.lost.done():
        logger.error("%s Exiting.", service.engine.lost.result())
    await service.engine.close()
    await asyncio.wait([serving], timeout=LAST_WORDS_SECONDS)
    return 1 if failed else 0
