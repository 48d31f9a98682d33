"""What surrounds every request: an id, the access check, the body's limit, errors as JSON, and a log line.

It is plain ASGI, because Starlette's BaseHTTPMiddleware hides disconnects and puts a queue in every event's way.
"""

import logging
import re
import secrets
from collections.abc import Awaitable
from time import monotonic
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lorakeet.api.access import Access
from lorakeet.api.bodies import error_response
from lorakeet.api.logs import CLIENT_LEFT, RequestRecord
from lorakeet.api.metrics import Metrics
from lorakeet.errors import LorakeetError, TooLargeError

logger = logging.getLogger(__name__)

GENERATING_PATHS = ("/generate", "/generate/stream", "/v1/completions", "/v1/chat/completions")
POLLED_PATHS = ("/health", "/metrics")
UPLOAD_PATH = re.compile(r"/adapters/[^/]+")
REQUEST_ID = re.compile(rb"[\w.-]{1,64}")


class Gate:
    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics, max_body: int) -> None:
        self._app, self._access, self._metrics, self._max_body = app, access, metrics, max_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = dict(scope["headers"])
        offered = headers.get(b"x-request-id", b"")
        record = RequestRecord(offered.decode() if REQUEST_ID.fullmatch(offered) else secrets.token_hex(8))
        scope["lorakeet.record"] = record
        path = scope["path"].removeprefix(scope.get("root_path", ""))

        def send_with_id(message: Message) -> Awaitable[None]:
            if record.status is None:
                record.status = message["status"]
                added = [(b"x-request-id", record.id.encode()), (b"x-content-type-options", b"nosniff")]
                message = {**message, "headers": [*message.get("headers", ()), *added]}
            return send(message)

        try:
            self._access.check(scope["method"], path, headers)
            if not UPLOAD_PATH.fullmatch(path):  # which has a limit of its own
                receive = self._limited(receive, int(headers.get(b"content-length", 0)))
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            record.status = CLIENT_LEFT
        except Exception as error:
            if not isinstance(error, LorakeetError):
                logger.exception("unexpected error", extra={"fields": {"request_id": record.id}})
                error = LorakeetError(f"The server failed. Its log has the cause, under the request id {record.id}.")
            if record.status is None:
                await error_response(error)(scope, receive, send_with_id)
        finally:
            self._account(scope["method"], path, record)

    def _limited(self, receive: Receive, declared_size: int) -> Receive:
        received = 0

        def check(size: int) -> None:
            if size > self._max_body:
                raise TooLargeError(f"The body is larger than the limit of {self._max_body:,} bytes (--max-body).")

        async def counting_receive() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            check(received)
            return message

        check(declared_size)
        return counting_receive

    def _account(self, method: str, path: str, record: RequestRecord) -> None:
        seconds, status, generation = monotonic() - record.arrived_at, record.status or CLIENT_LEFT, record.generation
        fields: dict[str, Any] = {"request_id": record.id, "method": method, "path": path[:200], "status": status}
        if generation is not None:
            self._metrics.outcomes[generation.outcome] += 1
            self._metrics.duration.observe(seconds)
            fields |= {"outcome": generation.outcome, **generation.usage()}
            if generation.adapter_label is not None:
                fields["adapter"] = generation.adapter_label
        elif path in GENERATING_PATHS:
            self._metrics.outcomes[
                {503: "overloaded", 500: "error", CLIENT_LEFT: "cancelled"}.get(status, "refused")
            ] += 1
        level = logging.DEBUG if path in POLLED_PATHS and status == 200 else logging.INFO
        logger.log(level, "request", extra={"fields": fields | {"ms": round(1000 * seconds, 1)}})
