"""The header of a safetensors file. The library hides where tensors lie; knowing it lets them be streamed."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import ml_dtypes
import msgspec
import numpy as np

FLOAT_TYPES = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": np.dtype(ml_dtypes.bfloat16)}
MAX_HEADER_BYTES = 16 << 20


class Entry(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]  # counted from the header's end

    @property
    def size(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]


@dataclass(frozen=True)
class Header:
    size: int
    metadata: dict[str, str]
    entries: dict[str, Entry]


_fields = msgspec.json.Decoder(dict[str, msgspec.Raw])
_entry = msgspec.json.Decoder(Entry)


def header_size(first_bytes: bytes, file_size: int) -> int:
    size = 8 + int.from_bytes(first_bytes[:8], "little")
    if not 8 < size <= min(file_size, MAX_HEADER_BYTES):
        raise ValueError("its header is cut short or too large")
    return size


def read_header(read: Callable[[int, int], bytes], file_size: int) -> Header:
    """`read(start, stop)` gives the file's bytes. Raises ValueError unless the file is whole."""
    size = header_size(read(0, 8), file_size)
    try:
        fields = _fields.decode(read(8, size))
        metadata = msgspec.json.decode(fields.pop("__metadata__", b"null"), type=dict[str, str] | None)
        entries = {key: _entry.decode(field) for key, field in fields.items()}
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"its header is not valid ({error})") from error
    _check_layout(entries, file_size - size)
    return Header(size, metadata or {}, entries)


def encode_header(tensors: Mapping[str, tuple[str, tuple[int, ...], int]], metadata: Mapping[str, str]) -> bytes:
    """The header for tensors, each given as (type, shape, bytes), whose data follows in the same order."""
    fields: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for key, (dtype, shape, size) in tensors.items():
        fields[key] = Entry(dtype, shape, (end, end + size))
        end += size
    text = msgspec.json.encode(fields)
    text += b" " * (-len(text) % 8)  # aligns the data
    return len(text).to_bytes(8, "little") + text


def _check_layout(entries: Mapping[str, Entry], data_size: int) -> None:
    end = 0
    for key, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.data_offsets[0] != end or entry.size < 0 or len(entry.shape) > 8 or min(entry.shape, default=0) < 0:
            raise ValueError(f"{key!r} has an impossible place or shape")
        if entry.dtype in FLOAT_TYPES and entry.size != math.prod(entry.shape) * FLOAT_TYPES[entry.dtype].itemsize:
            raise ValueError(f"the size of {key!r} disagrees with its shape")
        end += entry.size
    if end != data_size:
        raise ValueError(f"it has {data_size:,} bytes of data where its header promises {end:,}")
