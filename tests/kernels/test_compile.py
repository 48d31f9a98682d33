"""The Triton kernels build for real chips and fit them. COMPILE_ALL=1 builds every variant, in many minutes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

KERNELS = {"embed", "add_norm", "fill_cache", "attend", "activate", "select", "finish"}
KERNELS |= {"multiply_row", "multiply_replaced", "adjust", "choose"}
SHARED_BYTES = 99 << 10  # what a program may have on sm_86 and sm_89, the least from sm_80 on
STACK_BYTES = 256  # a few spilled registers are harmless; a bad layout spills kilobytes

EVERYTHING = bool(os.environ.get("COMPILE_ALL"))
MODELS = [("smol", "bfloat16"), ("gpt2", "float16"), ("1b", "bfloat16"), ("8b", "bfloat16"), ("qwen", "bfloat16")]
MODELS += [("wide-heads", "float16"), ("odd", "float32"), ("8b", "float32")]
ALL_BUILDS = [(capability, *model) for capability in (80, 90) for model in MODELS]
QUICK_BUILDS = [(80, "gpt2", "float16"), (90, "8b", "bfloat16")]


@pytest.mark.parametrize(("capability", "geometry", "dtype"), ALL_BUILDS if EVERYTHING else QUICK_BUILDS)
def test_every_kernel_builds_and_fits(capability, geometry, dtype):
    command = [sys.executable, Path(__file__).with_name("offline.py"), str(capability), geometry, dtype]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(command + ["--quick"] * (not EVERYTHING), env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    variants = [json.loads(line) for line in done.stdout.splitlines()]
    assert {variant["kernel"] for variant in variants} == KERNELS
    assert any(variant["launched_early"] for variant in variants) == (capability >= 90)
    for variant in variants:
        assert variant["shared"] <= SHARED_BYTES, variant
        assert variant["launched_early"] == variant["waits"], variant
        if dtype == "float32":
            assert not variant["tensor_cores"], variant  # they would round to TF32
        else:
            assert variant["stack"] <= STACK_BYTES, variant
            assert variant["tensor_cores"] or variant["kernel"] != "attend", variant
