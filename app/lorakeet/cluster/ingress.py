"""The fleet's one address: an ASGI application that has Serve choose a replica, and relays the request to it."""

import asyncio
from collections.abc import Iterable
from typing import Any, cast

import aiohttp
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle, DeploymentResponseGenerator
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lorakeet.api.access import Access
from lorakeet.api.middleware import GENERATING_PATHS
from lorakeet.cluster.hints import routing_hint
from lorakeet.cluster.relay import Relay, replica_session
from lorakeet.cluster.replica import Ticket
from lorakeet.errors import LorakeetError, UnavailableError
from lorakeet.settings import Settings

REPLICA_WAIT_SECONDS = 20
RETRY_SECONDS = 0.05
REPLICA_LOST = "The replica that had this request was lost. Try again."


class Ingress:
    def __init__(self, replicas: DeploymentHandle[Any], settings: Settings) -> None:
        self._replicas = replicas
        self._access = Access.of(settings)
        self._base_name = settings.served_name or settings.model
        self._session = replica_session()
        self._closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def close(self) -> None:
        """Fails every open request."""
        if not self._closed.done():
            self._closed.set_exception(UnavailableError("The server is shutting down."))
            self._closed.exception()  # it may have no other reader
        await self._session.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        relay = Relay(scope, receive, send)
        try:
            # A request that will be refused gets no special treatment. The replica words, logs and counts the refusal.
            route = (scope["method"], scope["path"]) if self._is_allowed(scope) else ("", "")
            if route == ("GET", "/metrics"):
                await (await self._metrics())(scope, receive, send)
                return
            body = await relay.peek() if route[1] in GENERATING_PATHS else b""
            serving = asyncio.create_task(self._serve(relay, routing_hint(body, self._base_name)))
            await self._first(serving, asyncio.create_task(relay.until_client_leaves()))
        except ClientDisconnect:
            pass
        except LorakeetError as error:
            await relay.fail(error)

    def _is_allowed(self, scope: Scope) -> bool:
        try:
            self._access.check(scope["method"], scope["path"], dict(scope["headers"]))
        except LorakeetError:
            return False
        return True

    async def _serve(self, relay: Relay, hint: str) -> None:
        """A replica that is found dead before it has the request costs the client nothing."""
        replicas = self._replicas.options(method_name="ticket", multiplexed_model_id=hint, stream=True)
        deadline = asyncio.get_running_loop().time() + REPLICA_WAIT_SECONDS
        while True:
            call = cast(DeploymentResponseGenerator[Ticket], replicas.remote(hint))
            try:
                forwarding = asyncio.create_task(self._forward(relay, await _ticket(call, deadline)))
                await self._first(forwarding, asyncio.create_task(_until_replica_dies(call)))
                return
            except (RayError, aiohttp.ClientConnectorError):
                pass
            finally:
                if not relay.answering:  # or an unused ticket would count as work until it expired
                    call.cancel()
            await asyncio.sleep(RETRY_SECONDS)

    async def _forward(self, relay: Relay, ticket: Ticket) -> None:
        try:
            await relay.forward(self._session, ticket)
        except aiohttp.ClientConnectorError:
            raise
        except aiohttp.ClientError as error:
            raise UnavailableError(REPLICA_LOST) from error

    async def _first(self, *tasks: asyncio.Task[None]) -> None:
        """Ends as the first of them does, or as the ingress closes."""
        endings = [self._closed, *tasks]
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            next(ending for ending in endings if ending.done()).result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _metrics(self) -> Response:
        try:
            reports = await self._replicas.broadcast("metrics").results_async(
                timeout_s=REPLICA_WAIT_SECONDS, return_exceptions=True
            )
        except TimeoutError:
            raise UnavailableError(f"The replicas did not report within {REPLICA_WAIT_SECONDS} s.") from None
        registry = CollectorRegistry()
        registry.register(_FleetMetrics(dict(each for each in reports if not isinstance(each, BaseException))))
        return Response(await asyncio.to_thread(generate_latest, registry), media_type="text/plain; version=0.0.4")


async def _ticket(call: DeploymentResponseGenerator[Ticket], deadline: float) -> Ticket:
    try:
        async with asyncio.timeout_at(deadline):
            return await anext(call)
    except TimeoutError:
        raise UnavailableError(f"No replica was ready within {REPLICA_WAIT_SECONDS} s.") from None


async def _until_replica_dies(call: DeploymentResponseGenerator[Ticket]) -> None:
    """A machine that vanishes closes no connection, but Ray notices."""
    try:
        await anext(call, None)
    except RayError as error:
        raise UnavailableError(REPLICA_LOST) from error
    await asyncio.Future()  # the replica has finished, and the answer's end is on its way


class _FleetMetrics(Collector):
    """Every replica's series, told apart by a label."""

    def __init__(self, texts: dict[str, str]) -> None:
        self._texts = texts

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for replica, text in self._texts.items():
            for family in text_string_to_metric_families(text):
                into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    into.add_sample(sample.name, sample.labels | {"replica": replica}, sample.value)
        return merged.values()
