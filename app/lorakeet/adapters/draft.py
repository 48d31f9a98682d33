"""An upload's tensors, while a format's reader gives each its module and role. Holds the rules that formats share."""

import io
import math
import os
from collections.abc import Iterator
from typing import Literal

import msgspec
import numpy as np

from lorakeet.adapters.base_copies import base_tensor, fingerprint, is_copy
from lorakeet.adapters.stored import MANIFEST_KEY, Manifest, Recipe, Role, Span, Summary, file_header, role_shape
from lorakeet.checkpoint.tensor_file import FLOAT_TYPES, encode_header
from lorakeet.checkpoint.weights import Checkpoint
from lorakeet.errors import InvalidInputError
from lorakeet.messages import MAX_RANK
from lorakeet.spec import Module

# Large, because each read hands over the interpreter's lock, and a busy server is slow to hand it back.
CHUNK_BYTES = 4 << 20
INFINITY_BITS = {"F32": 0x7F800000, "F16": 0x7C00, "BF16": 0x7F80}
FLOAT32_MAX = float(np.finfo(np.float32).max)
WRONG_BASE = "Was the adapter trained on another base model?"
RESIZED = "An adapter with a resized vocabulary needs a base model that has that vocabulary and its tokenizer."


def no_module(key: str) -> InvalidInputError:
    return InvalidInputError(f"The tensor {key!r:.200} belongs to no module of the base model. {WRONG_BASE}")


def same_place(key: str, other: str) -> InvalidInputError:
    return InvalidInputError(f"{key!r:.200} and {other!r:.200} have the same place. Save one adapter to a file.")


