"""What the kernels need from the compiler: structs, raw pointers, and functions that are called by address.

Arrays would be counted references that every thread fights over, so kernels see pointers. Calling by address lets
each kernel compile alone, once, and only if the model uses it.
"""

import hashlib
import operator
import os
import struct
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_args, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.datamodel.models import RecordModel
from numba.extending import intrinsic, overload, register_jitable, register_model
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

# In a struct, each is given as a tensor, or as None for a null pointer.
Floats = Annotated[Any, types.CPointer(types.float32)]
Ints = Annotated[Any, types.CPointer(types.int32)]
Longs = Annotated[Any, types.CPointer(types.int64)]
Bytes = Annotated[Any, types.CPointer(types.int8)]
Float = Annotated[Any, types.float32]

# Sums may be reordered, which lets loops use vectors. NaN and infinity keep their meaning: they reveal an overflow.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}

# Numba notices a change only in a cached function's own file, not in those of the functions that it calls.
_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), Path(__file__).parent.with_name("layout.py")]
_EDITION = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:16]
numba.config.CACHE_DIR = str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lorakeet", _EDITION))


def kernel(function: Function) -> Function:
    """A function that only other compiled functions call."""
    return cast(Function, register_jitable(no_cfunc_wrapper=True, **_OPTIONS)(function))


def instruction(typer: Callable[..., Any]) -> Callable[..., Any]:
    """A function written in LLVM's terms: `typer` returns its signature and what emits its code."""
    return cast(Callable[..., Any], intrinsic(typer))


@cache
def compiled(function: Callable[..., None]) -> Any:
    """The function in machine code, with the types of its annotations. It has an `address`, and a `ctypes` form."""
    hints = get_type_hints(function, include_extras=True)
    signature = types.void(*(_numba_type(hint) for name, hint in hints.items() if name != "return"))
    return numba.cfunc(signature, cache=True, **_OPTIONS)(function)


def to_memory(fields: tuple[Any, ...]) -> np.ndarray:
    """A NamedTuple as the struct that compiled code sees. Its tensors must outlive the result."""
    return np.frombuffer(b"".join(_words(fields)), np.int64)


def _words(fields: tuple[Any, ...]) -> Iterator[bytes]:
    for value, hint in zip(fields, _hints(type(fields)).values(), strict=True):
        if isinstance(value, tuple):
            yield from _words(value)
        elif hint == Float:
            yield struct.pack("f4x", value)
        else:
            yield struct.pack("q", value.data_ptr() if isinstance(value, Tensor) else value or 0)


@cache
def _hints(named_tuple: type) -> dict[str, Any]:
    return get_type_hints(named_tuple, include_extras=True)


def _numba_type(hint: Any) -> Any:
    if hint in (int, bool):
        return types.int64
    if get_args(hint):
        return get_args(hint)[1]
    fields, size = [], 0
    for name, field in _hints(hint).items():
        field_type = _numba_type(field)
        fields.append((name, {"type": field_type, "offset": size}))
        size += field_type.size if isinstance(field_type, types.Record) else 8
    return _Struct(fields, size, aligned=True)


class _Struct(types.Record):  # type: ignore[misc]
    @property
    def dtype(self) -> np.dtype:
        return np.dtype((np.void, self.size))  # NumPy has no type for a pointer field


register_model(_Struct)(RecordModel)


@instruction
def call(_: Any, address: Any, *arguments: Any) -> Any:
    """Calls a `compiled` function. Integers must be 64 bits wide."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        unpacked = [builder.extract_value(values[1], index) for index in range(len(arguments))]
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in unpacked])
        builder.call(builder.inttoptr(values[0], function_type.as_pointer()), unpacked)

    return types.void(types.int64, types.StarArgTuple.from_types(arguments)), emit


@instruction
def as_pointer(_: Any, pointer: Any, element: Any) -> Any:
    """The same address, as a pointer to another NumPy type."""
    result = types.CPointer(element.dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(result))

    return result(pointer, element), emit


@instruction
def is_null(_: Any, pointer: Any) -> Any:
    return types.boolean(pointer), lambda context, builder, signature, values: numba.core.cgutils.is_null(
        builder, *values
    )


@instruction
def _advance(_: Any, pointer: Any, elements: Any) -> Any:
    return pointer(pointer, types.int64), lambda context, builder, signature, values: builder.gep(values[0], values[1:])


@overload(operator.add)
def _pointer_plus_integer(left, right):  # type: ignore[no-untyped-def]  # Numba wants the two signatures identical
    if isinstance(left, types.CPointer) and isinstance(right, types.Integer):
        return lambda left, right: _advance(left, right)
    return None
