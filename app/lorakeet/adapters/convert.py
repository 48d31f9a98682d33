"""From a user's files to one stored file, or to a refusal that gives the reason and the remedy."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from lorakeet.adapters.archives import unpack
from lorakeet.adapters.draft import Draft
from lorakeet.adapters.files import File, choose, local_files
from lorakeet.adapters.labml import read_labml
from lorakeet.adapters.peft import read_peft
from lorakeet.adapters.peft_config import CONFIG_FILE, read_peft_config
from lorakeet.adapters.stored import RECIPE_SUFFIX, VERSION_DIGITS, Recipe, Summary
from lorakeet.checkpoint.pickles import convert_pickle
from lorakeet.checkpoint.weights import Checkpoint
from lorakeet.errors import InvalidInputError

MAX_UPLOAD_BYTES = 2 << 30


@dataclass(frozen=True)
class Converted:
    version: str
    path: Path
    size: int  # of the stored form
    summary: Summary


def convert(source: Path, target: Path, checkpoint: Checkpoint, alpha: float | None = None) -> Converted:
    """`source` is a PEFT folder, an archive of one, or a labml checkpoint."""
    return convert_files(list(local_files(source)), target, checkpoint, alpha)


def convert_files(
    files: list[File],
    target: Path,
    checkpoint: Checkpoint,
    alpha: float | None = None,
    max_bytes: int = MAX_UPLOAD_BYTES,
    by_reference: bool = False,
) -> Converted:
    """With `by_reference`, tensors that can be read where they lie are not copied, and the result is a recipe."""
    with (
        tempfile.TemporaryDirectory(dir=target.parent) as scratch,
        _read(files, Path(scratch), checkpoint, alpha, max_bytes) as (draft, recipe),
    ):
        digest = hashlib.sha256()
        if by_reference and any(bytes(file.path) == recipe.source for file in files):
            for chunk in draft.chunks(recipe):
                digest.update(chunk)
            target = target.with_name(target.name + RECIPE_SUFFIX)
            target.write_bytes(msgspec.msgpack.encode(recipe))
        else:
            partial = Path(scratch, "stored")
            with partial.open("wb") as output:
                for chunk in draft.chunks(recipe):
                    digest.update(chunk)
                    output.write(chunk)
            partial.replace(target)
    return Converted(digest.hexdigest()[:VERSION_DIGITS], target, recipe.size, recipe.summary)


@contextmanager
def _read(
    files: list[File], scratch: Path, checkpoint: Checkpoint, alpha: float | None, max_bytes: int
) -> Iterator[tuple[Draft, Recipe]]:
    config_file, weights = choose(files)
    if weights.is_archive:
        config_file, weights = choose([file for file in unpack(weights, scratch, max_bytes) if not file.is_archive])
    if config_file and alpha is not None:
        raise InvalidInputError(f"alpha is for labml files. A PEFT adapter has lora_alpha in {CONFIG_FILE}.", "alpha")
    config = read_peft_config(config_file.path) if config_file else None
    with _as_safetensors(weights, scratch, max_bytes).open("rb") as file:
        try:
            draft = Draft(file, checkpoint)
        except ValueError as error:
            message = f"{weights.label.name!r:.200} is not a whole safetensors file: {error!s:.300}. Copy it again."
            raise InvalidInputError(message) from error
        yield draft, read_peft(draft, config) if config else read_labml(draft, alpha)


def _as_safetensors(weights: File, scratch: Path, max_bytes: int) -> Path:
    """Goes by the content: people give `torch.save` files any name."""
    name = f"{weights.label.name!r:.200}"
    with weights.path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise InvalidInputError(f"{name} is a Git LFS pointer, not the weights. Run `git lfs pull` first.")
    if start[8:9] == b"{" or not start.startswith((b"PK", b"\x80")):
        return weights.path
    convert_pickle(weights.path, scratch / "unpickled", max_bytes, name)
    return scratch / "unpickled"
