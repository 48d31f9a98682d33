"""Treats a server badly for some minutes, and checks that nothing goes wrong or piles up.

    python bench/soak.py --minutes 10

Clients ask for a mix of adapters, hang up, and send bad requests, while adapters are replaced and deleted. Each answer
is compared with that of the same request run alone. Then fresh servers get ten times the usual queue, adapters and
prompt length. The exit status is 1 if any check fails.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import numpy as np
import psutil
from safetensors.numpy import save

from lorakeet.checkpoint.locate import open_checkpoint

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.server import GAUGES, running_server

MIB = 1 << 20
TOLERANCE = 1e-3
NAMES = [f"a{index}" for index in range(8)]
RANKS = (4, 8, 16, 8, 32, 4, 8, 16, 8, 64)  # one for each content that a name may be given
SAMPLINGS = ({"temperature": 0}, {"temperature": 0.8, "top_k": 40, "top_p": 0.95}, {"repetition_penalty": 1.3})
BAD_FIELDS = (
    {"prompt": [-1]},
    {"prompt": []},
    {"prompt": " " * 200_000 + "x"},
    {"max_tokens": 10**9},
    {"temperature": float("nan")},
    {"adapter": "nobody"},
    {"regex": "("},
    {"colour": "green"},
)
SLACK = 1.5  # how far past ten times the time or memory of ten times the work may go
MEMORY_NOISE = 16 * MIB


def make_adapter(spec, seed, rank):
    """The two files of a PEFT adapter on every linear layer of the blocks."""
    rng, tensors = np.random.default_rng(seed), {}
    for module in (module for block in spec.blocks for module in block.modules if module.kind == "linear"):
        for side, shape in (("A", (rank, module.inputs)), ("B", (module.outputs, rank))):
            tensors[f"base_model.model.{module.name}.lora_{side}.weight"] = 0.03 * rng.standard_normal(shape, "f4")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    return {"adapter_config.json": json.dumps(config).encode(), "adapter_model.safetensors": save(tensors)}


def random_prompt(spec, rng, length):
    return [rng.randrange(spec.vocab_size) for _ in range(length)]


class Client:
    def __init__(self, server, http):
        self.server, self.http = server, http
        self._process = psutil.Process(server.process.pid)

    async def upload(self, name, files):
        form = aiohttp.FormData()
        for file_name, content in files.items():
            form.add_field("files", content, filename=file_name)
        async with self.http.post(f"/adapters/{name}", data=form, raise_for_status=True) as response:
            return (await response.json())["version"]

    async def delete(self, name):
        async with self.http.delete(f"/adapters/{name}") as response:
            return response.status

    async def generate(self, body, stream=False):
        """The status, and the answer or its error. A stream's events are added up."""
        async with self.http.post("/generate/stream" if stream else "/generate", json=body) as response:
            if response.status != 200 or not stream:
                return response.status, await response.json()
            lines = (await response.read()).splitlines()
        events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]
        if "error" in events[-1]:
            return 500, events[-1]
        lists = {key: [item for event in events for item in event[key]] for key in ("token_ids", "top_logprobs")}
        return 200, events[-1] | lists | {"text": "".join(event["text"] for event in events)}

    async def must_generate(self, body):
        status, answer = await self.generate(body)
        assert status == 200, answer
        return answer

    def memory(self):
        return sum(each.memory_info().rss for each in (self._process, *self._process.children()))


@asynccontextmanager
async def fresh_server(model):
    with running_server(model, "--dtype", "float32", "--log-level", "warning") as server:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
        async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout) as http:
            yield Client(server, http)


def compare(body, answer, solo):
    """Returns "same", "wrong", or "tie" if the tokens part where rounding may have decided."""
    rows = zip(answer["token_ids"], solo["token_ids"], answer["top_logprobs"], solo["top_logprobs"], strict=False)
    for token, solo_token, top, solo_top in rows:
        if any(
            abs(ours["logprob"] - theirs["logprob"]) > TOLERANCE for ours, theirs in zip(top, solo_top, strict=True)
        ):
            return "wrong"
        if token != solo_token:
            clear_winner = body.get("temperature") == 0 and top[0]["logprob"] - top[1]["logprob"] > TOLERANCE
            return "wrong" if clear_winner else "tie"
    return "same" if (answer["token_ids"], answer["text"]) == (solo["token_ids"], solo["text"]) else "wrong"


