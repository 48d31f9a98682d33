"""Streams a multipart upload to disk. Starlette's reader has no limit on files, and would write each of them twice."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import ClientDisconnect, Request

from lorakeet.adapters.files import MAX_FILES, File, may_matter, read_label
from lorakeet.errors import InvalidInputError, TooLargeError

BATCH_BYTES = 2 << 20  # handed to a thread at a time
MAX_TEXT_BYTES = 4096  # of a part's headers, or of a field
SILENT_SECONDS = 60


@dataclass
class Form:
    files: list[File] = field(default_factory=list)  # those that may matter; the rest are not written
    alpha: float | None = None


class FormReader:
    def __init__(self, boundary: bytes, folder: Path) -> None:
        self.form = Form()
        self.ended = False
        self._folder = folder
        self._parts = 0
        self._headers = bytearray()  # a line each, with the value straight after the name
        self._field: bytearray | None = None
        self._file: BinaryIO | None = None
        self.parser = MultipartParser(
            boundary,
            {
                "on_header_begin": lambda: _extend(self._headers, b"\n"),
                "on_header_field": lambda data, start, end: _extend(self._headers, data[start:end]),
                "on_header_value": lambda data, start, end: _extend(self._headers, data[start:end]),
                "on_headers_finished": self._begin_part,
                "on_part_data": self._receive,
                "on_part_end": self._end_part,
                "on_end": lambda: setattr(self, "ended", True),
            },
        )

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def _begin_part(self) -> None:
        self._parts += 1
        if self._parts > MAX_FILES:
            raise TooLargeError(f"The upload has more than {MAX_FILES:,} parts.", "files")
        options = self._disposition()
        name = options.get(b"name", b"").decode(errors="replace")
        if name == "alpha":
            self._field = bytearray()
        elif name != "files":
            raise InvalidInputError(f"The form has a part {name!r:.100}. Only `files` and `alpha` are known.", "files")
        elif b"filename" not in options:
            raise InvalidInputError("A `files` part has no file name. With curl, write -F files=@PATH.", "files")
        elif may_matter(label := read_label(options[b"filename"].decode(errors="replace"))):
            path = self._folder / f"part-{self._parts}"
            self._file = path.open("xb")
            self.form.files.append(File(label, path))

    def _disposition(self) -> dict[bytes, bytes]:
        lines, self._headers = bytes(self._headers).split(b"\n"), bytearray()
        header = b"content-disposition"
        return parse_options_header(
            next((line[len(header) :] for line in lines if line.lower().startswith(header)), b"")
        )[1]

    def _receive(self, data: bytes, start: int, end: int) -> None:
        if self._file:
            self._file.write(memoryview(data)[start:end])
        elif self._field is not None:
            _extend(self._field, data[start:end])

    def _end_part(self) -> None:
        self.close()
        text, self._field = self._field, None
        if text:  # a browser sends a box that was left empty
            try:
                self.form.alpha = float(text)
            except ValueError as error:
                raise InvalidInputError("alpha must be a number.", "alpha") from error


async def read_form(request: Request, folder: Path, max_bytes: int) -> Form:
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise InvalidInputError("Send the files as multipart/form-data, each in a part named `files`.", "files")
    _check_size(int(request.headers.get("content-length", 0)), max_bytes)
    try:
        reader = FormReader(options[b"boundary"], folder)
        try:
            await _feed(request, reader.parser, max_bytes)
        finally:
            reader.close()
    except (FormParserError, ValueError) as error:
        raise InvalidInputError(f"The body is not valid multipart/form-data: {error!s:.200}.", "files") from error
    except (ClientDisconnect, TimeoutError) as error:
        raise InvalidInputError(f"The upload broke off, or sent nothing for {SILENT_SECONDS} seconds.") from error
    if not reader.ended:
        raise InvalidInputError("The body ends before its last multipart boundary.", "files")
    return reader.form


async def _feed(request: Request, parser: MultipartParser, max_bytes: int) -> None:
    chunks, batch = request.stream(), list[bytes]()
    received = written = 0
    while True:
        async with asyncio.timeout(SILENT_SECONDS):
            chunk = await anext(chunks, b"")
        batch.append(chunk)
        received += len(chunk)
        _check_size(received, max_bytes)
        if not chunk or received - written >= BATCH_BYTES:
            await asyncio.to_thread(parser.write, b"".join(batch))
            batch, written = [], received
        if not chunk:
            return


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise TooLargeError(
            f"The upload is larger than the limit of {max_bytes:,} bytes. Leave out the optimizer's state.", "files"
        )


def _extend(text: bytearray, more: bytes) -> None:
    text += more
    if len(text) > MAX_TEXT_BYTES:
        raise TooLargeError(f"A header or field of the form is longer than {MAX_TEXT_BYTES:,} bytes.")
