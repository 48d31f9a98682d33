"""The one thread pool. Its threads go through a recording's phases together, in one native call each.

A thread starts on its own share of a phase's tasks, so that it reads memory in order, then takes what is left of the
others'. No phase waits for a thread, only for tasks: one that the system runs late, or not at all, delays nobody.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from enum import IntEnum
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from lorakeet.kernels.cpu.native import call, compiled, instruction, to_memory

LINE = 8  # counters are a cache line apart
SPINS_BEFORE_YIELDING = 2000

_yield_processor = types.ExternalFunction("sched_yield", types.int32())


class Per(IntEnum):
    STEP = 0
    ROW = 1
    TILE = 2


class Phase(NamedTuple):
    function: Callable[..., None]  # takes the arguments, a task's number and the thread's scratch
    arguments: tuple[Any, ...]
    per: Per
    tasks: int = 1  # for each of those
    scratch: int = 0  # floats


class Team:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._work_through = compiled(_work_through).ctypes  # ctypes releases the GIL
        self._queues: list[SimpleQueue[Callable[[int], None] | None]] = [SimpleQueue() for _ in range(1, threads)]
        for thread, queue in enumerate(self._queues, 1):
            threading.Thread(target=_serve, args=(queue, thread), name=f"kernels-{thread}", daemon=True).start()

    def __del__(self) -> None:
        for queue in self._queues:
            queue.put(None)

    def record(self, phases: Sequence[Phase], counts: Tensor) -> Callable[[], None]:
        """`counts` holds the live rows, and the live tiles if any phase goes by them."""
        structs = [to_memory(phase.arguments) for phase in phases]
        table = np.array([
            (compiled(phase.function).address, struct.ctypes.data, phase.per, phase.tasks)
            for phase, struct in zip(phases, structs, strict=True)
        ])  # fmt: skip
        scratch = torch.empty(self._threads, -(-max(phase.scratch for phase in phases) // 64) * 64)
        scratch_addresses, live = [row.data_ptr() for row in scratch], counts.numpy().data
        table_address, counters_type = table.ctypes.data, ctypes.c_int64 * ((1 + len(table) * self._threads) * LINE)

        def replay(_keep_alive: object = (table, structs, scratch)) -> None:
            # A late thread may still hold the last replay's counters and sizes. It finds every task taken.
            counters, rows, tiles = counters_type(), live[0], live[-1]

            def work(thread: int) -> None:
                arguments = (table_address, len(phases), ctypes.addressof(counters), rows, tiles, self._threads, thread)
                self._work_through(*arguments, scratch_addresses[thread])

            for queue in self._queues:
                queue.put(work)
            work(0)

        return replay


def _serve(queue: SimpleQueue[Callable[[int], None] | None], thread: int) -> None:
    while work := queue.get():
        work(thread)
        del work  # or an idle thread would keep the team alive


def _work_through(
    table_address: int,
    phases: int,
    counters_address: int,
    rows: int,
    tiles: int,
    threads: int,
    thread: int,
    scratch: int,
) -> None:
    table, finished = _longs_at(table_address), _longs_at(counters_address)
    due = 0
    for index in range(phases):
        phase = table + 4 * index
        function, arguments, per, tasks = phase[0], phase[1], phase[2], phase[3]
        tasks *= rows if per == Per.ROW else tiles if per == Per.TILE else 1
        done = 0
        for turn in range(threads):
            owner = (thread + turn) % threads
            taken = finished + (1 + index * threads + owner) * LINE
            start, stop = -(-tasks * owner // threads), -(-tasks * (owner + 1) // threads)
            while start + _load(taken) < stop:
                task = start + _fetch_add(taken, 1)
                if task < stop:
                    call(function, arguments, task, scratch)
                    done += 1
        if done:
            _fetch_add(finished, done)
        due += tasks
        spins = 0
        while _load(finished) < due:
            spins += 1
            if spins > SPINS_BEFORE_YIELDING:  # the thread that holds the last task may need this core
                _yield_processor()


@instruction
def _longs_at(_: Any, address: Any) -> Any:
    pointer = ir.IntType(64).as_pointer()
    return types.CPointer(types.int64)(address), lambda _, builder, __, values: builder.inttoptr(*values, pointer)


@instruction
def _load(_: Any, counter: Any) -> Any:
    return types.int64(counter), lambda _, builder, __, values: builder.load_atomic(*values, "acquire", 8)


@instruction
def _fetch_add(_: Any, counter: Any, amount: Any) -> Any:
    return types.int64(counter, types.int64), lambda _, builder, __, values: builder.atomic_rmw(
        "add", *values, "acq_rel"
    )
