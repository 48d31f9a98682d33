"""The watch that is kept over the Triton kernels when there is no GPU notices each fault that it names."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has compute-sanitizer")


@triton.jit
def reverse(source, target, FAULT: tl.constexpr):
    """Each program copies four values, then turns its copy round."""
    lanes = tl.arange(0, 4)
    own = 4 * tl.program_id(0) + lanes
    if FAULT == "reads before it waits":
        tl.load(source)
    if FAULT == "writes before it waits":
        tl.store(target + own, 0)
    if FAULT != "no program waits":
        tl.extra.cuda.gdc_wait()
    tl.store(target + own, tl.load(source + tl.multiple_of(own + (FAULT == "multiple is wrong"), 4) % 8))
    if FAULT != "no barrier":
        tl.debug_barrier()
    values = tl.load(target + own + 3 - 2 * lanes)
    tl.debug_barrier()
    tl.store(target + own, values)
    if FAULT == "out of bounds":
        tl.load(source + own + 1)
    if FAULT == "race":
        tl.debug_barrier()
        tl.load(target + 7)
    if FAULT == "differ":
        tl.store(target + 8, tl.program_id(0))
    if FAULT == "not as contiguous":
        tl.max_contiguous(2 * lanes, 4)


def reverse_twice(fault):
    first, second, third = torch.arange(8), torch.zeros(8, dtype=torch.int64), torch.zeros(9, dtype=torch.int64)
    reverse[(2,)](first, second, "")
    reverse[(2,)](second, third, fault, launch_pdl=True)
    return second.tolist(), third[:8].tolist()


def test_a_sound_kernel_passes():
    assert reverse_twice("") == ([3, 2, 1, 0, 7, 6, 5, 4], list(range(8)))


@pytest.mark.parametrize(
    "fault",
    [
        *("out of bounds", "race", "differ", "no barrier", "multiple is wrong", "not as contiguous"),
        *("reads before it waits", "writes before it waits", "no program waits"),
    ],
)
def test_a_fault_is_named(fault):
    with pytest.raises((AssertionError, triton.TritonError), match=fault):
        reverse_twice(fault)
