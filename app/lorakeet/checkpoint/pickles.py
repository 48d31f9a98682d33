"""Turns a `torch.save` file into safetensors. A pickle is a program, so it is read in a confined, short-lived child."""

import errno
import os
import subprocess
import sys
import uuid
from pathlib import Path

from lorakeet.errors import InvalidInputError, TooLargeError

REFUSED = 3  # the child's exit status when it has printed a reason. Its others are errno values, as below.
SECONDS = 60
BYTES_PER_SECOND = 10 << 20  # a large file gets more time


def convert_pickle(source: Path, target: Path, max_bytes: int | None = None, name: str | None = None) -> None:
    """`target` appears whole or not at all. Messages call the file `name`."""
    name, size = name or source.name, source.stat().st_size
    # Tied tensors are saved once and written twice.
    max_bytes = min(max_bytes or sys.maxsize, 3 * size + (1 << 20))
    seconds = SECONDS + size // BYTES_PER_SECOND
    partial = target.with_name(f"{target.name}.{uuid.uuid4().hex}.partial")
    try:
        status, reason = _run_child(source, partial, max_bytes, seconds)
        if status == 0:
            partial.replace(target)
        elif status == errno.EFBIG:
            raise TooLargeError(f"The tensors in {name} unpack to more than {max_bytes:,} bytes.")
        elif status in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(status, os.strerror(status))
        else:
            reason = reason if status == REFUSED else f"reading it crashed or took more than {seconds} seconds"
            raise InvalidInputError(f"Cannot read {name}: {reason}. Save a flat dict of tensors, best as safetensors.")
    finally:
        partial.unlink(missing_ok=True)


def _run_child(source: Path, target: Path, max_bytes: int, seconds: int) -> tuple[int, str]:
    command = [sys.executable, "-P", "-m", "lorakeet.checkpoint.unpickle", source, target, max_bytes, seconds]
    # The child exits when its standard input closes, which happens however this process ends.
    with subprocess.Popen(
        list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as child:
        assert child.stdout is not None
        reason = child.stdout.read().strip()
        return child.wait(), reason
