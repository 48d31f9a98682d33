"""The product is written for processors that the tests may not be running on."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

SHOW_ASSEMBLY = """
import sys
from lorakeet.kernels.cpu.block import block_function
from lorakeet.kernels.cpu.numerics import Form
print(block_function(Form[sys.argv[1]])._library.get_asm_str())
"""
TEST_WITH_OTHER_TUNING = """
import sys, pytest
from lorakeet.kernels.cpu import block
tuning = block.NARROWER if block.FITTING == block.AVX512.fitting else block.AVX512
block.FITTING, block.STREAMS, block.AHEAD_BYTES, block.BUSY_SUMS = tuning
block.BLOCK_ROWS = len(block.FITTING)
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-k", "cpu-float32 or as-int16", sys.argv[1]]))
"""
AVX512 = "+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512dq,+avx512vnni"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Numba compiles only for the host's architecture")
@pytest.mark.parametrize(("form", "instruction"), [("FLOAT32", "vfmadd"), ("INT16", "vpdpwssd")])
def test_a_form_compiles_to_its_avx512_instruction(form, instruction, tmp_path):
    target = {"NUMBA_CPU_NAME": "znver5", "NUMBA_CPU_FEATURES": AVX512, "XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, "-c", SHOW_ASSEMBLY, form]
    assembly = subprocess.run(command, env=os.environ | target, capture_output=True, text=True, check=True).stdout
    assert any(instruction in line and "zmm" in line for line in assembly.splitlines())


def test_the_tuning_for_other_processors_gives_the_same_results(tmp_path):
    command = [sys.executable, "-c", TEST_WITH_OTHER_TUNING, Path(__file__).with_name("test_operations.py")]
    done = subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
