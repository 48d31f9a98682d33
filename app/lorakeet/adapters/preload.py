"""The adapters of --preload. They are checked and hashed at the start, and then read where they lie."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from lorakeet.adapters.convert import Converted, convert_files
from lorakeet.adapters.description import Description, describe
from lorakeet.adapters.files import local_files
from lorakeet.adapters.peft_config import CONFIG_FILE
from lorakeet.adapters.store import NAME, no_version
from lorakeet.checkpoint.weights import Checkpoint
from lorakeet.errors import ConflictError, InvalidInputError, LorakeetError, NotFoundError, StartupError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preloaded:
    files: dict[str, Converted] = field(default_factory=dict)  # by name
    modified: dict[str, float] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        """A refused folder keeps its name too, so that no stored adapter answers in its place."""
        return name in self.files or name in self.refusals

    def find(self, name: str, version: str | None) -> Converted:
        if name in self.refusals:
            raise NotFoundError(self.refusals[name], "adapter")
        if version not in (None, self.files[name].version):
            raise no_version(name, version)
        return self.files[name]

    def describe(self, name: str, version: str | None) -> Description:
        file = self.find(name, version)
        description = describe(name, file.version, [file.version], file.summary, file.size, self.modified[name])
        return description.model_copy(update={"preloaded": True})

    def check_writable(self, name: str) -> None:
        if name in self:
            reason = self.refusals.get(name, f"{name!r} is preloaded, and so read-only.")
            raise ConflictError(f"{reason} Use another name, or take that folder out of --preload.", "name")


def preload_adapters(root: Path, scratch: Path, checkpoint: Checkpoint, max_bytes: int) -> Preloaded:
    def convert_folder(index: int, folder: Path) -> Converted:
        if not NAME.fullmatch(folder.name):
            raise InvalidInputError(f"Its name does not match {NAME.pattern}. Rename the folder.")
        files, target = list(local_files(folder)), scratch / f"preloaded-{index}"
        return convert_files(files, target, checkpoint, max_bytes=max_bytes, by_reference=True)

    try:
        folders = sorted(path for path in root.absolute().iterdir() if path.is_dir() and path.name[0] != ".")
    except OSError as error:
        raise StartupError(f"Cannot read the preload folder {root}: {error.strerror}.") from error
    if (root / CONFIG_FILE).exists():
        raise StartupError(f"{root} is one adapter. Give --preload a folder of adapter folders, such as its parent.")
    preloaded = Preloaded()
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
        conversions = {folder: threads.submit(convert_folder, index, folder) for index, folder in enumerate(folders)}
    for folder, conversion in conversions.items():
        try:
            preloaded.modified[folder.name] = folder.stat().st_mtime
            preloaded.files[folder.name] = conversion.result()
        except (LorakeetError, OSError) as error:
            preloaded.refusals[folder.name] = f"The preloaded adapter {folder.name!r} is not served. {error}"
            logger.warning("%s", preloaded.refusals[folder.name])
    return preloaded
