"""Runs a job for one HTTP request, and sends the answer whole or as server-sent events."""

import asyncio
from abc import ABC, abstractmethod
from typing import Any

from msgspec import Raw
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lorakeet.api.bodies import encode_json, error_body, json_response
from lorakeet.api.generation import Choice, Delta, Generation
from lorakeet.api.generator import Generator, Job
from lorakeet.api.logs import CLIENT_LEFT, RequestRecord

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold events back
]
MANY_SCORES = 64  # after writing out more than this, let other streams have a turn


class Format(ABC):
    """A route's way of writing an answer."""

    @abstractmethod
    def part(self, generation: Generation, choice: Choice, delta: Delta) -> Any:
        """What there is to say about one choice: all of it, or in a stream what is new."""

    @abstractmethod
    def whole(self, generation: Generation, parts: list[Raw]) -> Any: ...

    def event(self, part: Any) -> Any:
        return part

    def farewell(self, generation: Generation) -> bytes:
        """What follows the last event of a stream that ended well."""
        return b""


def event(content: Any) -> bytes:
    return b"data: %b\n\n" % encode_json(content)


class Reply(Response):
    """The job starts and ends inside `__call__`, so that nothing can come between taking and releasing."""

    def __init__(self, generator: Generator, job: Job, form: Format, stream: bool) -> None:
        super().__init__()
        self._generator, self._job, self._format, self._streams = generator, job, form, stream
        self._settings = generator.settings
        self._events = 0
        self._sending = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record: RequestRecord = scope["lorakeet.record"]
        response: Response | None = None
        # A timeout that ends when the client leaves, so that this interrupts preparing as well as generating.
        try:
            async with asyncio.timeout(None) as presence:
                watcher = asyncio.create_task(_expire_on_disconnect(receive, presence))
                try:
                    async with self._generator.run(self._job, record.arrived_at) as generation:
                        record.generation = generation
                        response = await (
                            self._stream(generation, send) if self._streams else self._collect(generation)
                        )
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not presence.expired():
                raise
            response = None if record.status else Response(status_code=CLIENT_LEFT)
        if response is not None:
            await response(scope, receive, send)

    async def _collect(self, generation: Generation) -> Response:
        while generation.unfinished and not generation.closed:
            await generation.woken()
        if generation.error is not None:
            raise generation.error
        parts = []
        for choice in generation.choices:
            delta = choice.take()
            parts.append(Raw(encode_json(self._format.part(generation, choice, delta))))
            if len(delta.scores) + len(choice.prompt_scores) > MANY_SCORES:
                await asyncio.sleep(0)
        return json_response(self._format.whole(generation, parts))

    async def _stream(self, generation: Generation, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            async with asyncio.timeout(None) as patience:
                pulse = asyncio.create_task(self._pulse(generation, patience))
                try:
                    await self._send_events(generation, send)
                finally:
                    pulse.cancel()
        except TimeoutError:
            generation.close()  # and the server drops a connection whose answer is left unfinished

    async def _send_events(self, generation: Generation, send: Send) -> None:
        form, news = self._format, generation.news
        while news or (generation.unfinished and not generation.closed):
            if not news:
                self._sending = False
                await generation.woken()
                self._sending = True
            if news:
                choice = news.pop(0)
                delta = choice.take()
                body = event(form.event(form.part(generation, choice, delta)))
                if len(delta.scores) > MANY_SCORES or (delta.first and choice.prompt_scores):
                    await asyncio.sleep(0)
            else:
                body = b"" if generation.closed else b": keep-alive\n\n"
            self._events += 1
            await send({"type": "http.response.body", "body": body, "more_body": True})
        body = event(error_body(generation.error)) if generation.error is not None else form.farewell(generation)
        await send({"type": "http.response.body", "body": body})

    async def _pulse(self, generation: Generation, patience: asyncio.Timeout) -> None:
        """Sees to a stream on which nothing moves. A timer for each event would cost more than the event."""
        interval = min(self._settings.keep_alive, self._settings.client_timeout)
        events, blocked_seconds = 0, 0.0
        while blocked_seconds < self._settings.client_timeout:
            await asyncio.sleep(interval)
            if events != self._events:
                events, blocked_seconds = self._events, 0.0
            elif self._sending:
                blocked_seconds += interval
            else:
                events += 1  # the comment is no sign of life
                generation.wake()
        patience.reschedule(0)


async def _expire_on_disconnect(receive: Receive, presence: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    presence.reschedule(0)
