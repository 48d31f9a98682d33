"""uvicorn's HTTP, with limits on what comes before a request can be checked. Alone, it would take endless headers."""

import asyncio
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from lorakeet.api.bodies import encode_json, error_body
from lorakeet.errors import InvalidInputError, LorakeetError, TooLargeError

MAX_HEAD_BYTES = 64 << 10


class Connection(HttpToolsProtocol):
    def __init__(self, client_timeout: float, **options: Any) -> None:
        super().__init__(**options)
        self._client_timeout = client_timeout
        self._room = MAX_HEAD_BYTES  # for bytes that are no body's, which the parser keeps
        self._in_head = False
        self._deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._limit_the_wait()

    def connection_lost(self, exc: Exception | None) -> None:
        self._clear_deadline()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            part, data = data[: self._room], data[self._room :]
            self._room -= len(part)
            super().data_received(part)
            if not self._room:
                error = TooLargeError(f"The address and headers are larger than the limit of {MAX_HEAD_BYTES:,} bytes.")
                self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, error)
        if not self._answering:
            self._limit_the_wait()

    def on_message_begin(self) -> None:
        self._in_head = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._room, self._in_head = MAX_HEAD_BYTES, False
        self._clear_deadline()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._room = MAX_HEAD_BYTES
        super().on_body(body)

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _limit_the_wait(self) -> None:
        if not self._in_head:  # new, or past a refused body. uvicorn's idle timer runs only straight after an answer
            self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.transport.close)
        elif self._deadline is None:
            error = InvalidInputError(f"The request's headers did not arrive within {self._client_timeout:g} s.")
            self._deadline = self.loop.call_later(self._client_timeout, self._refuse, HTTPStatus.REQUEST_TIMEOUT, error)

    def _clear_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None

    def _refuse(self, status: HTTPStatus, error: LorakeetError) -> None:
        if self._in_head and not (self._answering or self.transport.is_closing()):
            body = encode_json(error_body(error))
            head = f"HTTP/1.1 {status} {status.phrase}\r\ncontent-type: application/json\r\nconnection: close\r\n"
            self.transport.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
        self.transport.close()
