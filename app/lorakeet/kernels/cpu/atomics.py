"""What compiled threads need to meet: atomic operations on int64, and the C library's mutex and condition."""

import ctypes
from typing import Any

from llvmlite import ir
from numba import types
from torch import Tensor

from lorakeet.kernels.cpu.native import instruction

_LONGS = types.CPointer(types.int64)

yield_processor = types.ExternalFunction("sched_yield", types.int32())
lock = types.ExternalFunction("pthread_mutex_lock", types.int32(_LONGS))
unlock = types.ExternalFunction("pthread_mutex_unlock", types.int32(_LONGS))
sleep = types.ExternalFunction("pthread_cond_wait", types.int32(_LONGS, _LONGS))
wake_all = types.ExternalFunction("pthread_cond_broadcast", types.int32(_LONGS))


def initialize(mutex: Tensor, condition: Tensor) -> None:
    """No platform's need more than 128 bytes."""
    library = ctypes.CDLL(None)
    library.pthread_mutex_init(ctypes.c_void_p(mutex.data_ptr()), None)
    library.pthread_cond_init(ctypes.c_void_p(condition.data_ptr()), None)


@instruction
def longs_at(_: Any, address: Any) -> Any:
    return _LONGS(address), lambda _, builder, __, values: builder.inttoptr(*values, ir.IntType(64).as_pointer())


@instruction
def load(_: Any, counter: Any) -> Any:
    return types.int64(counter), lambda _, builder, __, values: builder.load_atomic(*values, "acquire", 8)


@instruction
def store(_: Any, counter: Any, value: Any) -> Any:
    """Returns the old value, as does `add`."""
    return types.int64(counter, types.int64), lambda _, builder, __, values: builder.atomic_rmw(
        "xchg", *values, "acq_rel"
    )


@instruction
def add(_: Any, counter: Any, amount: Any) -> Any:
    return types.int64(counter, types.int64), lambda _, builder, __, values: builder.atomic_rmw(
        "add", *values, "acq_rel"
    )


@instruction
def replace(_: Any, counter: Any, old: Any, new: Any) -> Any:
    """Whether the counter was still `old`, and so is now `new`."""
    return types.boolean(counter, types.int64, types.int64), lambda _, builder, __, values: builder.extract_value(
        builder.cmpxchg(*values, "acq_rel", "acquire"), 1
    )
