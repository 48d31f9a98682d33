"""Lorakeet under test: one model with its adapters and serve options."""

import gc
import os
import platform
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import transformers

import exactness
import limits
import serving
from load import Target
from lorakeet.adapters.stored import is_labml_base
from lorakeet.runtime.device import usable_cores
from making import GEOMETRIES, Adapters, adapter_parameters, make_model
from report import Row, add_limit
from workloads import Workload

MAX_ADAPTER_BYTES = 16 << 30  # on disk, for one workload


class Subject:
    """Call `check` first: it learns the device and type that the options come to, and fills the compile caches."""

    def __init__(self, model: str, cache: Path, tokenizer: str | None, options: list[str]) -> None:
        transformers.logging.disable_progress_bar()
        if model in GEOMETRIES:
            model = str(make_model(model, cache, tokenizer))
        elif tokenizer:
            options = ["--tokenizer", tokenizer, *options]
        self.model, self._options = model, options
        self.adapters = Adapters(model, cache)
        self._spec = self.adapters.spec

    def check(self) -> dict[str, Any]:
        _release_gpu_memory()
        [adapter] = self.adapters.make("check", 1)
        with serving.serve(self.model, self._options, [adapter]) as (server, health):
            served = exactness.ask(server.url, adapter.name)
        int8 = "LORAKEET_QUANTIZE" in os.environ or any(option.startswith("--quantize") for option in self._options)
        self.engine = health | {"int8": int8}
        versions = {"python": platform.python_version(), "torch": torch.__version__}
        compiler = "numba" if health["device"] == "cpu" else "triton"
        return {
            "versions": versions | {name: version(name) for name in (compiler, "transformers", "peft", "lorakeet")},
            "check": exactness.check(served, self.model, adapter, self._spec, self.engine),
        }

    def measure_machine(self) -> dict[str, Any]:
        _release_gpu_memory()
        self._machine = limits.measure_machine(self.engine["device"], self.engine["dtype"])
        return {"machine": {"name": _device_name(self.engine["device"])} | asdict(self._machine)}

    def obstacle(self, workload: Workload) -> str | None:
        if workload.context > self.engine["context"]:
            return f"it needs a context of {workload.context:,} tokens, and the model has {self.engine['context']:,}"
        if workload.kind == "labml" and not is_labml_base(self._spec):
            return "labml adapters are for GPT-2"
        size = sum(2 * adapter_parameters(self._spec, workload.kind, index) for index in range(workload.adapters))
        return f"its adapters would take {size / 1e9:.0f} GB of disk" if size > MAX_ADAPTER_BYTES else None

    def make_adapters(self, workloads: Iterable[Workload]) -> list[Path]:
        return sorted({folder for each in workloads for folder in self.adapters.make(each.kind, each.adapters)})

    @contextmanager
    def serve(self, workloads: Collection[Workload]) -> Iterator[tuple[Target, dict[str, Any]]]:
        adapters, chat = self.make_adapters(workloads), any("chat" in each.route for each in workloads)
        _release_gpu_memory()
        with serving.serve(self.model, self._options, adapters, chat) as (server, health):
            figures = health | {"resident_bytes": serving.resident_bytes_at_rest(server)}
            yield Target(server.url, health["model"]), figures

    def with_limit(self, row: Row, workload: Workload) -> Row:
        add_limit(row, *limits.workload_limit(self._machine, self._spec, self.engine, workload))
        return row


def _release_gpu_memory() -> None:
    """The server sizes itself by what is free."""
    gc.collect()
    torch.cuda.empty_cache()


def _device_name(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    description = Path("/proc/cpuinfo")
    named = description.exists() and re.search(r"model name\s*: (.*)", description.read_text())
    return f"{named[1] if named else platform.machine()}, {usable_cores()} cores"