class Draft:
    def __init__(self, file: io.BufferedReader, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.header = file_header(file)
        self.kept: dict[str, dict[Role, str]] = {}  # by module and role: the upload's key
        self.scales: dict[str, float] = {}
        self.rows: dict[str, list[int]] = {}
        self._assumes: dict[str, str] = {}
        self._file = file

    def keep(self, key: str, module: Module, role: Role) -> None:
        roles = self.kept.setdefault(module.name, {})
        if role in roles:
            raise same_place(roles[role], key)
        roles[role] = key

    def drop_if_copy(self, key: str, module: Module, parameter: str, transposed: bool = False) -> bool:
        """Drops the tensor if it is the base's `weight` or `bias`. `transposed` is against the base's file."""
        base_key = f"{module.name}.{parameter}"
        base = base_tensor(self.checkpoint, base_key)
        if base is not None and transposed:
            base = base.T
        self._check_tensor(key, module, None if base is None else base.shape)
        if base is None or not is_copy(self._blocks(key), base):
            return False
        del base  # the hash reads it again
        self._assumes[base_key] = fingerprint(self.checkpoint, base_key) or ""
        return True

    def are_equal(self, key: str, other: str) -> bool:
        entries = self.header.entries
        alike = (entries[key].dtype, entries[key].shape) == (entries[other].dtype, entries[other].shape)
        return alike and all(map(np.array_equal, self._blocks(key), self._blocks(other)))

    def ranks(self) -> dict[str, int]:
        """Of each module that has LoRA's factors."""
        ranks = {}
        for name, roles in self.kept.items():
            parts = [key for role, key in roles.items() if role in ("down", "up", "up_bias", "magnitude")]
            if not parts:
                continue
            if "down" not in roles or "up" not in roles:
                lacking = "A" if "down" not in roles else "B"
                raise InvalidInputError(f"{parts[0]!r} comes without its {lacking} matrix. Save the adapter again.")
            ranks[name] = next(iter(self.header.entries[roles["down"]].shape), 0)
            if not 1 <= ranks[name] <= MAX_RANK:
                raise InvalidInputError(
                    f"{roles['down']!r} has rank {ranks[name]}. Ranks from 1 to {MAX_RANK} are served: "
                    "reduce it, or merge the adapter into the base model."
                )
        return ranks

    def finish(self, format: Literal["peft", "labml"]) -> Recipe:
        """Checks all but the values, which `chunks` checks."""
        ranks, entries = self.ranks(), self.header.entries
        if not self.kept:
            raise InvalidInputError("The file holds no adapter tensors. Save the adapter, not the base model.")
        keys = {}
        for name, roles in self.kept.items():
            module = self.checkpoint.spec.modules[name]
            if not abs(self.scales.get(name, 0)) <= FLOAT32_MAX:
                raise InvalidInputError(f"The alpha of {name} is not a finite number.")
            for role, key in roles.items():
                shape = role_shape(module, role, ranks.get(name, 0), len(self.rows.get(name, ())))
                self._check_tensor(key, module, shape)
                keys[f"{name}.{role}"] = key
        manifest = Manifest(
            format=format,
            rank=max(ranks.values(), default=0),
            targets=sorted({name.rpartition(".")[2] for name, roles in self.kept.items() if roles}),
            blendable=format == "peft" and len(keys) == 2 * len(ranks),
            scales=self.scales,
            rows=self.rows,
            assumes=self._assumes,
        )
        # Wide types first keeps every tensor aligned.
        ordered = sorted(keys.items(), key=lambda item: (entries[item[1]].dtype != "F32", item[0]))
        layout = {name: (entries[key].dtype, entries[key].shape, entries[key].size) for name, key in ordered}
        header = encode_header(layout, {MANIFEST_KEY: msgspec.json.encode(manifest, order="sorted").decode()})
        return Recipe(
            header, os.fsencode(self._file.name), self._spans([key for _, key in ordered]), Summary.of(manifest)
        )

    def chunks(self, recipe: Recipe) -> Iterator[bytes]:
        """The stored file's content."""
        yield recipe.header
        for span in recipe.spans:
            for start in range(span.start, span.stop, CHUNK_BYTES):
                chunk = os.pread(self._file.fileno(), min(CHUNK_BYTES, span.stop - start), start)
                self._check_finite(chunk, span.dtype, start)
                yield chunk

    def _spans(self, keys: list[str]) -> list[Span]:
        """Neighbours are joined, so that a usual file is one span."""
        spans: list[Span] = []
        for key in keys:
            entry = self.header.entries[key]
            start, stop = (self.header.size + offset for offset in entry.data_offsets)
            if spans and (spans[-1].dtype, spans[-1].stop) == (entry.dtype, start):
                spans[-1].stop = stop
            else:
                spans.append(Span(entry.dtype, start, stop))
        return spans

    def _blocks(self, key: str) -> Iterator[np.ndarray]:
        entry = self.header.entries[key]
        dtype, first = FLOAT_TYPES[entry.dtype], self.header.size + entry.data_offsets[0]
        row_bytes = math.prod(entry.shape[1:]) * dtype.itemsize
        step = max(1, CHUNK_BYTES // row_bytes) * row_bytes
        for start in range(0, entry.size, step):
            chunk = os.pread(self._file.fileno(), min(step, entry.size - start), first + start)
            yield np.frombuffer(chunk, dtype).reshape(-1, *entry.shape[1:])

    def _check_tensor(self, key: str, module: Module, shape: tuple[int, ...] | None) -> None:
        entry, spec = self.header.entries[key], self.checkpoint.spec
        if entry.dtype not in FLOAT_TYPES:
            raise InvalidInputError(f"{key!r} is {entry.dtype!r:.20}. Save it as float32, float16 or bfloat16.")
        if shape is None:
            raise InvalidInputError(f"{key!r} has no place in the base model's {module.name}. {WRONG_BASE}")
        if entry.shape != shape:
            message = f"{key!r} has the shape {list(entry.shape)}, and the base model needs {list(shape)}."
            differing = [needed for needed, found in zip(shape, entry.shape, strict=False) if needed != found]
            if module in (spec.tokens, spec.head) and differing == [spec.vocab_size]:
                raise InvalidInputError(f"{message} {RESIZED}")
            raise InvalidInputError(f"{message} {WRONG_BASE}")

    def _check_finite(self, chunk: bytes, dtype: str, start: int) -> None:
        # As integers, since NumPy is slow at 16-bit floats: the signed maximum finds +inf and NaN, the unsigned -inf.
        width, infinity = FLOAT_TYPES[dtype].itemsize, INFINITY_BITS[dtype]
        signed, unsigned = np.frombuffer(chunk, f"i{width}"), np.frombuffer(chunk, f"u{width}")
        if signed.max() >= infinity or unsigned.max() >= infinity | 1 << (8 * width - 1):
            offset = start - self.header.size + width * int(np.argmax((unsigned & infinity) == infinity))
            key = next(key for key, entry in self.header.entries.items() if offset in range(*entry.data_offsets))
            raise InvalidInputError(f"{key!r} holds NaN or infinity. Training diverged: use an earlier checkpoint.")
