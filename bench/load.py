"""The load client. It may share its cores with the server, so of each stream it parses only the last event."""

import asyncio
import json
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.pool import Pool
from typing import Any

import aiohttp
import uvloop

from workloads import Workload

CLIENTS_PER_PROCESS = 16
MAX_PROCESSES = min(16, max(1, (os.cpu_count() or 1) // 3))
REQUEST_SECONDS = 180

# With a space before it or without, each is one token for both GPT-2 and SmolLM2.
WORDS = """
    air apple arm back ball bank bar bed bird black blue board boat body book box boy bridge call camp car card case cat
    child class clock cloud cold color corn cut dark day deep dog door down dream drive earth east edge egg end eye face
    fall farm fast field fire fish floor food foot form free friend game glass gold green ground group hair half hand
    hard head heart high hill home horse hot ice iron key king land large law leaf left letter line list low map mark
    mind money moon mother name near net north note oil open page paper park part path plan plant play point power rain
    read red rest ring road rock room root round run sea seed ship short side sign sky sleep small song sound south
""".split()  # noqa: SIM905

# No answer can complete it, so all are as long as their twins, and they pass through every kind of value many times.
SCHEMA = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 40},
            "age": {"type": "integer", "minimum": 0, "maximum": 120},
            "role": {"enum": ["buyer", "seller", "agent"]},
            "active": {"type": "boolean"},
        },
        "required": ["name", "age", "role", "active"],
        "additionalProperties": False,
    },
}


class LoadError(Exception):
    """A request was refused or cut short, so there is no figure."""


@dataclass(frozen=True)
class Target:
    url: str
    base_name: str
    llamacpp: bool = False  # its server picks an adapter by number, in a field of its own


@dataclass(frozen=True)
class Exchange:
    client: int
    sent: float
    first_event: float | None  # None if the answer was not streamed
    ended: float
    prompt_tokens: int
    cached_tokens: int
    new_tokens: int


@contextmanager
def client_processes() -> Iterator[Pool]:
    """They are all up before the first request, so that none takes two shares of the clients in turn."""
    context = multiprocessing.get_context("spawn")
    started = context.Barrier(MAX_PROCESSES + 1)
    with context.Pool(MAX_PROCESSES, initializer=started.wait) as pool:
        started.wait(60)
        yield pool


def measure(pool: Pool, targets: list[Target], workload: Workload, runs: int) -> list[list[dict[str, float | None]]]:
    """For each server, the figures of each run after a round that warms it up. They take turns, as machines drift."""
    processes = max(1, min(workload.clients // CLIENTS_PER_PROCESS, MAX_PROCESSES))
    shares = [range(first, workload.clients, processes) for first in range(processes)]
    prefix = random.choices(WORDS, k=workload.prefix_tokens)

    def send(target: Target, rounds: int) -> list[Exchange]:
        parts = pool.starmap(_run_clients, [(target, workload, prefix, share, rounds) for share in shares], 1)
        return [exchange for part in parts for exchange in part if exchange.client in workload.counted_clients]

    for target in targets:
        send(target, rounds=1)
    by_run = [[summarize(send(target, workload.rounds)) for target in targets] for _ in range(runs)]
    return [list(figures) for figures in zip(*by_run, strict=True)]


def summarize(exchanges: list[Exchange]) -> dict[str, float | None]:
    seconds = max(each.ended for each in exchanges) - min(each.sent for each in exchanges)
    totals = {
        "new_tokens": sum(each.new_tokens for each in exchanges),
        "prompt_tokens": sum(each.prompt_tokens for each in exchanges),
        "cached_tokens": sum(each.cached_tokens for each in exchanges),
    }
    streamed = [each for each in exchanges if each.first_event is not None]
    waits = sorted(1e3 * (each.first_event - each.sent) for each in streamed)
    paces = [1e3 * (each.ended - each.first_event) / (each.new_tokens - 1) for each in streamed]
    return totals | {
        "tokens_per_s": totals["new_tokens"] / seconds,
        "prompt_tokens_per_s": totals["prompt_tokens"] / seconds,
        "first_token_ms_p50": statistics.median(waits) if streamed else None,
        "first_token_ms_p99": waits[len(waits) * 99 // 100] if streamed else None,
        "ms_per_token_p50": statistics.median(paces) if streamed else None,
    }


def request_body(target: Target, workload: Workload, prefix: list[str], client: int) -> dict[str, Any]:
    text = " ".join(prefix + random.choices(WORDS, k=workload.prompt_tokens))  # new each time, so never in a cache
    index = _adapter_index(workload, client)
    adapter = None if index is None else f"{workload.kind}{index}"
    body = {"max_tokens": workload.new_tokens, "ignore_eos": True, **workload.sampling}
    if workload.route.startswith("/generate"):
        return body | {"prompt": text, "adapter": adapter}
    body |= {"model": target.base_name, "stream": True, "stream_options": {"include_usage": True}}
    if adapter:
        body |= {"lora": [{"id": index, "scale": 1.0}]} if target.llamacpp else {"model": adapter}
    if client < workload.constrained:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}
    return body | ({"messages": [{"role": "user", "content": text}]} if "chat" in workload.route else {"prompt": text})


def _adapter_index(workload: Workload, client: int) -> int | None:
    if workload.zipf:
        return random.choices(range(workload.adapters), workload.adapter_weights)[0]
    return client % workload.adapters if workload.adapters else None


def _run_clients(target: Target, workload: Workload, prefix: list[str], clients: range, rounds: int) -> list[Exchange]:
    exchanges = []

    async def one_client(http: aiohttp.ClientSession, client: int) -> None:
        for _ in range(rounds):
            body = request_body(target, workload, prefix, client)
            exchanges.append(await _exchange(http, target.url + workload.route, body, client))

    async def all_clients() -> None:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=REQUEST_SECONDS)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
            await asyncio.gather(*(one_client(http, client) for client in clients))

    try:
        uvloop.run(all_clients())
    except (aiohttp.ClientError, TimeoutError) as error:  # aiohttp's errors cannot all be sent between processes
        raise LoadError(str(error) or f"A request took more than {REQUEST_SECONDS} s.") from None
    return exchanges


async def _exchange(http: aiohttp.ClientSession, url: str, body: dict[str, Any], client: int) -> Exchange:
    sent, first_event, chunks = time.monotonic(), None, []
    async with http.post(url, json=body) as response:
        if response.status != 200:
            raise LoadError(f"{url} answered {response.status}: {await response.text():.300}")
        streamed = response.content_type == "text/event-stream"
        async for chunk in response.content.iter_any():
            if streamed and first_event is None and b"data:" in chunk:
                first_event = time.monotonic()
            chunks.append(chunk)
    ended, answer = time.monotonic(), b"".join(chunks)
    last = _last_event(answer) if streamed else json.loads(answer)
    usage = last.get("usage") or {}
    if usage.get("completion_tokens") != body["max_tokens"]:
        raise LoadError(f"{url} was asked for {body['max_tokens']} tokens, and ended with {last!s:.300}")
    cached = (usage.get("prompt_tokens_details") or usage).get("cached_tokens") or 0
    return Exchange(client, sent, first_event, ended, usage["prompt_tokens"], cached, usage["completion_tokens"])


def _last_event(stream: bytes) -> dict[str, Any]:
    for line in reversed(stream.splitlines()):
        if line.startswith(b"data:") and not line.endswith(b"[DONE]"):
            return json.loads(line.removeprefix(b"data:"))
    return {}
