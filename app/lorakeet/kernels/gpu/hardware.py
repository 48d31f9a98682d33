"""What kernels ask of the chip directly."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
FETCH_BYTES = tl.constexpr(64)  # what the L2 cache reads from memory at once

# The threads in a program, at compile time. The interpreter has none, and any number will do for it.
threads = (lambda: 256) if INTERPRETED else tl.extra.cuda.num_threads


@triton.jit
def wait(CHAINED: tl.constexpr) -> None:
    """A chained kernel starts while the one before it still runs (programmatic dependent launch, from sm_90 on).

    Until this call it writes nothing, and reads only what no kernel of the step writes: the tiles, the page table,
    weights and adapters. One program at least must get here, or the next kernel would not wait for the one before.
    """
    if CHAINED:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor, mask: tl.tensor) -> None:
    """Starts bringing memory into the L2 cache. It reads no value, so it may come before `wait`."""
    if not INTERPRETED:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
            "=r,l,r",
            [pointers.to(tl.int64), mask.to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a b, with a rounded to b's type. Float32 is not cut down to TF32."""
    a = a.to(b.dtype)
    if INTERPRETED:  # NumPy has no bfloat16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.constexpr_function
def power_of_two(size: int) -> int:
    """The least one that holds `size`."""
    return 1 << (size - 1).bit_length()


@triton.constexpr_function
def fitting(size: int, pointer: tl.dtype) -> int:
    """How many of the elements behind a pointer of this type fit in `size` bytes."""
    return int(size * 8 // pointer.element_ty.primitive_bitwidth)
