"""Scalar functions that the compiler can turn into vector code, and the small loops that kernels share."""

import math
from enum import IntEnum
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy import float32

from lorakeet.kernels.cpu.native import Bytes, Float, Floats, as_pointer, instruction, kernel
from lorakeet.kernels.layout import PANEL

# Numba makes a bare literal a float64, which would halve the speed of any loop that it touches.
ZERO, HALF, ONE, NEVER = float32(0), float32(0.5), float32(1), float32(-np.inf)
# A minimax fit of 2^x from -1/2 to 1/2: within 1e-7.
POWER_SERIES = tuple(map(float32, (0.00132647274, 0.00967151297, 0.0555073375, 0.240222421, 0.693146978, 1)))
# Abramowitz and Stegun 7.1.26: within 1.5e-7.
ERF_STRETCH = float32(0.3275911)
ERF_SERIES = tuple(map(float32, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0)))


class Form(IntEnum):
    """How a matrix is stored.

    The integer forms are for instructions that multiply pairs of 16-bit values. A column's values at depths 2k
    and 2k + 1 are neighbours, and a panel ends with a float32 scale for each column. x is narrowed to int16, and each
    of its rows ends with a scale too.
    """

    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    INT16 = 3  # for bfloat16 weights: faster than widening them, and it rounds less than a bfloat16 product
    INT8 = 4


# The Euclidean length to which integer columns and rows are scaled. No sum of their products can then pass 2^31.
INTEGER_LENGTH = 46000
SCALES_BYTES = 4 * PANEL


@kernel
def item_size(form: int) -> int:
    return 4 if form == Form.FLOAT32 else 1 if form == Form.INT8 else 2


@kernel
def read(form: int, values: Bytes, index: int) -> Float:
    if form == Form.FLOAT32:
        return as_pointer(values, float32)[index]
    if form == Form.INT8:
        return float32(values[index])
    if form == Form.INT16:
        return float32(as_pointer(values, np.int16)[index])
    bits = as_pointer(values, np.uint16)[index]
    return _from_float16(bits) if form == Form.FLOAT16 else _from_bits(np.int32(bits << 16))


@kernel
def write(form: int, values: Bytes, stride: int, source: Floats, count: int) -> None:
    if form == Form.FLOAT32:
        for index in range(count):
            as_pointer(values, float32)[index * stride] = source[index]
    elif form == Form.FLOAT16:
        for index in range(count):
            as_pointer(values, np.uint16)[index * stride] = _to_float16(source[index])
    else:
        for index in range(count):
            bits = _to_bits(source[index])
            nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            as_pointer(values, np.uint16)[index * stride] = 0x7FC0 if np.isnan(source[index]) else nearest_even


@kernel
def exp(x: Float) -> Float:
    """2^n 2^r, with r small enough for a short series. The C library's would keep a loop from using vectors."""
    power = x * float32(1 / math.log(2))
    power = float32(-127) if power < float32(-127) else power  # whose 2^n is 0. In this form a NaN is kept
    power = float32(128) if power > float32(128) else power
    n = np.rint(power)
    exponent = _to_bits(n + float32(2**23 + 127))  # in the low bits
    return _polynomial(POWER_SERIES, power - n) * _from_bits(np.int32(exponent << 23))


@kernel
def normal_cdf(x: Float) -> Float:
    z = abs(x) * float32(0.5**0.5)
    tail = HALF * _polynomial(ERF_SERIES, ONE / (ONE + ERF_STRETCH * z)) * exp(-z * z)
    return tail if x < ZERO else ONE - tail


@kernel
def largest(values: Floats, count: int) -> Float:
    """Compares bits, since a maximum of floats uses vectors only if NaN is ruled out."""
    best = np.int32(-(2**31))
    for index in range(count):
        best = max(best, _flip_negative(_to_bits(values[index])))
    return _from_bits(_flip_negative(best))


@kernel
def largest_magnitude(values: Floats, count: int) -> Float:
    best = np.int32(0)
    for index in range(count):
        best = max(best, np.int32(_to_bits(values[index]) & 0x7FFFFFFF))
    return _from_bits(best)


@kernel
def exponentiate(values: Floats, count: int, top: Float, scale: Float) -> Float:
    """values = exp(scale * (values - top)). Returns their sum."""
    total = ZERO
    for index in range(count):
        values[index] = exp(scale * (values[index] - top))
        total += values[index]
    return total


@kernel
def copy(target: Floats, source: Floats, count: int) -> None:
    for index in range(count):
        target[index] = source[index]


@kernel
def add(target: Floats, source: Floats, count: int) -> None:
    for index in range(count):
        target[index] += source[index]


@kernel
def scale_by(target: Floats, source: Floats, count: int) -> None:
    for index in range(count):
        target[index] *= source[index]


@kernel
def fill(target: Floats, value: Float, count: int) -> None:
    for index in range(count):
        target[index] = value


@kernel
def _flip_negative(bits: Any) -> Any:
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@instruction
def reciprocal(_: Any, x: Any) -> Any:
    """1 / x, fenced so that the compiler does not turn a loop's products with it back into divisions."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        fence_type = ir.FunctionType(ir.FloatType(), [ir.FloatType()])
        fence = cgutils.get_or_insert_function(builder.module, fence_type, "llvm.arithmetic.fence.f32")
        return builder.call(fence, [builder.fdiv(ir.FloatType()(1), *values)])

    return types.float32(types.float32), emit


@instruction
def _polynomial(_: Any, coefficients: Any, x: Any) -> Any:
    """Horner's rule, unrolled."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total = builder.extract_value(values[0], 0)
        for index in range(1, len(coefficients)):
            total = builder.fadd(builder.fmul(total, values[1]), builder.extract_value(values[0], index))
        return total

    return types.float32(coefficients, types.float32), emit


@instruction
def _to_bits(_: Any, x: Any) -> Any:
    return types.int32(types.float32), lambda _, builder, __, values: builder.bitcast(*values, ir.IntType(32))


@instruction
def _from_bits(_: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda _, builder, __, values: builder.bitcast(*values, ir.FloatType())


@instruction
def _to_float16(_: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(builder.fptrunc(*values, ir.HalfType()), ir.IntType(16))

    return types.uint16(types.float32), emit


@instruction
def _from_float16(_: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fpext(builder.bitcast(*values, ir.HalfType()), ir.FloatType())

    return types.float32(types.uint16), emit
