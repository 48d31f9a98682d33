"""Which adapters are on the device: a cache over the store, bounded in bytes, least recently used out first.

An adapter is read, given room, then installed. Reading and installing happen on another thread, so no running
stream waits for them; `poll` takes note of their ends, and between two polls nothing changes by itself.
"""

from collections import OrderedDict, deque
from collections.abc import Sized
from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from lorakeet.messages import Adapter
from lorakeet.scheduling.ranges import RangeAllocator
from lorakeet.scheduling.sequence import AdapterKey, adapter_key

MAX_STAGED = 4  # adapters that are in host memory on their way to the device


class Loader(Protocol):
    def read(self, adapter: Adapter) -> Future[Any]:
        """Gives an image, whose length is the room that it needs, or fails with the reason."""

    def install(self, image: Any, slot: int, offset: int) -> Future[Any]: ...

    def forget(self, version: str) -> None: ...


class State(Enum):
    COLD = auto()
    READING = auto()
    NEEDS_ROOM = auto()
    INSTALLING = auto()
    READY = auto()


@dataclass(eq=False)
class _Entry:
    key: AdapterKey
    adapter: Adapter
    state: State = State.COLD
    wanted_by: int = 0  # sequences, waiting or running
    used_by: int = 0  # running sequences
    image: Sized = ()
    slot: int = 0
    room: range = range(0)


class AdapterResidency:
    def __init__(self, loader: Loader, memory: range, slots: range) -> None:
        self.loads = 0
        self.used_bytes = 0
        self._loader = loader
        self._memory = RangeAllocator(memory.start, memory.stop)
        self._free_slots = list(reversed(slots))
        self._entries: dict[AdapterKey, _Entry] = {}
        self._staged: dict[_Entry, Future[Any]] = {}  # each with its latest piece of work
        self._evictable: OrderedDict[_Entry, None] = OrderedDict()  # ready and unused, least recently used first
        self._to_warm: deque[Adapter] = deque()
        self._slots = len(slots)

    @property
    def resident(self) -> int:
        return self._slots - len(self._free_slots)

    def want(self, adapter: Adapter) -> None:
        entry = self._entry(adapter)
        entry.adapter = adapter
        entry.wanted_by += 1

    def unwant(self, key: AdapterKey) -> None:
        entry = self._entries[key]
        entry.wanted_by -= 1
        if entry.state is State.COLD:
            self._unload(entry)

    def advance(self, key: AdapterKey) -> State:
        """Brings a wanted adapter a step closer to READY, evicting others if it must."""
        entry = self._entries[key]
        if entry.state is State.COLD and len(self._staged) < MAX_STAGED:
            self._read(entry)
        while entry.state is State.NEEDS_ROOM and not self._install(entry) and self._evictable:
            self._unload(next(iter(self._evictable)))
        return entry.state

    def use(self, key: AdapterKey) -> int:
        """The slot of a READY adapter, which keeps it until `release`."""
        entry = self._entries[key]
        entry.used_by += 1
        self._evictable.pop(entry, None)
        return entry.slot

    def release(self, key: AdapterKey) -> None:
        entry = self._entries[key]
        entry.used_by -= 1
        if entry.used_by == 0:
            self._evictable[entry] = None

    def warm(self, adapter: Adapter) -> None:
        self._to_warm.append(adapter)

    def forget(self, version: str) -> None:
        for entry in [entry for entry in self._evictable if version in dict(entry.key)]:
            self._unload(entry)
        self._loader.forget(version)

    def poll(self) -> dict[AdapterKey, BaseException]:
        """Takes note of finished work. Returns the adapters that could not be loaded, with the reasons."""
        failures = {}
        for entry, work in list(self._staged.items()):
            if not work.done():
                continue
            if error := work.exception():
                failures[entry.key] = error
                self._unload(entry)
            elif entry.state is State.INSTALLING:
                del self._staged[entry]
                entry.state, self._evictable[entry] = State.READY, None
                self.loads += 1
            else:
                entry.state, entry.image = State.NEEDS_ROOM, work.result()
                if not entry.wanted_by and not self._install(entry):  # nothing is evicted on a mere guess
                    self._unload(entry)
                    self._to_warm.clear()
        while self._to_warm and not self._staged:
            if (entry := self._entry(self._to_warm.popleft())).state is State.COLD:
                self._read(entry)
        return failures

    def _entry(self, adapter: Adapter) -> _Entry:
        key = adapter_key(adapter)
        return self._entries.setdefault(key, _Entry(key, adapter))

    def _read(self, entry: _Entry) -> None:
        entry.state, self._staged[entry] = State.READING, self._loader.read(entry.adapter)

    def _install(self, entry: _Entry) -> bool:
        room = self._memory.take(len(entry.image)) if self._free_slots else None
        if room is None:
            return False
        entry.slot, entry.room = self._free_slots.pop(), room
        self.used_bytes += len(room)
        self._staged[entry] = self._loader.install(entry.image, entry.slot, room.start)
        entry.state, entry.image = State.INSTALLING, ()
        return True

    def _unload(self, entry: _Entry) -> None:
        if entry.state in (State.INSTALLING, State.READY):
            self._free_slots.append(entry.slot)
            self._memory.give_back(entry.room)
            self.used_bytes -= len(entry.room)
        self._staged.pop(entry, None)
        self._evictable.pop(entry, None)
        entry.state, entry.image = State.COLD, ()
        if not entry.wanted_by:
            del self._entries[entry.key]
