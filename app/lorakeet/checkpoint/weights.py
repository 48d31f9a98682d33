"""The base model's tensors by module, read on demand so that none stays in memory."""

from collections.abc import Sequence
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16, which safetensors asks it for)
import numpy as np
from safetensors import SafetensorError, safe_open

from lorakeet.errors import StartupError
from lorakeet.spec import ModelSpec, Module

STORED_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


class Checkpoint:
    def __init__(self, spec: ModelSpec, files: Sequence[Path]) -> None:
        self.spec = spec
        self.files = files
        self._places: dict[str, tuple[Path, str]] = {}  # by `module.parameter`: the file, and the key in it
        self._types: dict[str, str] = {}
        for file in files:
            try:
                self._index(file)
            except (OSError, SafetensorError) as error:
                raise StartupError(f"Cannot read the model's weights in {file}: {error}") from error
        self.tied = spec.tied and not self._has_own_head()
        if self.tied:
            self._places[f"{spec.head.name}.weight"] = self._places[f"{spec.tokens.name}.weight"]
        for module in spec.modules.values():
            for parameter in ("weight", "bias") if module.bias else ("weight",):
                if f"{module.name}.{parameter}" not in self._places:
                    raise StartupError(f"The model's weights lack {module.name}.{parameter}.")

    @property
    def dtype(self) -> str:
        return self._types[f"{self.spec.blocks[0].down.name}.weight"]

    def weight(self, module: Module) -> np.ndarray:
        """In its stored type: [outputs, inputs] for a linear, [rows, width] for an embedding, [width] for a norm."""
        weight = self._read(f"{module.name}.weight")
        return weight.T if module.transposed else weight

    def bias(self, module: Module) -> np.ndarray | None:
        return self._read(f"{module.name}.bias") if module.bias else None

    def _read(self, name: str) -> np.ndarray:
        file, key = self._places[name]
        with safe_open(file, "numpy") as tensors:
            tensor: np.ndarray = tensors.get_tensor(key)
        return tensor

    def _index(self, file: Path) -> None:
        with safe_open(file, "numpy") as tensors:
            for key in tensors.keys():  # noqa: SIM118  (not a dict)
                path, _, parameter = key.rpartition(".")
                module = self.spec.find_module(path)
                if module is None or parameter not in ("weight", "bias"):
                    continue  # a saved mask or RoPE table
                stored = tensors.get_slice(key)
                shape, expected = tuple(stored.get_shape()), module.stored_shape
                if shape != (expected if parameter == "weight" else (module.outputs,)):
                    raise StartupError(f"{key} has the shape {list(shape)}, which disagrees with config.json.")
                if stored.get_dtype() not in STORED_TYPES:
                    raise StartupError(f"{key} is stored as {stored.get_dtype()}, which is not supported.")
                self._places[f"{module.name}.{parameter}"] = (file, key)
                self._types[f"{module.name}.{parameter}"] = STORED_TYPES[stored.get_dtype()]

    def _has_own_head(self) -> bool:
        head, tokens = f"{self.spec.head.name}.weight", f"{self.spec.tokens.name}.weight"
        if head not in self._places:
            return tokens not in self._places
        self._places.setdefault(tokens, self._places[head])  # some writers keep the head and drop its twin
        return not np.array_equal(self._read(head), self._read(tokens))
