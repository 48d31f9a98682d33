"""Whole files under a root, in a folder or a bucket. A file is either all there and durable, or absent."""

import contextlib
import errno
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec

from lorakeet.errors import StartupError, UnavailableError

ABANDONED_SECONDS = 600
# The defaults retry for minutes, and a request may be waiting.
S3_OPTIONS = {"config_kwargs": {"connect_timeout": 2, "read_timeout": 20, "retries": {"total_max_attempts": 2}}}
ATTEMPTS = 2  # s3fs's own, around each of those


@contextlib.contextmanager
def reaching_store() -> Iterator[None]:
    """Each of fsspec's back ends has errors of its own."""
    try:
        yield
    except Exception as error:
        # s3fs reports a missing bucket as a missing file, but it is no empty store.
        if isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error.__cause__):
            raise
        reason = getattr(error, "strerror", None) or error
        raise UnavailableError(f"The adapter store is not available: {reason}.") from error


class Storage:
    """A bucket, where each write is atomic and durable by itself. A missing file raises FileNotFoundError."""

    def __init__(self, filesystem: Any, root: str) -> None:
        self._filesystem = filesystem
        self._root = root.rstrip("/")

    @reaching_store()
    def files(self, folder: str, nested: bool = False) -> dict[str, int]:
        """The size of each file, by its path from the root."""
        try:
            if nested:
                found = self._filesystem.find(self._path(folder), detail=True).values()
            else:
                found = self._filesystem.ls(self._path(folder), detail=True)
        except FileNotFoundError:
            return {}
        return {item["name"].removeprefix(f"{self._root}/"): item["size"] for item in found if item["type"] == "file"}

    @reaching_store()
    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        content: bytes = self._filesystem.cat_file(self._path(name), start=start, end=stop)
        return content

    @reaching_store()
    def get(self, name: str, target: Path) -> None:
        self._filesystem.get_file(self._path(name), str(target))

    @reaching_store()
    def put(self, source: Path, name: str) -> None:
        self._filesystem.put_file(str(source), self._path(name))

    @reaching_store()
    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._filesystem.rm_file(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"


class FolderStorage(Storage):
    """Gives a folder the guarantees of a bucket."""

    def files(self, folder: str, nested: bool = False) -> dict[str, int]:
        # A file that is replaced during a listing can be missed together with its successor.
        found = super().files(folder, nested)
        while not nested and (again := super().files(folder)) != found:
            found = again
        return found

    @reaching_store()
    def get(self, name: str, target: Path) -> None:
        _link_or_copy(Path(self._path(name)), target)

    @reaching_store()
    def put(self, source: Path, name: str) -> None:
        incoming = Path(self._path("incoming"))
        _make_folder(incoming)
        _remove_abandoned(incoming)
        partial = incoming / uuid.uuid4().hex
        try:
            _link_or_copy(source, partial)
            _sync(partial)
            _move_into_place(partial, Path(self._path(name)))
        finally:
            partial.unlink(missing_ok=True)

    @reaching_store()
    def remove(self, name: str) -> None:
        path = Path(self._path(name))
        with contextlib.suppress(FileNotFoundError):
            path.unlink()
            _sync(path.parent)
        with contextlib.suppress(OSError):  # unless it is empty
            path.parent.rmdir()


def open_storage(location: str) -> Storage:
    if "://" not in location or location.startswith("file://"):
        root = Path(location.removeprefix("file://")).expanduser().absolute()
        return FolderStorage(fsspec.filesystem("file"), str(root.resolve()))
    options = S3_OPTIONS if location.startswith("s3://") else {}
    try:
        filesystem, path = fsspec.url_to_fs(location, use_listings_cache=False, skip_instance_cache=True, **options)
    except ImportError as error:
        raise StartupError(f"The store {location} needs a package: {error}. S3's is in lorakeet[s3].") from error
    except ValueError as error:
        raise StartupError(f"The store {location} is not supported: {error}.") from error
    filesystem.retries = ATTEMPTS
    return Storage(filesystem, path)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # another disk, or one without links
        shutil.copyfile(source, target)


def _move_into_place(partial: Path, target: Path) -> None:
    while True:
        try:
            _make_folder(target.parent)
            partial.replace(target)
            break
        except FileNotFoundError:  # a deletion removed the empty folder in between
            if not partial.exists():
                raise
    with contextlib.suppress(FileNotFoundError):
        _sync(target.parent)
    _sync(target.parent.parent)  # whoever made the folder may not have got this far


def _make_folder(folder: Path) -> None:
    if folder.is_dir():
        return
    _make_folder(folder.parent)
    try:
        folder.mkdir()
    except FileExistsError:
        if folder.is_symlink() or folder.is_file():
            raise NotADirectoryError(errno.ENOTDIR, f"{folder.name} is not a folder") from None
    _sync(folder.parent)


def _remove_abandoned(incoming: Path) -> None:
    """What a killed server left. A copy in progress keeps touching its file."""
    for path in incoming.iterdir():
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_ctime > ABANDONED_SECONDS:
                path.unlink()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