class Soak:
    def __init__(self, client, spec):
        self.client, self.rng = client, random.Random(0)
        self.contents = [make_adapter(spec, seed, rank) for seed, rank in enumerate(RANKS)]
        self.cases = [
            {"prompt": random_prompt(spec, self.rng, length), "max_tokens": 16, "seed": length, "logprobs": 2}
            | sampling
            for length, sampling in zip((3, 17, 40, 64, 90, 150), SAMPLINGS * 2, strict=True)
        ]
        self.solo = {}  # by version and case
        self.counts, self.tied_cases, self.memory = Counter(), set(), []
        self.running = True
        self.typical_seconds = 0.1

    async def prepare(self):
        for files in (None, *self.contents):
            version = files and await self.client.upload("solo", files)
            for index, case in enumerate(self.cases):
                self.solo[version, index] = await self.client.must_generate(case | {"adapter": files and "solo"})
        await self.client.delete("solo")
        for name, files in zip(NAMES, self.contents, strict=False):
            await self.client.upload(name, files)

    async def ask(self):
        while self.running:
            index, stream, luck = self.rng.randrange(len(self.cases)), self.rng.random() < 0.7, self.rng.random()
            body = self.cases[index] | {"adapter": self.rng.choice([None, *NAMES])}
            if luck < 0.05:
                status, _ = await self.client.generate(body | self.rng.choice(BAD_FIELDS), stream)
                self.counts["bad request refused" if 400 <= status < 500 else "FAILED bad request"] += 1
            elif luck < 0.25:
                await self.hang_up(body, stream)
            else:
                started = time.monotonic()
                status, answer = await self.client.generate(body, stream)
                self.judge(index, body, status, answer)
                if status == 200:
                    self.typical_seconds += 0.05 * (time.monotonic() - started - self.typical_seconds)

    async def hang_up(self, body, stream):
        """At any point of a request's life: queued, in prefill or in decode."""
        request = self.client.generate(body | {"max_tokens": 100, "ignore_eos": True}, stream)
        try:
            await asyncio.wait_for(request, self.rng.random() * self.typical_seconds)
        except TimeoutError:
            self.counts["hung up"] += 1

    def judge(self, index, body, status, answer):
        if status != 200:
            self.counts[{404: "adapter was deleted", 503: "busy"}.get(status, f"FAILED with {status}")] += 1
            return
        name, _, version = (answer["adapter"] or "").partition("@")
        verdict = (
            compare(body, answer, self.solo[version or None, index]) if (name or None) == body["adapter"] else "wrong"
        )
        self.counts[{"same": "same as alone", "tie": "parted at a tie", "wrong": "FAILED wrong answer"}[verdict]] += 1
        if verdict == "tie":
            self.tied_cases.add((version, index))

    async def change_adapters(self):
        while self.running:
            name = self.rng.choice(NAMES)
            if self.rng.random() < 0.3:
                self.counts["deleted" if await self.client.delete(name) == 204 else "FAILED deletion"] += 1
                await asyncio.sleep(0.2)
            await self.client.upload(name, self.rng.choice(self.contents))
            self.counts["uploaded"] += 1
            await asyncio.sleep(0.5)

    async def watch(self, seconds):
        for done in range(1, 61):
            await asyncio.sleep(seconds / 60)
            self.memory.append(self.client.memory())
            if done % 6 == 0:
                print(
                    f"{done * seconds / 60:5.0f} s  {self.memory[-1] // MIB} MiB  {self.counts.total():,} done",
                    flush=True,
                )
        self.running = False


async def soak(model, spec, clients, minutes):
    async with fresh_server(model) as client:
        run = Soak(client, spec)
        await run.prepare()
        await asyncio.gather(run.watch(60 * minutes), run.change_adapters(), *(run.ask() for _ in range(clients)))
        await asyncio.sleep(1)
        metrics, log = client.server.metrics(), client.server.log()
    print(*(f"{count:9,}  {what}" for what, count in run.counts.most_common()), sep="\n")
    middle, end = max(run.memory[20:40]), max(run.memory[40:])
    return {
        "every answer right, every error expected": not any("FAILED" in what for what in run.counts),
        # A draw can fall on the edge between two tokens, but hardly in more than one of these few requests.
        f"{len(run.tied_cases)} of {len(run.solo)} requests ever parted at a tie": len(run.tied_cases) <= 1,
        "gauges at rest": not any(metrics[gauge] for gauge in GAUGES),
        "no error in the log": "ERROR" not in log and "Traceback" not in log,
        f"memory level: {middle // MIB} MiB in the middle third, {end // MIB} MiB in the last": (
            end <= 1.02 * middle + MEMORY_NOISE
        ),
    }


async def cost(client, work):
    """The seconds that `work` takes, and the most memory seen meanwhile."""
    task, started, peak = asyncio.create_task(work), time.monotonic(), 0
    while not (await asyncio.wait([task], timeout=0.1))[0]:
        peak = max(peak, client.memory())
    await task
    return time.monotonic() - started, max(peak, client.memory())


async def scaling(model, spec, clients):
    rng = random.Random(1)

    def ask(client, length, **fields):
        body = {"prompt": random_prompt(spec, rng, length), "max_tokens": 4, "ignore_eos": True}
        return client.must_generate(body | fields)

    async def queue(client, times):
        await asyncio.gather(*(ask(client, 8) for _ in range(times * clients)))

    async def adapters(client, times):
        names = [f"a{rng.getrandbits(32)}" for _ in range(times * len(NAMES))]
        for name in names:
            await client.upload(name, make_adapter(spec, int(name[1:]), rank=8))
        await asyncio.gather(*(ask(client, 8, adapter=name) for name in names))

    async def prompt_length(client, times):
        await asyncio.gather(*(ask(client, times * (min(spec.context, 1024) - 4) // 10) for _ in range(8)))

    checks = {}
    for work in (queue, adapters, prompt_length):
        async with fresh_server(model) as client:
            await ask(client, 8)
            idle = client.memory()
            (seconds, peak), (seconds_10, peak_10) = [await cost(client, work(client, times)) for times in (1, 10)]
        grown, grown_10 = peak - idle, peak_10 - idle
        figures = f"{seconds:.2f} s to {seconds_10:.2f} s, +{grown // MIB} MiB to +{grown_10 // MIB} MiB"
        linear = seconds_10 <= 10 * SLACK * seconds and grown_10 <= 10 * SLACK * grown + MEMORY_NOISE
        checks[f"ten times the {work.__name__.replace('_', ' ')}: {figures}"] = linear
    return checks


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--minutes", type=float, default=10, help="0 skips to the scaling checks")
    parser.add_argument("--clients", type=int, default=64)
    args = parser.parse_args()
    spec = open_checkpoint(args.model)[1].spec
    checks = asyncio.run(soak(args.model, spec, args.clients, args.minutes)) if args.minutes else {}
    checks |= asyncio.run(scaling(args.model, spec, args.clients))
    print(*(f"{'ok    ' if passed else 'FAILED'}  {check}" for check, passed in checks.items()), sep="\n")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
