"""This server's own files of the versions in use. They outlast deletion from the store, and the store's outages."""

import asyncio
import hashlib
import itertools
import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path

from lorakeet.adapters.base_copies import fingerprint
from lorakeet.adapters.convert import Converted
from lorakeet.adapters.store import Record, Store
from lorakeet.adapters.stored import VERSION_DIGITS, Summary, damaged, file_header, misfits, read_manifest, wrong_base
from lorakeet.checkpoint.weights import Checkpoint
from lorakeet.errors import ConflictError

logger = logging.getLogger(__name__)


class Cache:
    """Bounded in bytes, least recently used first. A pinned version stays, whatever the bound."""

    def __init__(
        self,
        store: Store,
        checkpoint: Checkpoint,
        folder: Path,
        max_bytes: int,
        threads: Executor,
        on_deleted: Callable[[str], None],
    ) -> None:
        self._store = store
        self._checkpoint = checkpoint
        self._folder = folder
        self._max_bytes = max_bytes
        self._threads = threads
        self._on_deleted = on_deleted
        self._files: OrderedDict[str, Converted] = OrderedDict()
        self._bytes = 0
        self._pins: Counter[str] = Counter()
        self._names: Counter[str] = Counter()  # how many names hold each version
        self._fetches: dict[str, asyncio.Task[Converted]] = {}  # by the path in the store
        self._serial = itertools.count()

    async def pin(self, upload: Record) -> Converted:
        """Raises FileNotFoundError if the upload has left the store before it could be fetched."""
        self._pins[upload.version] += 1
        try:
            while upload.version not in self._files:
                if upload.path not in self._fetches:
                    self._fetches[upload.path] = asyncio.create_task(self._fetch(upload))
                await asyncio.shield(self._fetches[upload.path])
        except BaseException:
            self.unpin(upload.version)
            raise
        self._files.move_to_end(upload.version)
        return self._files[upload.version]

    def unpin(self, version: str) -> None:
        self._let_go(self._pins, version)
        self._trim()

    def summary(self, version: str) -> Summary | None:
        file = self._files.get(version)
        return file.summary if file else None

    def track_names(self, gained: Iterable[str], lost: Iterable[str]) -> None:
        """A name has gained and lost these versions."""
        self._names.update(gained)
        for version in lost:
            self._let_go(self._names, version)

    def add(self, file: Converted) -> None:
        """Takes the file over, if its version is still wanted. It replaces any earlier copy, which may be damaged."""
        if file.version not in self._names and file.version not in self._pins:
            file.path.unlink()
            return
        if file.version not in self._files:
            self._bytes += file.size
        self._files[file.version] = replace(file, path=file.path.replace(self._folder / f"{file.version}.safetensors"))
        self._trim()

    def _let_go(self, holders: Counter[str], version: str) -> None:
        holders[version] -= 1
        if not holders[version]:
            del holders[version]
            if version not in self._names and version not in self._pins:
                self._evict(version)
                self._on_deleted(version)

    def _trim(self) -> None:
        while self._bytes > self._max_bytes:
            idle = next((version for version in self._files if version not in self._pins), None)
            if idle is None:
                return
            self._evict(idle)

    def _evict(self, version: str) -> None:
        if file := self._files.pop(version, None):
            self._bytes -= file.size
            # Freeing a large file's blocks is slow, so a thread does it, under a name that nothing will reuse.
            try:
                self._threads.submit(file.path.replace(self._folder / f"evicted-{next(self._serial)}").unlink)
            except (OSError, RuntimeError):  # the disk is full, or the server is closing
                file.path.unlink(missing_ok=True)

    async def _fetch(self, upload: Record) -> Converted:
        target = self._folder / f"fetched-{next(self._serial)}"
        try:
            file = await asyncio.get_running_loop().run_in_executor(self._threads, self._download, upload, target)
            self.add(file)
            return file
        except ConflictError as error:
            refusal = ConflictError(f"The adapter {upload.name!r} cannot be served. {error.message}", "adapter")
            logger.warning("%s", refusal.message)
            raise refusal from error
        finally:
            del self._fetches[upload.path]
            target.unlink(missing_ok=True)

    def _download(self, upload: Record, target: Path) -> Converted:
        self._store.fetch(upload, target)
        with target.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest()[:VERSION_DIGITS] != upload.version:
                raise damaged(upload.version)
            header = file_header(file)
        manifest = read_manifest(header)
        for misfit in misfits(manifest, header.entries, self._checkpoint.spec):
            raise wrong_base(upload.version, misfit)
        for key, expected in manifest.assumes.items():
            if fingerprint(self._checkpoint, key) != expected:
                raise wrong_base(upload.version, f"it came with a copy of {key}, and this model's differs")
        return Converted(upload.version, target, upload.size, Summary.of(manifest))
