"""The one thread pool. Its threads go through a recording's phases together, and never come back to Python.

A thread starts on its own share of a phase's tasks, so that it reads memory in order, then takes what is left of the
others'. No phase waits for a thread, only for tasks: the rest do the share of one that the system runs late.
Counters only ever rise, so however late a thread is, it finds the tasks of a past phase taken.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from lorakeet.kernels.cpu.atomics import (
    add,
    initialize,
    load,
    lock,
    longs_at,
    replace,
    sleep,
    store,
    unlock,
    wake_all,
    yield_processor,
)
from lorakeet.kernels.cpu.native import Longs, call, compiled, kernel, to_memory

LINE = 8  # counters are a cache line apart
SPINS_BEFORE_YIELDING = 2000
YIELDS_BEFORE_SLEEPING = 400  # long enough to span the Python between the replays of one step
CLOSED, DISMISSED = 0, -1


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


class Board(NamedTuple):
    """What the threads share."""

    threads: int
    notice: Longs  # `finished` as the running replay began, or CLOSED; then its table, rows and tiles
    finished: Longs  # tasks, of all replays
    taken: Longs  # for each thread's share: `finished` as the phase began, plus the tasks taken from it
    mutex: Longs
    condition: Longs


class Team:
    def __init__(self, threads: int) -> None:
        lines = torch.zeros(6 + threads, LINE, dtype=torch.int64)
        board = Board(threads, lines[0], lines[1], lines[6], mutex=lines[2], condition=lines[4])
        initialize(board.mutex, board.condition)
        struct = to_memory(board)
        self._threads, self._board = threads, struct.ctypes.data
        self._shared: list[object] = [lines, struct]  # all that a late thread may read
        self._lead = _without_gil(_lead, 4, self._shared)
        follow = _without_gil(_follow, 2, self._shared)
        for thread in range(1, threads):
            threading.Thread(target=follow, args=(self._board, thread), name=f"kernels-{thread}", daemon=True).start()
        weakref.finalize(self, self._lead, self._board, DISMISSED, 0, 0)

    def record(self, phases: Sequence[Phase], counts: Tensor) -> Callable[[], None]:
        """`counts` holds the live rows, and the live tiles if any phase goes by them."""
        structs = [to_memory(phase.arguments) for phase in phases]
        scratch = torch.empty(self._threads, -(-max(phase.scratch for phase in phases) // 64) * 64)
        table = np.array([(len(phases), scratch.data_ptr(), scratch[0].nbytes, 0)] + [
            (compiled(phase.function).address, struct.ctypes.data, phase.per, phase.tasks)
            for phase, struct in zip(phases, structs, strict=True)
        ])  # fmt: skip
        self._shared.append(table)
        table_address, live = table.ctypes.data, counts.numpy().data

        def replay(_keep_alive: object = (phases, structs, scratch)) -> None:
            self._lead(self._board, table_address, live[0], live[-1])

        return replay


def _without_gil(function: Callable[..., None], arguments: int, keep_alive: object) -> Callable[..., None]:
    native: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)(compiled(function).address)
    native.keep_alive = keep_alive
    return cast(Callable[..., None], native)


def _lead(board: Board, table: int, rows: int, tiles: int) -> None:
    if table == DISMISSED:
        _announce(board, DISMISSED)
        return
    store(board.notice + 1, table)
    store(board.notice + 2, rows)
    store(board.notice + 3, tiles)
    began = add(board.finished, 1) + 1  # no two replays have the same
    _announce(board, began)
    _work_through(board, 0, began, table, rows, tiles)
    store(board.notice, CLOSED)


def _follow(board: Board, thread: int) -> None:
    began = _await_notice(board, CLOSED)
    while began != DISMISSED:
        table, rows, tiles = load(board.notice + 1), load(board.notice + 2), load(board.notice + 3)
        if load(board.notice) == began:  # else some of those may belong to the next replay
            _work_through(board, thread, began, table, rows, tiles)
        began = _await_notice(board, began)


@kernel
def _announce(board: Board, notice: int) -> None:
    lock(board.mutex)
    store(board.notice, notice)
    unlock(board.mutex)
    wake_all(board.condition)


@kernel
def _await_notice(board: Board, last: int) -> int:
    yields = 0
    while True:
        notice: int = load(board.notice)
        if notice != last and notice != CLOSED:
            return notice
        yields += 1
        if yields < YIELDS_BEFORE_SLEEPING:
            yield_processor()
            continue
        lock(board.mutex)
        if load(board.notice) == notice:
            sleep(board.condition, board.mutex)
        unlock(board.mutex)
        yields = 0


@kernel
def _work_through(board: Board, thread: int, began: int, table_address: int, rows: int, tiles: int) -> None:
    table, threads = longs_at(table_address), board.threads
    scratch = table[1] + thread * table[2]
    for index in range(table[0]):
        phase = table + 4 * (1 + index)
        function, arguments, per, tasks = phase[0], phase[1], phase[2], phase[3]
        tasks *= rows if per == Per.ROW else tiles if per == Per.TILE else 1
        done = 0
        for turn in range(threads):
            owner = (thread + turn) % threads
            start, stop = -(-tasks * owner // threads), -(-tasks * (owner + 1) // threads)
            taken = board.taken + owner * LINE
            while start < stop:
                seen = load(taken)
                task = max(seen - began, 0)
                if start + task >= stop:
                    break
                if replace(taken, seen, began + task + 1):
                    call(function, arguments, start + task, scratch)
                    done += 1
        if done:
            add(board.finished, done)
        began += tasks
        spins = 0
        while load(board.finished) < began:
            spins += 1
            if spins > SPINS_BEFORE_YIELDING:  # the thread that holds the last task may need this core
                yield_processor()
