"""Turns the options into a device, a type and a backend."""

import math
import os
import shutil
import sysconfig
from pathlib import Path

import psutil
import torch

from lorakeet.checkpoint.weights import Checkpoint
from lorakeet.errors import StartupError
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.reference import ReferenceKernels
from lorakeet.settings import EngineSettings

OLDEST_GPU = (8, 0)


def choose_kernels(settings: EngineSettings, checkpoint: Checkpoint, threads: int) -> Kernels:
    device = _choose_device(settings.device)
    dtype = getattr(torch, _auto_dtype(device, checkpoint) if settings.dtype == "auto" else settings.dtype)
    on_cpu_kernels = device.type == "cpu" and settings.kernels == "auto"
    if settings.quantize and not on_cpu_kernels:
        raise StartupError("--quantize needs the CPU kernels: pass --device cpu, and leave --kernels at auto.")
    if settings.kernels == "reference":
        return ReferenceKernels(device, dtype)
    # Each backend's compiler takes long to import, and Triton is not installed everywhere.
    if on_cpu_kernels:
        from lorakeet.kernels.cpu.backend import CpuKernels

        return CpuKernels(dtype, threads, quantize=settings.quantize is not None)
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise StartupError("--kernels triton needs a GPU, or TRITON_INTERPRET=1 to run them slowly on a CPU.")
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if device.type == "cuda" and not (compiler and Path(sysconfig.get_path("include"), "Python.h").exists()):
        raise StartupError(
            "Triton builds its launcher from C. Install gcc or clang, and Python's headers (python3-dev)."
        )
    from lorakeet.kernels.gpu.backend import TritonKernels

    return TritonKernels(device, dtype)


def usable_cores() -> int:
    """A container sees all of its host's cores, but more threads than its quota would be paused in mid-step."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [visible, psutil.cpu_count(logical=False) or visible]
    match _control_group("cpu.max") or _control_group("cpu/cpu.cfs_quota_us") + _control_group("cpu/cpu.cfs_period_us"):
        case [quota, period] if quota.isdigit():
            limits.append(math.floor(int(quota) / int(period)))
    return max(1, min(limits))


def usable_host_memory() -> int:
    limit = _control_group("memory.max") or _control_group("memory/memory.limit_in_bytes")
    return min([int(psutil.virtual_memory().available), *(int(value) for value in limit if value.isdigit())])


def _control_group(name: str) -> list[str]:
    path = Path("/sys/fs/cgroup", name)
    return path.read_text().split() if path.exists() else []


def _choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise StartupError(f"--device {name} is not there: torch {torch.__version__} finds {count} CUDA GPUs.")
    if (capability := torch.cuda.get_device_capability(index)) < OLDEST_GPU:
        card = f"{torch.cuda.get_device_name(index)} (sm_{capability[0]}{capability[1]})"
        raise StartupError(f"The GPU {card} is older than sm_80, the oldest supported. Pass --device cpu.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _auto_dtype(device: torch.device, checkpoint: Checkpoint) -> str:
    if device.type == "cpu" or checkpoint.dtype != "float32":
        return checkpoint.dtype
    # GPT-2 stays within float16's range and needs its precision; other families can overflow it.
    return "float16" if checkpoint.spec.large_logits else "bfloat16"
