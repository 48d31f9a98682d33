"""What this server last saw of each name. It looks again only when a request asks, so an idle server does nothing."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from lorakeet.adapters.store import History, Record, Store
from lorakeet.errors import UnavailableError

REFRESH_SECONDS = 0.75  # an older view is renewed behind the request that finds it
STALE_SECONDS = 1.5  # an older view is renewed before it is used
PATIENCE_SECONDS = 1.0  # a store that takes longer counts as down, and the old view serves
LOOK_SECONDS = 10  # with no view to fall back on
LOOK_AT_ALL_SECONDS = 120

T = TypeVar("T")
logger = logging.getLogger(__name__)


@dataclass
class View:
    history: History
    seen_at: float  # it shows all that any server did before this
    order: float  # it shows all that this server did before this
    renewal: asyncio.Task[None] | None = None
    wait_until: float = 0.0  # for that renewal


class Names:
    def __init__(self, store: Store, on_change: Callable[[set[str], set[str]], None]) -> None:
        """`on_change` hears of the versions that a name gained and lost."""
        self._store = store
        self._on_change = on_change
        self._views: dict[str, View] = {}  # only of names that exist
        self._changed_at = 0.0  # when this server last wrote
        self._turns = WeakValueDictionary[str, asyncio.Lock]()
        self._down = False
        # Its own threads, so that a look never queues behind an upload or a download.
        self._threads = ThreadPoolExecutor(16, "adapter-names")

    async def find(self, name: str, version: str | None) -> Record:
        if view := self._views.get(name):
            age = time.monotonic() - view.seen_at
            if age > REFRESH_SECONDS and view.renewal is None:
                view.renewal = asyncio.create_task(self._renew(view))
                view.wait_until = time.monotonic() + PATIENCE_SECONDS
            if age > STALE_SECONDS and view.renewal and (patience := view.wait_until - time.monotonic()) > 0:
                await asyncio.wait([view.renewal], timeout=patience)
        if (view := self._views.get(name)) and (upload := view.history.find(version)):
            return upload
        # Absence is never remembered: another server may have taken the upload a moment ago.
        return (await self.look(name)).require(version)

    async def look(self, name: str) -> History:
        started = time.monotonic()
        history = await self._ask(partial(self._store.history, name), LOOK_SECONDS)
        self._see(history, started, started)
        return history

    async def look_at_all(self) -> list[History]:
        started = time.monotonic()
        histories = await self._ask(self._store.histories, LOOK_AT_ALL_SECONDS)
        for name in list(self._views):
            self._see(histories.get(name, History(name)), started, started)
        return [history for history in histories.values() if history.current]

    async def change(self, name: str, write: Callable[[], Awaitable[History]]) -> History:
        """This server's own writes to a name take turns, so that the view it ends with is the last one's."""
        async with self._turns.setdefault(name, asyncio.Lock()):
            started = time.monotonic()
            history = await write()
            self._changed_at = time.monotonic()
            self._see(history, started, self._changed_at)
        return history

    def close(self) -> None:
        for view in self._views.values():
            if view.renewal:
                view.renewal.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _ask(self, question: Callable[[], T], seconds: float) -> T:
        try:
            return await asyncio.wait_for(asyncio.get_running_loop().run_in_executor(self._threads, question), seconds)
        except TimeoutError as error:
            raise UnavailableError(f"The adapter store has not answered for {seconds} seconds.") from error

    async def _renew(self, view: View) -> None:
        try:
            await self.look(view.history.name)
            self._down = False
        except UnavailableError as error:
            self._report(error)
            view.seen_at = time.monotonic()
        finally:
            view.renewal = None

    def _report(self, error: UnavailableError) -> None:
        if not self._down:
            logger.warning("%s Serving the adapters that this server holds.", error.message)
        self._down = True

    def _see(self, history: History, started: float, order: float) -> None:
        view = self._views.get(history.name)
        # A slow look must not undo a later one, nor bring back a name that was deleted meanwhile.
        if order < (view.order if view else self._changed_at):
            return
        before = set(view.history.uploads) if view else set()
        if history.current is None:
            self._views.pop(history.name, None)
        elif view:
            view.history, view.seen_at, view.order = history, started, order
        else:
            self._views[history.name] = View(history, started, order)
        self._on_change(history.uploads.keys() - before, before - history.uploads.keys())
