"""Finds the adapter among a user's files. A name from a user is only ever a label, never a path that is opened."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from lorakeet.adapters.peft_config import CONFIG_FILE
from lorakeet.errors import InvalidInputError

MAX_FILES = 2000
PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in order of preference
ARCHIVE_SUFFIXES = (".zip", ".tar.gz", ".tgz", ".tar")
TENSOR_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
TRAINER_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.\w+")


@dataclass(frozen=True)
class File:
    label: PurePosixPath
    path: Path

    @property
    def is_archive(self) -> bool:
        return self.label.name.lower().endswith(ARCHIVE_SUFFIXES)


def read_label(name: str) -> PurePosixPath:
    label = PurePosixPath(name.replace("\\", "/"))
    if label.is_absolute() or ".." in label.parts or re.match(r"[A-Za-z]:/", str(label)):
        raise InvalidInputError(f"The file name {name!r:.200} leads outside its folder. Use relative names.")
    return label


def may_matter(label: PurePosixPath) -> bool:
    hidden = label.name.startswith(".") or not {"__MACOSX", ".git", ".ipynb_checkpoints"}.isdisjoint(label.parts)
    known = label.name == CONFIG_FILE or label.name.lower().endswith(TENSOR_SUFFIXES + ARCHIVE_SUFFIXES)
    return known and not hidden and not TRAINER_STATE.fullmatch(label.name)


def local_files(source: Path) -> Iterator[File]:
    if not source.is_dir():
        yield File(PurePosixPath(source.name), source)
        return
    for path in sorted(source.rglob("*")):
        if may_matter(label := PurePosixPath(path.relative_to(source))) and path.is_file():
            yield File(label, path)


def choose(files: list[File]) -> tuple[File | None, File]:
    """A PEFT config and its weights; or no config, and a labml checkpoint or an archive."""
    configs = [file for file in files if file.label.name == CONFIG_FILE]
    if not configs:
        return None, _only(files, "weights file or archive")
    # A Trainer's output has the final adapter at the top, and earlier ones in folders below.
    top = min(len(config.label.parts) for config in configs)
    config = _only([config for config in configs if len(config.label.parts) == top], "adapter")
    for name in PEFT_WEIGHTS:
        if weights := [file for file in files if file.label == config.label.with_name(name)]:
            return config, _only(weights, "adapter")
    raise InvalidInputError(f"{CONFIG_FILE} comes without {' or '.join(PEFT_WEIGHTS)}. Upload them together.")


def _only(files: list[File], what: str) -> File:
    if not files:
        raise InvalidInputError(
            f"There is no adapter among the files. Send a PEFT folder's {CONFIG_FILE} and {PEFT_WEIGHTS[0]}, "
            "a .zip or .tar.gz of the folder, or a labml .pt or .safetensors file."
        )
    if len(files) > 1:
        first, second = (str(file.label) for file in files[:2])
        raise InvalidInputError(f"There is more than one {what}: {first!r:.200} and {second!r:.200}. Send one.")
    return files[0]
