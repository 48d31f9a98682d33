"""The stored form of an adapter: one safetensors file, whose SHA-256 begins with the adapter's version.

Its tensors are named `module.role` and are the uploaded ones, bit for bit. All else is in the manifest.
"""

import hashlib
import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from lorakeet.checkpoint.tensor_file import FLOAT_TYPES, Entry, Header, read_header
from lorakeet.errors import ConflictError
from lorakeet.spec import ModelSpec, Module

VERSION_DIGITS = 16
MANIFEST_KEY = "lorakeet"
RECIPE_SUFFIX = ".recipe"

Role = Literal[
    "down",  # LoRA's A
    "up",  # LoRA's B
    "up_bias",  # added to the output, times the scale
    "magnitude",  # DoRA's
    "rows",  # replace the rows that `Manifest.rows` lists
    "bias",  # replaces the base's
    "weight",  # replaces the base's, in the base's layout, for this module alone
    "base_weight",  # the same, and for a module that is tied to this one too
]


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    format: Literal["peft", "labml"]  # labml's model also has the exact GELU
    rank: int  # the largest
    targets: list[str]  # the last part of each changed module's name
    blendable: bool  # nothing but low-rank updates
    scales: dict[str, float]  # by module
    rows: dict[str, list[int]] = {}  # by module
    # The upload's copies of base tensors are not kept. This has a hash of each tensor that a copy was equal to.
    assumes: dict[str, str] = {}


class Summary(msgspec.Struct, frozen=True):
    """The part of a manifest that is small enough to keep in memory for every adapter."""

    format: str
    rank: int
    targets: list[str]
    blendable: bool

    @classmethod
    def of(cls, manifest: Manifest) -> "Summary":
        return cls(manifest.format, manifest.rank, manifest.targets, manifest.blendable)


class _Head(msgspec.Struct):
    metadata: dict[str, str] = msgspec.field(name="__metadata__")


class Span(msgspec.Struct, array_like=True):
    dtype: str
    start: int
    stop: int


class Recipe(msgspec.Struct, frozen=True):
    """A stored file as its header and the spans of another file that follow it. Saved, it stands in for a copy."""

    header: bytes
    source: bytes  # a path
    spans: list[Span]
    summary: Summary

    @property
    def size(self) -> int:
        return len(self.header) + sum(span.stop - span.start for span in self.spans)

    def read(self) -> np.ndarray:
        content = np.empty(self.size, np.uint8)
        end = len(self.header)
        content[:end] = np.frombuffer(self.header, np.uint8)
        with Path(os.fsdecode(self.source)).open("rb") as file:
            for span in self.spans:
                file.seek(span.start)
                end += file.readinto(content[end : end + span.stop - span.start].data)
        return content


def role_shape(module: Module, role: str, rank: int, rows: int) -> tuple[int, ...] | None:
    """None if this kind of module has no such tensor."""
    if role in ("weight", "base_weight"):
        return module.stored_shape
    if role == "bias":
        return (module.outputs,) if module.bias else None
    if module.kind == "norm":
        return None
    if role == "down":
        return (rank, module.inputs)
    if role == "up":
        return (module.outputs, rank)
    if role == "rows":
        return None if module.transposed else (rows, module.stored_shape[1])
    return (module.outputs,) if role == "magnitude" or module.kind == "linear" else None


def misfits(manifest: Manifest, entries: Mapping[str, Entry], spec: ModelSpec) -> Iterator[str]:
    """The ways in which an adapter, perhaps stored for another base model, does not fit this one."""
    if manifest.format == "labml" and not is_labml_base(spec):
        yield "labml's model is GPT-2 with its usual attention and GELU, and the base model is not"
    for key, entry in entries.items():
        name, _, role = key.rpartition(".")
        module, down, rows = spec.modules.get(name), entries.get(f"{name}.down"), manifest.rows.get(name, ())
        if module is None:
            yield f"the base model has no module {name}"
        elif entry.shape != role_shape(module, role, down.shape[0] if down else 0, len(rows)):
            yield f"{key} has the shape {list(entry.shape)}, and the module's weight {list(module.stored_shape)}"
        elif role == "rows" and max(rows) >= module.stored_shape[0]:
            yield f"it replaces row {max(rows)} of {name}, which has {module.stored_shape[0]}"


def is_labml_base(spec: ModelSpec) -> bool:
    usual_attention = all(block.attention_scale == spec.head_dim**-0.5 for block in spec.blocks)
    return spec.family == "gpt2" and spec.activation in ("gelu", "gelu_tanh") and usual_attention


def read_manifest(header: Header) -> Manifest:
    return msgspec.json.decode(header.metadata[MANIFEST_KEY], type=Manifest)


def read_summary(header: bytes) -> Summary:
    """Skips the list of tensors, since a listing reads thousands of headers. Raises ValueError."""
    try:
        return msgspec.json.decode(msgspec.json.decode(header, type=_Head).metadata[MANIFEST_KEY], type=Summary)
    except (msgspec.DecodeError, KeyError) as error:
        raise ValueError("its header is not valid") from error


def file_header(file: io.BufferedReader) -> Header:
    return read_header(
        lambda start, stop: os.pread(file.fileno(), stop - start, start), os.fstat(file.fileno()).st_size
    )


def damaged(version: str, reason: object = "its content does not match its hash") -> ConflictError:
    return ConflictError(f"The file of version {version} is damaged: {reason}. Upload the adapter again.")


def wrong_base(version: str, reason: str) -> ConflictError:
    return ConflictError(f"Version {version} was uploaded for another base model: {reason}.")


def load(path: Path, version: str) -> tuple[Header, dict[str, np.ndarray]]:
    """The file's tensors, as views of one buffer, if it still is that version."""
    try:
        if path.suffix == RECIPE_SUFFIX:
            content = msgspec.msgpack.decode(path.read_bytes(), type=Recipe).read()
        else:
            content = np.fromfile(path, np.uint8)
    except OSError as error:
        raise damaged(version, error.strerror) from error
    if hashlib.sha256(content.data).hexdigest()[:VERSION_DIGITS] != version:
        if path.suffix == RECIPE_SUFFIX:
            raise ConflictError(f"The files of preloaded version {version} have changed. Restart the server.")
        raise damaged(version)
    header = read_header(lambda start, stop: content[start:stop].tobytes(), content.size)
    return header, {
        key: np.ndarray(entry.shape, FLOAT_TYPES[entry.dtype], content, header.size + entry.data_offsets[0])
        for key, entry in header.entries.items()
    }
