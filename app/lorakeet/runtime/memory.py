"""Divides the device's memory among weights, workspace, adapters and the KV cache, before anything is loaded."""

import ctypes
import math
from dataclasses import dataclass

import torch

from lorakeet.checkpoint.weights import Checkpoint
from lorakeet.errors import StartupError
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.layout import PAGE, padded
from lorakeet.runtime.device import usable_host_memory
from lorakeet.scheduling.scheduler import Limits
from lorakeet.settings import EngineSettings

MIB, GIB = 1 << 20, 1 << 30


@dataclass(frozen=True)
class DeviceDefaults:
    seats: int
    step_tokens: int
    step_scores: int
    adapter_bytes: int  # or a third of what is spare, if that is less
    idle_kv_bytes: float  # the most to keep for the prefix cache alone
    overhead_bytes: int  # graphs, libraries' workspaces and compiled kernels


# A CPU's memory is committed as it is used and shared with other programs, so its prefix cache stays small.
CPU = DeviceDefaults(64, 512, 128, adapter_bytes=4 * GIB, idle_kv_bytes=256 * MIB, overhead_bytes=0)
GPU = DeviceDefaults(256, 4096, 512, adapter_bytes=16 * GIB, idle_kv_bytes=math.inf, overhead_bytes=GIB)


@dataclass(frozen=True)
class MemoryPlan:
    limits: Limits
    weight_bytes: int
    adapter_bytes: int
    page_bytes: int
    pages: int
    idle_pages: int

    @property
    def logit_rows(self) -> int:
        return _logit_rows(self.limits)


def plan_memory(settings: EngineSettings, checkpoint: Checkpoint, kernels: Kernels, usable: int) -> MemoryPlan:
    spec, defaults = checkpoint.spec, GPU if kernels.device.type == "cuda" else CPU
    context = settings.max_context or spec.context
    if context > spec.context:
        raise StartupError(f"--max-context {context:,} is more than the model's {spec.context:,} positions.")
    seats, step_tokens = settings.max_batch or defaults.seats, settings.max_step_tokens or defaults.step_tokens
    limits = Limits(context, seats, step_tokens, defaults.step_scores, PAGE)
    weight_bytes = _weight_bytes(checkpoint, kernels.dtype.itemsize, settings.quantize is not None)
    workspace_bytes = _workspace_bytes(checkpoint, limits) + defaults.overhead_bytes
    page_bytes = len(spec.blocks) * 2 * spec.kv_heads * PAGE * padded(spec.head_dim) * kernels.dtype.itemsize

    spare = max(0, usable - weight_bytes - workspace_bytes)
    adapter_bytes = settings.adapter_memory or min(
        defaults.adapter_bytes, max(0, spare - (settings.kv_memory or 0)) // 3
    )
    kv_bytes = settings.kv_memory or min(seats * math.ceil(context / PAGE) * page_bytes, spare - adapter_bytes)
    if kv_bytes + adapter_bytes > spare or (kv_bytes < page_bytes and not settings.kv_memory):
        parts = {"weights": weight_bytes, "workspace": workspace_bytes, "adapters": adapter_bytes}
        parts["KV cache"] = max(kv_bytes, page_bytes)
        raise StartupError(
            f"Not enough memory on {kernels.device}: {usable // MIB:,} MiB may be used, and this needs "
            f"{', '.join(f'{math.ceil(size / MIB):,} MiB for {name}' for name, size in parts.items())}. "
            "Choose a 16-bit --dtype, or lower --max-batch, --max-step-tokens, --kv-memory or --adapter-memory."
        )
    pages = kv_bytes // page_bytes
    # Any request that fits the context must fit the cache alone, or preemption could not make room for it.
    if pages * PAGE < (settings.max_context or 1):
        raise StartupError(
            f"A KV cache of {kv_bytes:,} bytes holds {pages * PAGE:,} tokens, too few for a context of {context:,} "
            f"({math.ceil(context / PAGE) * page_bytes:,} bytes). Raise --kv-memory or lower --max-context."
        )
    return MemoryPlan(
        limits=Limits(min(context, pages * PAGE), seats, step_tokens, defaults.step_scores, PAGE),
        weight_bytes=weight_bytes,
        adapter_bytes=int(adapter_bytes),
        page_bytes=page_bytes,
        pages=pages,
        idle_pages=int(min(pages, max(defaults.idle_kv_bytes / page_bytes, context / PAGE))),
    )


def usable_memory(device: torch.device, share: float) -> int:
    if device.type == "cpu":
        return int(share * usable_host_memory())
    return int(share * torch.cuda.mem_get_info(device)[0])


def release_scraps() -> None:
    """Gives back what loading left in the allocators' caches."""
    torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc's
        trim(0)


def _weight_bytes(checkpoint: Checkpoint, item_size: int, quantized: bool) -> int:
    spec = checkpoint.spec
    own = (module for module in spec.modules.values() if not (module is spec.tokens and checkpoint.tied))
    return sum(
        math.prod(module.stored_shape)
        * (item_size if not quantized or (module is spec.head and spec.large_logits) else 1)
        for module in own
    )


def _logit_rows(limits: Limits) -> int:
    return min(limits.step_tokens, limits.seats + limits.step_scores)


def _workspace_bytes(checkpoint: Checkpoint, limits: Limits) -> int:
    """An estimate from above: two float32 values for each that a row takes in or gives out."""
    spec = checkpoint.spec
    row_values = sum(module.inputs + module.outputs for module in spec.blocks[0].modules)
    return 8 * (limits.step_tokens * row_values + (_logit_rows(limits) + limits.seats) * spec.vocab_size)
