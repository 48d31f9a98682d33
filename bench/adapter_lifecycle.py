"""Measures what adapters cost outside a step, on GPT-2 with adapters that the real PEFT and labml-nn make.

    python bench/adapter_lifecycle.py [upload] [stored] [rounds] [variants]

upload    from the start of a 10 MB upload to the first token from it
stored    start-up, and throughput on 16 adapters, with those alone and with 10,000 in the store
rounds    memory, descriptors and disk over 500 rounds of upload, generate and delete
variants  throughput of a batch with every kind of adapter, against one of plain adapters
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import transformers

from serving import resident_bytes_at_rest
from support.adapters import make_labml, make_peft, peft_variants, upload
from support.server import running_server

MIB = 1 << 20
RANK = 16  # on every linear layer of GPT-2's blocks, that is 9.4 MB in float32
STRENGTH = 0.002
PROMPT_TOKENS = NEW_TOKENS = 32


class Bench:
    def __init__(self, options, folder):
        self.options, self.folder = options, folder
        self.model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
        self.plain = self.make_peft("plain")
        self._weights = (self.plain / "adapter_model.safetensors").read_bytes()
        self._config = json.loads((self.plain / "adapter_config.json").read_text())

    def make_peft(self, name, **options):
        make_peft(self.model, self.folder / name, strength=STRENGTH, **{"r": RANK} | options)
        return self.folder / name

    def serve(self, *options):
        return running_server(self.options.model, "--dtype", self.options.dtype, *options)

    def upload_plain(self, server, name, number):
        """Each number gives another version, which shares nothing with the others in any cache."""
        config = json.dumps(self._config | {"lora_alpha": RANK + number / 1000})
        files = [("files", ("adapter_config.json", config)), ("files", ("adapter_model.safetensors", self._weights))]
        server.http.post(f"/adapters/{name}", files=files).raise_for_status()

    def tokens_per_second(self, server, names):
        """One client for each name. The median of the runs, after one that loads the adapters."""

        def ask(name):
            prompt = random.choices(range(self.model.config.vocab_size), k=PROMPT_TOKENS)
            return len(
                server.generate(prompt=prompt, adapter=name, max_tokens=NEW_TOKENS, ignore_eos=True)["token_ids"]
            )

        rates = []
        with ThreadPoolExecutor(len(names)) as clients:
            for _ in range(1 + self.options.runs):
                started = time.perf_counter()
                rates.append(sum(clients.map(ask, names)) / (time.perf_counter() - started))
        return statistics.median(rates[1:])


def upload_to_first_token(bench):
    uploads, totals = [], []
    with bench.serve() as server:
        for number in range(20):
            started = time.perf_counter()
            bench.upload_plain(server, f"a{number}", number)
            uploads.append(1000 * (time.perf_counter() - started))
            with server.stream(prompt="Once upon a time", adapter=f"a{number}", max_tokens=1) as events:
                assert next(events)["token_ids"]
                totals.append(1000 * (time.perf_counter() - started))
        size = server.http.get("/adapters/a0").json()["size_bytes"]
    print(f"upload of {size / 1e6:.1f} MB: median {statistics.median(uploads):.0f} ms, worst {max(uploads):.0f} ms")
    print(f"to the first token: median {statistics.median(totals):.0f} ms, worst {max(totals):.0f} ms")


def many_stored(bench):
    store, names = bench.folder / "store", [f"a{number}" for number in range(16)]
    with bench.serve("--store", store) as server:
        for number, name in enumerate(names):
            bench.upload_plain(server, name, number)
    for count in (len(names), bench.options.stored):
        # The further names are hard links to the first sixteen's files, which saves 94 GB of disk.
        for number in range(len(names), count):
            (file,) = (store / "adapters" / names[number % len(names)]).iterdir()
            (store / "adapters" / f"a{number}").mkdir()
            (store / "adapters" / f"a{number}" / file.name).hardlink_to(file)
        started = time.perf_counter()
        with bench.serve("--store", store) as server:
            start_up, rate = time.perf_counter() - started, bench.tokens_per_second(server, names)
            started = time.perf_counter()
            assert len(server.http.get("/adapters").json()["adapters"]) == count
            listing = time.perf_counter() - started
        print(f"{count:,} stored: start-up {start_up:.2f} s, {rate:.0f} tokens/s, first listing {listing:.2f} s")


def rounds(bench):
    total = bench.options.rounds
    with bench.serve() as server:
        for number in range(1, total + 1):
            bench.upload_plain(server, f"a{number}", number)
            server.generate(prompt="Once upon a time", adapter=f"a{number}", max_tokens=2)
            server.http.delete(f"/adapters/a{number}").raise_for_status()
            if number % max(1, total // 5) == 0:
                memory = resident_bytes_at_rest(server) / MIB
                # The store and the temporary files are both beside the log.
                files = [
                    path for path in server.log_file.parent.rglob("*") if path.is_file() and path != server.log_file
                ]
                print(
                    f"round {number}: {memory:.0f} MiB resident, {psutil.Process(server.process.pid).num_fds()} "
                    f"descriptors, {sum(path.stat().st_size for path in files):,} bytes in {len(files)} files, "
                    f"{len(server.metrics())} metric series"
                )


def all_variants(bench):
    sources = {
        name: bench.make_peft(f"variant-{name}", **options) for name, options in peft_variants(bench.model).items()
    }
    for name, full in (("labml-lora", False), ("labml-full", True)):
        sources[name] = bench.folder / f"{name}.pt"
        make_labml(bench.model, sources[name], full=full, r=RANK, strength=STRENGTH)
    plain = [f"a{number}" for number in range(len(sources))]
    with bench.serve() as server:
        for number, (name, source) in enumerate(sources.items()):
            upload(server.http, name, source).raise_for_status()
            bench.upload_plain(server, plain[number], number)
        usual, varied = bench.tokens_per_second(server, plain), bench.tokens_per_second(server, list(sources))
    print(f"{len(plain)} plain adapters: {usual:.0f} tokens/s; as many variants: {varied:.0f} ({varied / usual:.0%})")


PARTS = {"upload": upload_to_first_token, "stored": many_stored, "rounds": rounds, "variants": all_variants}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--model", default="openai-community/gpt2", help="any model of the GPT-2 family")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--runs", type=int, default=3, help="of each throughput measurement")
    parser.add_argument("--stored", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=500)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options, Path(folder))
        for part in options.parts or PARTS:
            PARTS[part](bench)


if __name__ == "__main__":
    main()
