"""Carries one HTTP request to a replica, and its answer back, as each arrives."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

import aiohttp
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send
from yarl import URL

from lorakeet.api.bodies import error_body, error_response
from lorakeet.api.replies import event
from lorakeet.cluster.replica import TICKET_HEADER, Ticket
from lorakeet.errors import LorakeetError

# These describe one connection, or are added again by the server that sends them on.
OWN_HEADERS = {b"connection", b"keep-alive", b"transfer-encoding", b"te", b"upgrade", b"expect", b"date", TICKET_HEADER}
PEEK_BYTES, PEEK_SECONDS = 1 << 20, 2
IDLE_SECONDS = 30  # less than a replica keeps a connection, so that it never closes one under a request


def replica_session() -> aiohttp.ClientSession:
    """It adds and changes nothing. Limits and time-outs are the replica's."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        max_field_size=1 << 16,
    )


class Relay:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._peeked = bytearray()
        self._body_read = asyncio.Event()
        self.answering = self._streaming = False

    async def peek(self) -> bytes:
        """The body, or the start of one that is large or slow."""
        with suppress(TimeoutError):
            async with asyncio.timeout(PEEK_SECONDS):
                while not self._body_read.is_set() and len(self._peeked) < PEEK_BYTES:
                    self._peeked += await self._read()
        return bytes(self._peeked)

    async def until_client_leaves(self) -> None:
        await self._body_read.wait()
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def forward(self, session: aiohttp.ClientSession, ticket: Ticket) -> None:
        """Cancelling it hangs up on the replica, which then cancels the work."""
        scope = self._scope
        path, query = "/" + scope["raw_path"].decode().removeprefix("/"), scope["query_string"].decode()
        url = URL(f"{URL.build(scheme='http', host=ticket.host, port=ticket.port)}{path}?{query}", encoded=True)
        headers = [
            (name.decode(), value.decode(errors="replace"))
            for name, value in scope["headers"]
            if name not in OWN_HEADERS
        ]
        headers.append((TICKET_HEADER.decode(), ticket.secret))
        body = (bytes(self._peeked) or None) if self._body_read.is_set() else self._body()
        async with session.request(scope["method"], url, headers=headers, data=body, allow_redirects=False) as answer:
            await self._pass_on(answer)

    async def fail(self, error: LorakeetError) -> None:
        """An answer that has begun and is not a stream is left unfinished, and so its connection is dropped."""
        if not self.answering:
            await error_response(error)(self._scope, self._receive, self._send)
        elif self._streaming:
            await self._send({"type": "http.response.body", "body": event(error_body(error))})

    async def _pass_on(self, answer: aiohttp.ClientResponse) -> None:
        headers = [(name, value) for name, value in answer.raw_headers if name.lower() not in OWN_HEADERS]
        self.answering, self._streaming = True, answer.content_type == "text/event-stream"
        await self._send({"type": "http.response.start", "status": answer.status, "headers": headers})
        held = b""
        async for chunk in answer.content.iter_any():
            if self._streaming:  # whole events only, so that an error can follow any of them
                events, end, held = (held + chunk).rpartition(b"\n\n")
                chunk = events + end
            await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
        self._streaming = False
        await self._send({"type": "http.response.body", "body": held})

    async def _body(self) -> AsyncIterator[bytes]:
        yield bytes(self._peeked)
        while not self._body_read.is_set():
            yield await self._read()

    async def _read(self) -> bytes:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        if not message.get("more_body"):
            self._body_read.set()
        return bytes(message.get("body", b""))
