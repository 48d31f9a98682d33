"""The child of `pickles`: python -m lorakeet.checkpoint.unpickle SOURCE TARGET MAX_BYTES SECONDS."""

import contextlib
import errno
import os
import re
import resource
import signal
import sys
import threading
import zipfile
from pathlib import Path

import psutil
import torch

from lorakeet.checkpoint.pickles import REFUSED
from lorakeet.checkpoint.tensor_file import encode_header

TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
SPARE_MEMORY = 1 << 30


def confine(target: Path, memory: int, seconds: int) -> None:
    def exit_with_parent() -> None:
        os.read(0, 1)
        target.unlink(missing_ok=True)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    signal.alarm(seconds)
    torch.set_num_threads(1)
    limit = psutil.Process().memory_info().vms + memory
    with contextlib.suppress(ValueError):  # a lower limit is already in force
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def is_mappable(source: Path) -> bool:
    """Mapping keeps a large file out of memory, but torch would map compressed records as if they were plain."""
    if not zipfile.is_zipfile(source):
        return False
    with zipfile.ZipFile(source) as archive:
        return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())


def load(source: Path) -> dict[str, torch.Tensor]:
    try:
        tensors = torch.load(source, map_location="cpu", weights_only=True, mmap=is_mappable(source))
    except Exception as error:
        # torch's own message advises turning the protection off.
        if found := re.search(r"GLOBAL ([\w.]{1,100})", str(error)):
            raise ValueError(f"it holds {found[1]}, which is not a tensor and is never loaded") from error
        raise ValueError("it is not a whole safetensors or torch.save file, or it takes too much memory") from error
    if not isinstance(tensors, dict):
        raise ValueError(f"it holds a {type(tensors).__name__}, not a state dict")
    for key, tensor in tensors.items():
        if not (isinstance(key, str) and isinstance(tensor, torch.Tensor) and tensor.dtype in TYPE_NAMES):
            raise ValueError(f"its entry {key!r:.100} is not a plain tensor")
    return tensors


def save(tensors: dict[str, torch.Tensor], target: Path, max_bytes: int) -> None:
    """One tensor at a time: the library would want all of them contiguous and unshared at once."""
    ordered = dict(sorted(tensors.items(), key=lambda item: (-item[1].element_size(), item[0])))
    layout = {key: (TYPE_NAMES[value.dtype], tuple(value.shape), value.nbytes) for key, value in ordered.items()}
    if sum(size for _, _, size in layout.values()) > max_bytes:
        raise OSError(errno.EFBIG, "too large")
    with target.open("wb") as file:
        file.write(encode_header(layout, {}))
        for tensor in ordered.values():
            file.write(tensor.detach().resolve_neg().contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        os.fsync(file.fileno())


def main(source: Path, target: Path, max_bytes: int, seconds: int) -> int:
    confine(target, SPARE_MEMORY + 2 * source.stat().st_size, seconds)
    try:
        save(load(source), target, max_bytes)
    except OSError as error:
        return error.errno or 1
    except ValueError as error:
        print(error, flush=True)
        return REFUSED
    return 0


if __name__ == "__main__":
    # Tearing torch down in good order would add a third to the run.
    os._exit(main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])))
