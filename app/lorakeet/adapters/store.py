"""Every version of every adapter, as files that are written once. All calls block.

    format.json                               {"format": 1}
    adapters/NAME/STAMP.VERSION.safetensors   an upload
    adapters/NAME/STAMP.VERSION.activated     an empty record that an older version was made current

One listing tells all about a name, and one atomic write changes it. No two writers ever write the same path and no
file is shared between names, so servers need no lock, and a crash leaves nothing half done.
"""

import json
import re
import secrets
import time
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lorakeet.adapters.storage import Storage
from lorakeet.adapters.stored import Summary, damaged, read_summary
from lorakeet.checkpoint.tensor_file import header_size
from lorakeet.errors import ConflictError, NotFoundError, StartupError, UnavailableError

FORMAT = 1
FORMAT_FILE = "format.json"
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
RECORD = re.compile(rf"adapters/({NAME.pattern})(?:~\w+)?/(\d{{20}})-[0-9a-f]+\.([0-9a-f]+)\.(safetensors|activated)")


@dataclass(frozen=True, order=True)
class Record:
    stamp: int  # nanoseconds since 1970, and later than every record that its writer saw
    path: str
    name: str
    version: str
    size: int
    is_upload: bool


@dataclass(frozen=True)
class History:
    name: str
    records: tuple[Record, ...] = ()  # oldest first

    @cached_property
    def uploads(self) -> dict[str, Record]:
        """By version, oldest first."""
        return {record.version: record for record in self.records if record.is_upload}

    @cached_property
    def current(self) -> Record | None:
        versions = (record.version for record in reversed(self.records) if record.version in self.uploads)
        return self.uploads.get(next(versions, ""))

    def find(self, version: str | None) -> Record | None:
        return self.current if version is None else self.uploads.get(version)

    def require(self, version: str | None) -> Record:
        if record := self.find(version):
            return record
        if self.current is None:
            raise NotFoundError(f"There is no adapter named {self.name!r:.140}.", "adapter")
        raise no_version(self.name, version)


def no_version(name: str, version: str | None) -> NotFoundError:
    return NotFoundError(f"The adapter {name!r} has no version {version!r:.80}.", "adapter")


class Store:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._marked = False

    def check_format(self) -> None:
        """A new store is left untouched until its first upload."""
        try:
            found = json.loads(self._storage.read(FORMAT_FILE))["format"]
        except FileNotFoundError:
            return
        except (ValueError, LookupError, TypeError) as error:
            raise StartupError(f'The store\'s {FORMAT_FILE} is damaged. It held {{"format": {FORMAT}}}.') from error
        if found != FORMAT:
            raise StartupError(f"The store has format {found!r}, and this Lorakeet reads format {FORMAT}. Upgrade it.")
        self._marked = True

    def history(self, name: str) -> History:
        return History(name, tuple(self._list(_folder(name))) if NAME.fullmatch(name) else ())

    def histories(self) -> dict[str, History]:
        by_name: dict[str, list[Record]] = {}
        for record in self._list("adapters", nested=True):
            by_name.setdefault(record.name, []).append(record)
        return {name: History(name, tuple(records)) for name, records in by_name.items()}

    def summary(self, upload: Record) -> Summary:
        try:
            size = header_size(self._storage.read(upload.path, 0, 8) if upload.size else b"", upload.size)
            return read_summary(self._storage.read(upload.path, 8, size))
        except ValueError as error:
            raise damaged(upload.version, error) from error

    def fetch(self, upload: Record, target: Path) -> None:
        self._storage.get(upload.path, target)

    def add(self, name: str, version: str, file: Path) -> History:
        """A version that exists is written afresh, which also repairs it."""
        if not self._marked:
            marker = file.with_name(FORMAT_FILE)
            marker.write_text(json.dumps({"format": FORMAT}) + "\n")
            self._storage.put(marker, FORMAT_FILE)
            self._marked = True
        return self._append(self.history(name), version, file, "safetensors")

    def activate(self, name: str, version: str, scratch: Path) -> History:
        history = self.history(name)
        history.require(version)
        (scratch / "empty").touch()
        return self._append(history, version, scratch / "empty", "activated")

    def delete(self, name: str, version: str | None) -> History:
        history = self.history(name)
        upload = history.require(version)
        if version is not None and upload == history.current:
            raise ConflictError(f"{name}@{version} is current. Activate another version, or delete {name} whole.")
        doomed = [record for record in history.records if version in (None, record.version)]
        # The current version goes last, so that no other becomes current on the way, even after a crash.
        for record in sorted(doomed, key=lambda record: (record.version == upload.version, record.is_upload)):
            self._storage.remove(record.path)
        return History(name, tuple(record for record in history.records if record not in doomed))

    def _list(self, folder: str, nested: bool = False) -> list[Record]:
        records = sorted(_records(self._storage.files(folder, nested)))
        if records and not self._marked:  # another server has begun the store
            self.check_format()
        elif self._marked and not records:  # a disk that is not mounted must not pass for an empty store
            try:
                self._storage.read(FORMAT_FILE)
            except FileNotFoundError as error:
                raise UnavailableError(f"The adapter store is not available: its {FORMAT_FILE} is gone.") from error
        return records

    def _append(self, history: History, version: str, file: Path, kind: str) -> History:
        stamp = max([time.time_ns(), *(record.stamp + 1 for record in history.records)])
        path = f"{_folder(history.name)}/{stamp:020}-{secrets.token_hex(4)}.{version}.{kind}"
        self._storage.put(file, path)
        (new,) = _records({path: file.stat().st_size})
        kept = []
        for record in history.records:
            if not record.is_upload or (new.is_upload and record.version == version):
                self._storage.remove(record.path)  # superseded
            else:
                kept.append(record)
        return History(history.name, (*kept, new))


def _folder(name: str) -> str:
    """The suffix keeps `Bard` and `bard` apart on a disk that ignores case."""
    return f"adapters/{name}" if name == name.lower() else f"adapters/{name}~{zlib.crc32(name.encode()):08x}"


def _records(files: dict[str, int]) -> Iterable[Record]:
    for path, size in files.items():
        if (match := RECORD.fullmatch(path)) and path.startswith(f"{_folder(match[1])}/"):
            yield Record(int(match[2]), path, match[1], match[3], size, is_upload=match[4] == "safetensors")
