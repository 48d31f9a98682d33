"""Compiles the kernels that a model's recordings launch, with no GPU, and prints what each needs as a line of JSON.

Arguments take Triton's own launch path, so these are the variants that a GPU gets. TRITON_INTERPRET must be unset.
"""

import argparse
import json
import re
import subprocess
import tempfile
from itertools import accumulate, count
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from lorakeet.kernels.gpu.backend import TritonKernels
from lorakeet.kernels.interface import Attention, Embedding, Linear, Norm, Span
from lorakeet.kernels.layout import PAGE, Activation, AdapterPool, Entry, Rows, SamplerRows, Shape, padded
from lorakeet.models.decoder import Block, Decoder


class Geometry(NamedTuple):
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    like_gpt2: bool = False
    qk_norms: bool = False


class Launch(NamedTuple):
    function: triton.JITFunction
    grid: tuple
    arguments: tuple
    options: dict


GEOMETRIES = {
    "smol": Geometry(576, 1536, 9, 3, 64, 49152),
    "gpt2": Geometry(768, 3072, 12, 12, 64, 50257, like_gpt2=True),
    "1b": Geometry(2048, 8192, 32, 8, 64, 128256),
    "8b": Geometry(4096, 14336, 32, 8, 128, 128256),
    "qwen": Geometry(3584, 18944, 28, 4, 128, 152064, qk_norms=True),
    "wide-heads": Geometry(1024, 4096, 8, 1, 256, 32000),
    "odd": Geometry(50, 90, 6, 2, 24, 301, qk_norms=True),
}
SHAPES = [Shape(1, 1, True, True), Shape(2, 2, True, False), Shape(256, 256, True, False), Shape(512, 288, False, True)]


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def make_decoder(kernels, geometry):
    width, hidden, heads, kv_heads, head_dim, vocab_size, like_gpt2, qk_norms = geometry
    modules = count()

    def linear(inputs, *widths, head=False):
        starts = accumulate(widths, initial=0)
        spans = tuple(Span(next(modules), next(starts), width) for width in widths)
        bias = empty(sum(widths)) if like_gpt2 and not head else None
        return Linear(
            kernels.pack(empty(sum(widths), inputs)), bias, spans, kernels.buffers(512, inputs, spans, logits=head)
        )

    def norm(width):
        return Norm(empty(width), empty(width) if like_gpt2 else None, next(modules), 1e-5, like_gpt2)

    def block():
        cache = empty(8, kv_heads, PAGE * padded(head_dim), dtype=kernels.dtype)
        rope, norms = None if like_gpt2 else empty(8, head_dim), (norm(head_dim), norm(head_dim)) if qk_norms else ()
        qkv = [3 * width] if like_gpt2 else [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim]
        attention = Attention(heads, kv_heads, head_dim, 0.125, 2048, rope, norms, cache, cache)
        output, up = linear(heads * head_dim, width), linear(width, *[hidden] * (1 if like_gpt2 else 2))
        return Block(norm(width), linear(width, *qkv), attention, output, norm(width), up, linear(hidden, width))

    table = empty(4, 64, len(Entry), dtype=torch.int64)
    pool = AdapterPool(empty(16, dtype=kernels.dtype), empty(16), table, empty(4, dtype=torch.int32))
    head = linear(width, vocab_size, head=True)
    tokens, positions = (
        Embedding(head.weight, next(modules)),
        Embedding(kernels.pack(empty(1024, width)), next(modules)),
    )
    parts = ([block(), block()], Activation.GELU_TANH if like_gpt2 else Activation.SILU, norm(width), head)
    streams = (empty(512, width), empty(512, width), linear(heads * head_dim, width))
    return Decoder(kernels, pool, tokens, positions if like_gpt2 else None, *parts, *streams)


def launch_everything(capability, geometry, dtype):
    kernels = TritonKernels(torch.device("meta"), dtype)
    kernels.can_chain = capability >= 90
    decoder, integers = make_decoder(kernels, geometry), empty(16, dtype=torch.int32)
    for shape in reversed(SHAPES) if kernels.can_chain else SHAPES:
        rows = Rows(shape, *[integers] * 5)
        decoder.read(rows)
        decoder.predict(rows)
        floats = empty(16)
        tensors = (integers, integers, floats, integers, integers, floats, integers, integers, floats)
        kernels.sample(SamplerRows(shape.rows, geometry.vocab_size, *tensors), decoder.logits)


def launches(capability, geometry, dtype):
    noted = []

    def note(function, *arguments, grid, warmup, **options):
        noted.append(Launch(function, grid, arguments, options))

    with patch.object(triton.JITFunction, "run", note), patch.object(torch, "mm"):
        launch_everything(capability, geometry, dtype)
    return noted


def pretend_to_have(capability):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )


def disassemble(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def describe(kernel, sass):
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", sass).groups())
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "stack": stack,
        "launched_early": bool(kernel.metadata.launch_pdl),
        "waits": "griddepcontrol.wait" in kernel.asm["ptx"],
        "tensor_cores": bool(re.search("HG?MMA", sass)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, help="80, 90, ...")
    parser.add_argument("geometry", choices=GEOMETRIES)
    parser.add_argument("dtype", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--quick", action="store_true", help="only one variant of each kernel")
    parser.add_argument("--sass", type=Path, help="a folder for the machine code")
    given = parser.parse_args()
    pretend_to_have(given.capability)
    wanted, seen = launches(given.capability, GEOMETRIES[given.geometry], getattr(torch, given.dtype)), set()
    if given.quick:  # the last: of a lone row where kernels are chained, else of a mixed step
        wanted = {launch.function: launch for launch in wanted}.values()
    for function, grid, arguments, options in wanted:
        kernel = function.run(*arguments, grid=grid, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            sass = disassemble(kernel)
            print(json.dumps(describe(kernel, sass) | {"grid": grid}), flush=True)
            if given.sass:
                (given.sass / f"{len(seen)}-{kernel.name}.sass").write_text(sass)


if __name__ == "__main__":
    main()
