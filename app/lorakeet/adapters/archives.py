"""Unpacks the files that may matter from a zip or a tar, within limits and under names of our own."""

import gzip
import io
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, cast

from lorakeet.adapters.files import MAX_FILES, File, may_matter, read_label
from lorakeet.errors import InvalidInputError, TooLargeError

MAX_INDEX_BYTES = 8 << 20
# zipfile and tarfile let all of these out of a damaged archive.
DAMAGE = (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, RuntimeError)


@dataclass(frozen=True)
class Member:
    name: str
    size: int
    plain: bool  # a file or a folder, not a link or a device
    open: Callable[[], IO[bytes] | None]


class Metered(io.RawIOBase):
    """Bounds what is read of an archive besides its members' content: both libraries hold all that in memory."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self.allowance = MAX_INDEX_BYTES
        self._file = file

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size if 0 <= size <= self.allowance else self.allowance + 1)
        self.allowance -= len(data)
        if self.allowance < 0:
            raise TooLargeError(f"The archive's list of files is larger than {MAX_INDEX_BYTES:,} bytes.")
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_SET and offset < 0:
            raise ValueError("it points before its own start")
        return self._file.seek(offset, whence)

    def seekable(self) -> bool:
        return True


def unpack(archive: File, folder: Path, max_bytes: int) -> list[File]:
    try:
        with archive.path.open("rb") as file:
            magic = file.peek(2)[:2]
            stream = Metered(gzip.GzipFile(fileobj=file) if magic == b"\x1f\x8b" else file)
            members = _zip_members(stream) if magic == b"PK" else _tar_members(stream)
            return list(_extract(members, stream, folder, max_bytes))
    except (*DAMAGE, OverflowError, IndexError) as error:
        raise InvalidInputError(
            f"{archive.label.name!r:.200} is not a whole, unencrypted zip or tar archive: {error!s:.200}."
        ) from error


def _extract(members: Iterator[Member], stream: Metered, folder: Path, max_bytes: int) -> Iterator[File]:
    unpacked = 0
    for index, member in enumerate(members):
        label = read_label(member.name)
        if not member.plain or member.size < 0:
            raise InvalidInputError(
                f"{member.name!r:.200} in the archive is a link or a special file. Pack real files."
            )
        unpacked += member.size
        if unpacked > max_bytes or index >= MAX_FILES:
            raise TooLargeError(f"The archive unpacks to more than {max_bytes:,} bytes or {MAX_FILES:,} files.")
        if may_matter(label) and (content := member.open()):
            # Content that cannot be compressed grows a little.
            spare, stream.allowance = stream.allowance, stream.allowance + member.size + member.size // 8
            with content, (folder / f"member-{index}").open("xb") as target:
                shutil.copyfileobj(content, target, 1 << 20)
            stream.allowance = min(spare, stream.allowance)
            yield File(label, Path(target.name))


def _zip_members(stream: Metered) -> Iterator[Member]:
    with zipfile.ZipFile(stream) as archive:
        for info in archive.infolist():
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("only deflate compression is read")  # zipfile bounds the output of no other
            plain = stat.S_IFMT(info.external_attr >> 16) in (0, stat.S_IFREG, stat.S_IFDIR)
            yield Member(info.filename, info.file_size, plain, partial(archive.open, info))


def _tar_members(stream: Metered) -> Iterator[Member]:
    with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r:") as archive:
        for info in archive:
            plain = info.isdir() or (info.isfile() and not info.issparse())
            yield Member(info.name, info.size, plain, partial(archive.extractfile, info))
    while stream.read(1 << 16):  # gzip checks its checksum only at the end
        pass
