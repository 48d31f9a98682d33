"""Watches Triton's interpreter for faults that it would hide, as it runs one program at a time and has no threads.

bounds     every access lies within a tensor that the launch was given
programs   no program touches what another of its launch writes, unless they write alike or an atomic orders them
threads    a barrier stands between a program's write and its own read of that place, in either order
hints      what `multiple_of` and `max_contiguous` promise is true
chaining   before `wait`, a program writes nothing, and reads nothing that the kernel before it wrote
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


class KernelFaultError(AssertionError):
    pass


class Access(NamedTuple):
    program: tuple
    barriers: int  # that the program had passed
    atomics: int  # likewise
    early: bool  # before `wait`
    addresses: np.ndarray
    values: np.ndarray | None  # None for a read


@dataclass
class Launch:
    name: str
    storages: np.ndarray  # the start and end of each, in order
    chained: bool
    accesses: list[Access] = field(default_factory=list)
    program: tuple = ()
    barriers: int = 0
    atomics: int = 0
    waiting_programs: set = field(default_factory=set)

    def require(self, condition, fault):
        if not condition:
            raise KernelFaultError(f"{self.name}: {fault}")

    def note(self, pointers, mask, values=None):
        live = mask.data.astype(bool)
        addresses = pointers.data[live].astype(np.int64)
        self.require((np.searchsorted(self.storages, addresses, "right") % 2).all(), "an access is out of bounds")
        program = interpreter.interpreter_builder.grid_idx
        if program != self.program:
            self.program, self.barriers, self.atomics = program, 0, 0
        early = self.chained and program not in self.waiting_programs
        written = None if values is None else np.broadcast_to(values.data, live.shape)[live]
        if addresses.size:
            self.accesses.append(Access(program, self.barriers, self.atomics, early, addresses, written))

    def check(self, written_before):
        """Returns the addresses that it wrote."""
        self.require(self.waiting_programs or not self.chained, "no program waits for the kernel before")
        for access in filter(lambda access: access.early, self.accesses):
            self.require(access.values is None, "a program writes before it waits")
            self.require(not np.isin(access.addresses, written_before).any(), "a program reads before it waits")
        writes = [access for access in self.accesses if access.values is not None]
        written = np.unique(np.concatenate([np.empty(0, np.int64), *(write.addresses for write in writes)]))
        shared = [access for access in self.accesses if writes and _among(access.addresses, written).any()]
        ends = np.array([(access.addresses.min(), access.addresses.max()) for access in shared])
        for index, later in enumerate(shared):
            near = (ends[:index, 0] <= ends[index, 1]) & (ends[:index, 1] >= ends[index, 0])
            for earlier in map(shared.__getitem__, np.flatnonzero(near)):
                if earlier.values is not None or later.values is not None:
                    self._check_pair(earlier, later)
        return written

    def _check_pair(self, earlier, later):
        common, first, second = np.intersect1d(earlier.addresses, later.addresses, return_indices=True)
        if not common.size:
            return
        if earlier.values is not None and later.values is not None:
            self.require(
                earlier.values[first].tobytes() == later.values[second].tobytes() or _ordered(earlier, later),
                "two writes to one place differ",
            )
        elif earlier.program == later.program:
            self.require(_ordered(earlier, later), "a program's read and write of one place have no barrier between")
        else:
            read = earlier if earlier.values is None else later
            self.require(_ordered(earlier, later) or self._wrote_first(read, common), "programs race for one place")

    def _wrote_first(self, read, addresses):
        own = [each for each in self.accesses if each.values is not None and each.program == read.program]
        before = [each.addresses for each in own if each.barriers < read.barriers]
        return before and np.isin(addresses, np.concatenate(before)).all()


def _ordered(earlier, later):
    if earlier.program == later.program:
        return later.barriers > earlier.barriers
    return later.atomics > 0 and earlier.atomics == 0


def _among(addresses, ordered):
    return ordered[np.searchsorted(ordered, addresses).clip(max=len(ordered) - 1)] == addresses


def _storages(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _storages(argument)
        elif isinstance(argument, torch.Tensor):
            storage = argument.untyped_storage()
            yield storage.data_ptr(), storage.data_ptr() + storage.nbytes()


class Sanitizer:
    def __init__(self):
        self._launch, self._written = None, np.empty(0, np.int64)

    def install(self):
        builder = interpreter.InterpreterBuilder
        _before(builder, "create_masked_load", lambda _, pointers, mask, *__: self._launch.note(pointers, mask))
        _before(builder, "create_masked_store", lambda _, to, values, mask, *__: self._launch.note(to, mask, values))
        _before(builder, "create_barrier", lambda _: self._count("barriers"))
        _before(builder, "create_atomic_rmw", lambda *_: self._count("atomics"))
        _before(interpreter.TensorHandle, "set_attr", self._check_hint)
        tl.extra.cuda.gdc_wait = lambda: self._launch.waiting_programs.add(interpreter.interpreter_builder.grid_idx)
        tl.extra.cuda.gdc_launch_dependents = lambda: None
        run = interpreter.GridExecutor.__call__

        def launch(executor, *arguments, **options):
            storages = np.array(sorted(set(_storages((*arguments, *options.values()))))).ravel()
            self._launch = Launch(executor.fn.__name__, storages, options.get("launch_pdl", False))
            run(executor, *arguments, **options)
            self._written = self._launch.check(self._written)

        interpreter.GridExecutor.__call__ = launch

    def _count(self, name):
        setattr(self._launch, name, getattr(self._launch, name) + 1)

    def _check_hint(self, handle, name, sizes):
        if name in ("tt.divisibility", "tt.contiguity"):
            runs = handle.data.reshape(-1, min(sizes[0], handle.data.size))
            self._launch.require((np.diff(runs) == 1).all(), "values are not as contiguous as a hint says")
            self._launch.require(
                name == "tt.contiguity" or not (runs[:, 0] % sizes[0]).any(), "a hint's multiple is wrong"
            )


def _before(owner, name, watch):
    original = getattr(owner, name)

    def watched(*arguments, **options):
        watch(*arguments, **options)
        return original(*arguments, **options)

    setattr(owner, name, watched)
