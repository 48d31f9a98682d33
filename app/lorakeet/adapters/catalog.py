"""The adapters that a server offers, stored and preloaded: their life cycle, and leases for requests."""

import asyncio
import builtins
import contextlib
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from typing import Self, TypeVar

from lorakeet.adapters.cache import Cache
from lorakeet.adapters.convert import Converted, convert_files
from lorakeet.adapters.description import Description, describe
from lorakeet.adapters.files import File
from lorakeet.adapters.lease import Lease, blend, check_weights
from lorakeet.adapters.names import Names
from lorakeet.adapters.preload import Preloaded, preload_adapters
from lorakeet.adapters.scratch import Scratch
from lorakeet.adapters.storage import open_storage
from lorakeet.adapters.store import NAME, History, Record, Store
from lorakeet.adapters.stored import Summary
from lorakeet.checkpoint.weights import Checkpoint
from lorakeet.errors import ConflictError, InvalidInputError, StartupError, UnavailableError
from lorakeet.messages import Adapter, AdapterPart

__all__ = ["Catalog", "Description", "Lease"]

CACHE_BYTES = 8 << 30
LIST_THREADS = 4
T = TypeVar("T")


class Catalog:
    """Call it from one event loop. Whatever touches a disk or the network runs in threads."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        store: Store,
        max_upload_bytes: int,
        on_deleted: Callable[[str], None],
        cache_bytes: int,
    ) -> None:
        self._checkpoint = checkpoint
        self._store = store
        self._max_upload_bytes = max_upload_bytes
        self._scratch = Scratch()
        self._preloaded = Preloaded()
        self._threads = ThreadPoolExecutor(16, "adapter-store")
        self._listers = ThreadPoolExecutor(LIST_THREADS, "adapter-list")  # so that no listing holds up a load
        self._converters = ThreadPoolExecutor(2, "adapter-convert")  # few, to bound the memory of uploads
        self._cache = Cache(store, checkpoint, self._scratch.path, cache_bytes, self._threads, on_deleted)
        self._names = Names(store, self._cache.track_names)
        self._summary = lru_cache(1 << 17)(store.summary)

    @classmethod
    async def open(
        cls,
        checkpoint: Checkpoint,
        store: str,
        preload: Path | None,
        max_upload_bytes: int,
        on_deleted: Callable[[str], None],
        cache_bytes: int = CACHE_BYTES,
    ) -> Self:
        """Reads no stored adapter. `on_deleted` gets a version once no name and no lease holds it."""
        opened = Store(await asyncio.to_thread(open_storage, store))
        try:
            await asyncio.to_thread(opened.check_format)
        except UnavailableError as error:
            raise StartupError(f"Cannot open {store}. {error.message}") from error
        catalog = cls(checkpoint, opened, max_upload_bytes, on_deleted, cache_bytes)
        try:
            if preload is not None:
                scratch = catalog._scratch.path
                catalog._preloaded = await catalog._run(
                    preload_adapters, preload, scratch, checkpoint, max_upload_bytes
                )
        except BaseException:
            await catalog.close()
            raise
        catalog._cache.track_names([file.version for file in catalog._preloaded.files.values()], ())
        return catalog

    async def close(self) -> None:
        self._names.close()
        for threads in (self._threads, self._listers, self._converters):
            threads.shutdown(wait=False, cancel_futures=True)
        await asyncio.to_thread(self._scratch.close)

    @property
    def preloaded(self) -> list[Adapter]:
        return [(AdapterPart(file.version, str(file.path)),) for file in self._preloaded.files.values()]

    async def lease(self, selector: str | dict[str, float]) -> Lease:
        """For `name`, `name@version` or a blend of such. The files stay readable until the lease is released."""
        lease = Lease()
        try:
            if isinstance(selector, str):
                name, file = await self._hold(selector, lease)
                lease.adapter, lease.label = (AdapterPart(file.version, str(file.path)),), f"{name}@{file.version}"
            else:
                check_weights(selector)
                parts = [(*await self._hold(part, lease), weight) for part, weight in selector.items()]
                lease.adapter, lease.label = blend(parts)
        except BaseException:
            lease.release()
            raise
        return lease

    async def list(self) -> list[Description]:
        stored = [item for item in await self._names.look_at_all() if item.name not in self._preloaded]
        run = asyncio.get_running_loop().run_in_executor
        shares = (run(self._listers, self._describe_all, stored[start::LIST_THREADS]) for start in range(LIST_THREADS))
        descriptions = [description for share in await asyncio.gather(*shares) for description in share]
        descriptions += [self._preloaded.describe(name, None) for name in self._preloaded.files]
        return sorted(descriptions, key=lambda description: description.name)

    async def describe(self, selector: str) -> Description:
        name, version = _split(selector)
        if name in self._preloaded:
            return self._preloaded.describe(name, version)
        while True:
            history = await self._names.look(name)
            with contextlib.suppress(FileNotFoundError):  # it changed under us
                return await self._run(self._describe, history, history.require(version))

    @contextlib.asynccontextmanager
    async def workspace(self) -> AsyncIterator[Path]:
        """A folder for one upload's files."""
        try:
            folder = Path(tempfile.mkdtemp(dir=self._scratch.path))
            try:
                yield folder
            finally:
                await asyncio.shield(self._run(shutil.rmtree, folder, True))
        except OSError as error:
            raise UnavailableError(f"The server cannot write its temporary files: {error.strerror}.") from error

    def check_writable(self, name: str) -> None:
        if not NAME.fullmatch(name):
            raise InvalidInputError(f"The name {name!r:.140} does not match {NAME.pattern}.", "name")
        self._preloaded.check_writable(name)

    async def add(self, name: str, files: builtins.list[File], alpha: float | None = None) -> Description:
        """Returns once the adapter is durable, usable and current."""
        self.check_writable(name)
        async with self.workspace() as folder:
            convert = partial(convert_files, files, folder / "stored", self._checkpoint, alpha, self._max_upload_bytes)
            file = await asyncio.get_running_loop().run_in_executor(self._converters, convert)
            history = await self._write(self._store.add, name, file.version, file.path)
            self._cache.add(file)
        return self._describe(history, history.require(file.version), file.summary)

    async def activate(self, name: str, version: str) -> Description:
        self._preloaded.check_writable(name)
        (await self.lease(f"{name}@{version}")).release()  # a damaged version never becomes current
        async with self.workspace() as folder:
            await self._write(self._store.activate, name, version, folder)
        return await self.describe(f"{name}@{version}")

    async def delete(self, selector: str) -> None:
        name, version = _split(selector)
        self._preloaded.check_writable(name)
        await self._write(self._store.delete, name, version)

    async def _hold(self, selector: str, lease: Lease) -> tuple[str, Converted]:
        name, version = _split(selector)
        if name in self._preloaded:
            return name, self._preloaded.find(name, version)
        upload = await self._names.find(name, version)
        while True:
            try:
                file = await self._cache.pin(upload)
            except FileNotFoundError as error:  # another server replaced or deleted it
                missing, upload = upload, (await self._names.look(name)).require(version)
                if upload == missing:
                    raise UnavailableError(f"The file of {name}@{upload.version} cannot be fetched.") from error
            else:
                lease.releases.append(partial(self._cache.unpin, file.version))
                return name, file

    async def _write(self, change: Callable[..., History], name: str, *arguments: object) -> History:
        return await self._names.change(name, partial(self._run, change, name, *arguments))

    def _run(self, function: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    def _describe(self, history: History, upload: Record, summary: Summary | str | None = None) -> Description:
        try:
            summary = summary or self._cache.summary(upload.version) or self._summary(upload)
        except (ConflictError, UnavailableError) as error:
            summary = error.message
        return describe(upload.name, upload.version, [*history.uploads], summary, upload.size, upload.stamp / 1e9)

    def _describe_all(self, histories: builtins.list[History]) -> builtins.list[Description]:
        descriptions = []
        for history in histories:
            with contextlib.suppress(FileNotFoundError):  # deleted since the listing
                descriptions.append(self._describe(history, history.require(None)))
        return descriptions


def _split(selector: str) -> tuple[str, str | None]:
    name, at, version = selector.partition("@")
    return name, version if at else None
