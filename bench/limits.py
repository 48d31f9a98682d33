"""How fast this machine reads memory and multiplies matrices, and the most that this allows a workload."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from lorakeet.runtime.device import usable_cores
from lorakeet.spec import ModelSpec
from making import adapter_parameters, block_linears
from workloads import Workload

TRIALS = 8


@dataclass(frozen=True)
class Machine:
    bytes_per_s: float
    flops: float


def measure_machine(device: str, dtype: str) -> Machine:
    """A limit that is too low flatters the server, so each is the best trial of the best way in the libraries."""
    kind = getattr(torch, dtype)
    return _measure_cpu(kind) if device == "cpu" else _measure_gpu(torch.device(device), kind)


def _measure_gpu(device: torch.device, dtype: torch.dtype) -> Machine:
    def finish() -> None:
        torch.cuda.synchronize(device)

    memory = torch.ones(1 << 30, device=device)
    square = torch.randn(8192, 8192, device=device, dtype=dtype)
    reads = _best_rate(memory.nbytes, memory.sum, lambda: memory.dot(memory), finish=finish, repeats=5)
    return Machine(reads, _best_rate(2 * len(square) ** 3, lambda: square @ square, finish=finish, repeats=5))


def _measure_cpu(dtype: torch.dtype) -> Machine:
    torch.set_num_threads(usable_cores())
    memory = np.ones((1 << 17, 1024), np.float32)  # from NumPy, which asks for huge pages as the server does
    square = np.random.default_rng(0).standard_normal((1536 if usable_cores() < 8 else 4096,) * 2, np.float32)
    rows, matrices = torch.from_numpy(memory), [torch.from_numpy(square)]
    if dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported():  # elsewhere it is widened to float32
        matrices.append(matrices[0].bfloat16())
    if torch.backends.mkldnn.is_available():  # the default library leaves half of an AMD processor's AVX-512 unused
        matrices.append(matrices[0].to_mkldnn())
    work = 2 * len(square) ** 3
    # All of torch's trials come before NumPy's, since each library's threads spin for a while after a call.
    reads = _best_rate(memory.nbytes, rows.sum, lambda: rows @ rows[0])
    flops = max(_best_rate(work, partial(F.linear, matrix, matrix)) for matrix in matrices)
    return Machine(
        max(reads, _best_rate(memory.nbytes, lambda: memory @ memory[0])),
        max(flops, _best_rate(work, lambda: square @ square)),
    )


def _best_rate(
    work: int, *ways: Callable[[], Any], finish: Callable[[], None] = lambda: None, repeats: int = 1
) -> float:
    def seconds(way: Callable[[], Any]) -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            way()
        finish()
        return time.perf_counter() - started

    return work * repeats / min(seconds(way) for way in ways for _ in range(TRIALS))


def workload_limit(machine: Machine, spec: ModelSpec, engine: dict[str, Any], workload: Workload) -> tuple[float, str]:
    """New tokens a second if reading and arithmetic overlapped perfectly and nothing else took time, and which binds.

    Each client gets one token a step. A step reads the weights, its adapters and its KV cache once, from main memory.
    """
    itemsize = getattr(torch, engine["dtype"]).itemsize
    blocks = sum(module.inputs * module.outputs for module in block_linears(spec))
    head = spec.head.inputs * spec.head.outputs
    sizes = [adapter_parameters(spec, workload.kind, index) for index in range(workload.adapters)]
    adapter = sum(sizes) / len(sizes) if sizes else 0
    clients, prefix, prompt, new = workload.clients, workload.prefix_tokens, workload.prompt_tokens, workload.new_tokens

    def keys_seen(first: int, end: int) -> int:
        """By the tokens at these positions, in all blocks together."""
        return sum(min(seen + 1, block.window or end) for block in spec.blocks for seen in range(first, end))

    # For one request from every client. The prefix is cached, and the last new token is never fed back.
    end = prefix + prompt + new - 1
    multiplications = (blocks + adapter) * (end - prefix) + head * new
    multiplications += 2 * spec.heads * spec.head_dim * keys_seen(prefix, end)
    weights = (blocks + head) * (1 if engine["int8"] else itemsize) + _adapters_in_a_step(workload) * adapter * itemsize
    cache = 2 * spec.kv_heads * spec.head_dim * itemsize * keys_seen(prefix + prompt, end)
    seconds, bound = max(
        ((new * weights + clients * cache) / machine.bytes_per_s, "memory"),
        (clients * 2 * multiplications / machine.flops, "arithmetic"),
    )
    return len(workload.counted_clients) * new / seconds, bound


def _adapters_in_a_step(workload: Workload) -> float:
    if not workload.zipf:
        return min(workload.clients, workload.adapters)
    total = sum(workload.adapter_weights)
    return sum(1 - (1 - weight / total) ** workload.clients for weight in workload.adapter_weights)
