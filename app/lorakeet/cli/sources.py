"""Finds the files that make up an adapter, given a folder, a file or a hub name."""

import re
from pathlib import Path, PurePosixPath

from lorakeet.errors import InvalidInputError

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(/(?P<subfolder>.+))?")


def adapter_files(source: str) -> list[Path]:
    """One archive or labml file, or a PEFT adapter's config and weights without whatever lies beside them."""
    path = Path(source)
    if path.is_file():
        return _peft_files(path.parent) if path.name in (PEFT_CONFIG, *PEFT_WEIGHTS) else [path]
    if path.is_dir():
        return _peft_files(path)
    if hub_name := HUB_NAME.fullmatch(source):
        return _download(hub_name["repository"], PurePosixPath(hub_name["subfolder"] or ""))
    raise InvalidInputError(f"{source} is not a file, a folder, or a hub name such as owner/repository.")


def default_name(source: str) -> str:
    path = Path(source).absolute()
    if path.name in (PEFT_CONFIG, *PEFT_WEIGHTS):
        path = path.parent
    stem = re.sub(r"\.(tar\.gz|\w+)$", "", path.name) if path.is_file() else path.name
    return re.sub(r"[^A-Za-z0-9._-]+", "-", stem).strip("._-") or "adapter"


def _peft_files(folder: Path) -> list[Path]:
    if not (folder / PEFT_CONFIG).is_file():
        inner = ", ".join(str(config.parent) for config in sorted(folder.glob(f"*/{PEFT_CONFIG}")))
        raise InvalidInputError(f"{folder} has no {PEFT_CONFIG}." + (f" These do: {inner}" if inner else ""))
    for name in PEFT_WEIGHTS:
        if (folder / name).is_file():
            return [folder / PEFT_CONFIG, folder / name]
    raise InvalidInputError(f"{folder} has neither {' nor '.join(PEFT_WEIGHTS)}.")


def _download(repository: str, subfolder: PurePosixPath) -> list[Path]:
    from lorakeet.checkpoint.locate import fetch  # Slow to import, and a local adapter does without it.

    for name in PEFT_WEIGHTS:
        folder = fetch(repository, [str(subfolder / PEFT_CONFIG), str(subfolder / name)]) / subfolder
        if (folder / name).is_file():
            return _peft_files(folder)
    raise InvalidInputError(f"The hub's {repository / subfolder} has neither {' nor '.join(PEFT_WEIGHTS)}.")
