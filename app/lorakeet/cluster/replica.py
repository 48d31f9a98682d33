"""One replica: the usual server on a private port, which admits only requests that Serve has routed to it."""

import asyncio
import logging
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

import httpx
import ray
from ray import serve
from starlette.types import ASGIApp, Receive, Scope, Send

from lorakeet.api import server
from lorakeet.api.bodies import error_response
from lorakeet.api.logs import configure_logging
from lorakeet.api.service import open_service
from lorakeet.cluster.local import keep_replica_local
from lorakeet.errors import ForbiddenError
from lorakeet.messages import Ready
from lorakeet.settings import Settings

logger = logging.getLogger(__name__)

TICKET_HEADER = b"x-lorakeet-ticket"
TICKET_SECONDS = 30  # to present one
REMEMBERED_ADAPTERS = 512  # Serve sends the whole list to every router when it changes


@dataclass(frozen=True)
class Ticket:
    """Good for one HTTP request."""

    host: str
    port: int
    secret: str


class Turnstile:
    """The rules for keys were chosen for the ingress's address, and a replica's port may be easier to reach."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._unused: dict[bytes, asyncio.Event] = {}  # each is set when its request ends

    @asynccontextmanager
    async def admitting(self, secret: str) -> AsyncIterator[None]:
        """Leaving the block waits until the request that has this secret has ended, or has failed to come."""
        key, ended = secret.encode(), asyncio.Event()
        self._unused[key] = ended
        try:
            yield
            with suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), TICKET_SECONDS)
            if key not in self._unused:
                await ended.wait()
        finally:
            self._unused.pop(key, None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ended = self._unused.pop(dict(scope["headers"]).get(TICKET_HEADER, b""), None)
        if ended is None:
            await error_response(ForbiddenError("A replica answers only through its ingress."))(scope, receive, send)
            return
        try:
            await self._app(scope, receive, send)
        finally:
            ended.set()


class Replica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]  # Serve awaits it
        configure_logging(settings.log_format, settings.log_level)
        self._stack = AsyncExitStack()
        self._host = ray.util.get_node_ip_address()
        keep_replica_local()
        listener = self._stack.enter_context(server.reserve(self._host, 0))
        self._port: int = listener.getsockname()[1]
        self._service = await self._stack.enter_async_context(open_service(settings))
        server.listen(listener, settings.client_timeout)
        self._turnstile = Turnstile(self._service.app)
        http = server.http_server(self._turnstile, settings.client_timeout)
        for task in (http.serve([listener]), self._exit_with_engine()):
            self._stack.callback(asyncio.create_task(task).cancel)

    async def __del__(self) -> None:
        await self._stack.aclose()

    async def ticket(self, hint: str) -> AsyncIterator[Ticket]:
        """Stays open until the ticket's request has ended, so that Serve balances, scales and drains by real work."""
        if hint:
            await self._remember(hint)
        secret = secrets.token_hex(16)
        async with self._turnstile.admitting(secret):
            yield Ticket(self._host, self._port, secret)

    async def describe(self) -> Ready:
        return self._service.engine.ready

    async def metrics(self) -> tuple[str, str]:
        """This replica's id, and its /metrics."""
        async with httpx.AsyncClient(transport=httpx.ASGITransport(self._service.app)) as client:
            response = await client.get("http://localhost/metrics")
        return serve.get_replica_context().replica_id.unique_id, response.text

    @serve.multiplexed(max_num_models_per_replica=REMEMBERED_ADAPTERS)  # type: ignore[untyped-decorator]
    async def _remember(self, hint: str) -> None:
        """Tells the routers that this adapter's requests come here. It loads nothing: the engine decides that."""

    async def _exit_with_engine(self) -> None:
        """Serve replaces a dead replica at once, and an unhealthy one only after several checks."""
        logger.error("%s Exiting.", await asyncio.shield(self._service.engine.lost))
        os._exit(1)
