"""Compiles every kernel that a model's recordings launch, with no GPU, and prints what each needs as a line of JSON.

    python tests/kernels/offline.py 90 smol bfloat16 [FOLDER FOR THE SASS]

Arguments go through Triton's own launch path, so these are the variants that a GPU gets. TRITON_INTERPRET must be unset.
"""

import json
import re
import subprocess
import sys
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
    for shape in SHAPES:
        rows = Rows(shape, *[integers] * 5)
        decoder.read(rows)
        decoder.predict(rows)
        floats = empty(16)
        tensors = (integers, integers, floats, integers, integers, floats, integers, integers, floats)
        kernels.sample(SamplerRows(shape.rows, geometry.vocab_size, *tensors), decoder.logits)


def compile_everything(capability, geometry, dtype):
    compiled, launch = {}, triton.JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        kernel = launch(function, *arguments, grid=grid, warmup=True, **options)
        compiled.setdefault(kernel.hash, (kernel, grid))

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    with patch.object(triton.JITFunction, "run", compile_only), patch.object(torch, "mm"):
        launch_everything(capability, geometry, dtype)
    return compiled.values()


def disassemble(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def main(capability, geometry, dtype, folder=None):
    for index, (kernel, grid) in enumerate(
        compile_everything(int(capability), GEOMETRIES[geometry], getattr(torch, dtype))
    ):
        sass = disassemble(kernel)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", sass).groups())
        needs = {"shared": kernel.metadata.shared, "registers": registers, "stack": stack}
        uses = {
            "chained": "griddepcontrol.wait" in kernel.asm["ptx"],
            "mma": bool(re.search("HG?MMA", sass)),
            "tf32": "TF32" in sass,
        }
        print(
            json.dumps({"kernel": kernel.name, "grid": grid, **needs, **uses, "launch_pdl": kernel.metadata.launch_pdl})
        )
        if folder:
            Path(folder, f"{index}-{kernel.name}.sass").write_text(sass)
            Path(folder, f"{index}-{kernel.name}.ttgir").write_text(kernel.asm["ttgir"])


if __name__ == "__main__":
    main(*sys.argv[1:])
