"""Streams send their events a few at a time, so that the event loop sees to everything else in between.

An event costs ten times what a token does, mostly in the system's write, and a GPU can make tokens faster than one
process can send events. Events then get only the time that requests and the engine leave, and each holds the tokens
that came while its stream stood in line. Nothing waits while the loop is idle.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable

EVENTS_AT_ONCE = 8


class Turns:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._line: OrderedDict[Callable[[], None], None] = OrderedDict()

    def join(self, wake: Callable[[], None]) -> None:
        """A stream that is in line already keeps its one place."""
        if not self._line:
            self._loop.call_soon(self._admit)
        self._line[wake] = None

    def _admit(self) -> None:
        for _ in range(min(EVENTS_AT_ONCE, len(self._line))):
            wake, _ = self._line.popitem(last=False)
            wake()
        if self._line:
            self._loop.call_soon(self._admit)
