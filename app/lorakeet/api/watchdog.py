"""Tells a hung engine from a slow one.

One step of a big model on a CPU can take a minute, so silence alone proves little. An engine that owes an answer and
uses no CPU is deadlocked or stopped, and is given far less time than one that is still computing.
"""

import asyncio

import psutil

from lorakeet.engine.client import EngineClient
from lorakeet.settings import Settings


class Watchdog:
    def __init__(self, engine: EngineClient, settings: Settings) -> None:
        self._engine, self._settings = engine, settings
        self._process = psutil.Process(engine.pid)

    def trouble(self) -> str | None:
        """Why the engine cannot generate just now."""
        if self._engine.lost.done():
            return self._engine.lost.result()
        try:
            return "The engine process is stopped." if self._process.status() == psutil.STATUS_STOPPED else None
        except psutil.NoSuchProcess:
            return "The engine process has ended."

    async def run(self) -> None:
        """Ends a hung engine, which fails every open request."""
        try:
            reason = await self._wait_for_hang()
        except psutil.NoSuchProcess:
            return  # its socket has said so already
        await self._engine.close(reason)

    async def _wait_for_hang(self) -> str:
        stall_timeout, step_timeout = self._settings.stall_timeout, self._settings.step_timeout
        interval = min(1.0, stall_timeout / 4, step_timeout / 4)
        # Time is counted in checks, so that a pause of this process, or of the machine, is not blamed on the engine.
        stalled = silent = cpu_seconds = 0.0
        while stalled < stall_timeout and silent < step_timeout:
            await asyncio.sleep(interval)
            silent = min(silent + interval, self._engine.silent_seconds)
            before, cpu_seconds = cpu_seconds, sum(self._process.cpu_times()[:4])
            owes = self._engine.silent_seconds >= interval or self.trouble() is not None
            stalled = stalled + interval if owes and cpu_seconds == before else 0.0
        if stalled >= stall_timeout:
            return f"The engine hung: it did nothing for {stall_timeout:g} s (--stall-timeout)."
        return f"The engine hung: one step took over {step_timeout:g} s (--step-timeout)."
