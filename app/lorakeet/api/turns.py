"""Bounds the rate of events over all streams.

An event costs ten times what a token does, mostly in the system's write. A GPU can make tokens faster than one
process can send events, and new requests would then wait behind them. So past this rate, streams take turns, and each
event holds all the tokens that came meanwhile. First and last tokens never wait.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic

EVENTS_PER_SECOND = 8000  # about a quarter of a core
BURST_SECONDS = 0.01  # how much of an unused allowance is kept
TICK_SECONDS = 0.001


class Pacer:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[Callable[[], None]] = deque()
        self._spent_until = 0.0

    def in_turn(self, wake: Callable[[], None]) -> None:
        if not self._waiting:
            if self._spend():
                wake()
                return
            self._loop.call_later(TICK_SECONDS, self._release)
        self._waiting.append(wake)

    def _release(self) -> None:
        while self._waiting and self._spend():
            self._waiting.popleft()()
        if self._waiting:
            self._loop.call_later(TICK_SECONDS, self._release)

    def _spend(self) -> bool:
        now = monotonic()
        if self._spent_until > now:
            return False
        self._spent_until = max(self._spent_until, now - BURST_SECONDS) + 1 / EVENTS_PER_SECOND
        return True
