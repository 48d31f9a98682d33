"""Compares `--replicas 2` with two plain servers that take requests in turn, on the same store.

    python bench/routing.py [GEOMETRY] [-- SERVE OPTIONS]

Each replica has room for 100 of 200 adapters. It prints the share of requests that found their adapter loaded, the time
to the first token of a lone request, and the throughput of 32 clients.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import aiohttp
import psutil
import uvloop

from load import Target, _exchange, request_body, summarize
from making import GEOMETRIES, Adapters, make_model
from support.adapters import upload
from support.server import Server, running_server
from workloads import Workload

ADAPTERS, ROOM, REPLICAS = 200, 100, 2
CHURN = Workload(clients=8, adapters=ADAPTERS, prompt_tokens=8, new_tokens=4, rounds=125)
LONE = Workload(clients=1, adapters=1, prompt_tokens=32, new_tokens=4, rounds=100)
CROWD = Workload(clients=32, adapters=32, prompt_tokens=32, new_tokens=128, rounds=2)
RUNS = 3


def send(servers: Sequence[Server], workload: Workload, draws: Iterator[int] | None = None) -> dict[str, float]:
    """`draws` gives each request's adapter; without it a client keeps to one."""
    urls, exchanges = itertools.cycle(server.url for server in servers), []

    async def one_client(http: aiohttp.ClientSession, client: int) -> None:
        for _ in range(workload.rounds):
            body = request_body(Target("", ""), workload, [], next(draws) if draws else client)
            exchanges.append(await _exchange(http, next(urls) + workload.route, body, client))

    async def all_clients() -> None:
        async with aiohttp.ClientSession() as http:
            await asyncio.gather(*(one_client(http, client) for client in range(workload.clients)))

    uvloop.run(all_clients())
    return summarize(exchanges)


def total(servers: Sequence[Server], metric: str) -> float:
    return sum(value for server in servers for name, value in server.metrics().items() if name.startswith(metric))


def loaded_share(servers: Sequence[Server], weights: list[float] | None) -> float:
    """After as many requests again to settle the caches. Both routes get the same draws."""
    requests = CHURN.clients * CHURN.rounds
    draws = iter(random.Random(0).choices(range(ADAPTERS), weights, k=2 * requests))
    send(servers, CHURN, draws)
    before = total(servers, "lorakeet_adapter_loads_total")
    send(servers, CHURN, draws)
    return 1 - (total(servers, "lorakeet_adapter_loads_total") - before) / requests


def measure(servers: Sequence[Server]) -> dict[str, str]:
    uniform, zipf = loaded_share(servers, None), loaded_share(servers, CHURN.adapter_weights)
    resident = total(servers, "lorakeet_adapters_resident")
    send(servers, replace(CROWD, rounds=1))
    lone = send(servers, LONE)
    rates = [send(servers, CROWD)["tokens_per_s"] for _ in range(RUNS)]
    return {
        "adapter already loaded, uniform": f"{uniform:.1%}",
        "adapter already loaded, Zipf": f"{zipf:.1%}",
        "adapters resident": f"{resident:.0f}",
        "first token, median ms": f"{lone['first_token_ms_p50']:.1f}",
        "first token, p99 ms": f"{lone['first_token_ms_p99']:.1f}",
        "tokens a second": f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})",
    }


def fill_store(model: Path, options: list[str], folders: list[Path]) -> int:
    """Returns the room that one adapter takes on the device."""
    with running_server(model, *options) as server:
        for folder in folders:
            upload(server.http, folder.name, folder).raise_for_status()
        server.generate(prompt="", adapter=folders[0].name, max_tokens=4)
        return int(total([server], "lorakeet_adapter_memory_bytes"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("geometry", nargs="?", default="tiny", choices=GEOMETRIES)
    parser.add_argument("options", nargs="*", help="for every server")
    arguments, cache = parser.parse_args(), Path.home() / ".cache/lorakeet-bench"
    model = make_model(arguments.geometry, cache, None)
    threads = max(1, (psutil.cpu_count(logical=False) or 1) // REPLICAS)
    with tempfile.TemporaryDirectory() as store:
        options = ["--store", store, "--device", "cpu", "--threads", threads, "--log-level", "warning"]
        options += arguments.options
        size = fill_store(model, options, Adapters(str(model), cache).make("a", ADAPTERS))
        options += ["--adapter-memory", ROOM * size + size // 2]
        with ExitStack() as stack:
            in_turn = measure([stack.enter_context(running_server(model, *options)) for _ in range(REPLICAS)])
        with running_server(model, *options, "--replicas", REPLICAS) as fleet:
            routed = measure([fleet])
    print(f"{'':34}{'round-robin':>28}{'Ray Serve':>28}")
    for row, figure in in_turn.items():
        print(f"{row:34}{figure:>28}{routed[row]:>28}")


if __name__ == "__main__":
    main()
