"""Finds a model's files, in a folder or on the hub, and downloads only those that are needed."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path, snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils.tqdm import tqdm

from lorakeet.checkpoint.pickles import convert_pickle
from lorakeet.checkpoint.weights import Checkpoint
from lorakeet.errors import LorakeetError, StartupError
from lorakeet.families import read_config, read_spec

CONFIG_FILES = ("config.json", "generation_config.json")
WEIGHT_FILES = {
    "model.safetensors": "model*.safetensors*",
    "pytorch_model.bin": "pytorch_model*.bin*",
}


class _Progress(tqdm):
    """Only on a terminal, since bars would break a log's lines, and only once there is something to wait for."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": None, "delay": 1})  # type: ignore[no-untyped-call]


def fetch(source: str, patterns: Sequence[str]) -> Path:
    """The folder `source`, or one that holds those files of the hub repository `source` that match."""
    if Path(source).is_dir():
        return Path(source)
    try:
        return Path(snapshot_download(source, allow_patterns=list(patterns), tqdm_class=_Progress))
    except (HFValidationError, OSError) as error:
        reason = str(error).strip().splitlines()[0]
        raise StartupError(f"{source!r} is not a folder, and the hub did not provide it: {reason}") from error


def open_checkpoint(source: str) -> tuple[Path, Checkpoint]:
    """The model's folder and its tensors. An unsupported model is refused before its weights are downloaded."""
    folder = fetch(source, CONFIG_FILES)
    spec = read_spec(folder)
    for name, pattern in WEIGHT_FILES.items():
        if files := _weight_files(fetch(source, [pattern]), name):
            return folder, Checkpoint(spec, [_as_safetensors(file) for file in files])
    raise StartupError(f"{source} holds neither {' nor '.join(WEIGHT_FILES)}, whole or in shards.")


def _weight_files(folder: Path, name: str) -> list[Path]:
    if (folder / name).exists():
        return [folder / name]
    index = folder / f"{name}.index.json"
    shards = set(read_config(index)["weight_map"].values()) if index.exists() else set()
    return [folder / shard for shard in sorted(shards)]


def _as_safetensors(file: Path) -> Path:
    if file.suffix != ".bin":
        return file
    identity = f"{file.resolve()} {file.stat().st_size} {file.stat().st_mtime_ns}"
    converted = cached_assets_path("lorakeet") / f"{hashlib.sha256(identity.encode()).hexdigest()}.safetensors"
    if not converted.exists():
        try:
            convert_pickle(file, converted)
        except LorakeetError as error:
            raise StartupError(error.message) from error
    return converted
