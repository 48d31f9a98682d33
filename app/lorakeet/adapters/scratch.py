"""A temporary folder for one server. If the server is killed, the next one to start removes it."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

from lorakeet.errors import StartupError

PREFIX = "lorakeet-adapters-"
CLAIMED = "claimed"


class Scratch:
    def __init__(self) -> None:
        for marker in Path(tempfile.gettempdir()).glob(f"{PREFIX}*/{CLAIMED}"):
            with contextlib.suppress(OSError):  # its owner is alive, or is another user
                os.close(_lock(marker.parent))
                shutil.rmtree(marker.parent)
        try:
            self.path = Path(tempfile.mkdtemp(prefix=PREFIX))
        except OSError as error:
            raise StartupError(f"Cannot make a temporary folder: {error}. Set TMPDIR.") from error
        # The lock ends with the process. It also keeps systemd's cleaner of old files away.
        self._descriptor = _lock(self.path)
        (self.path / CLAIMED).touch()

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._descriptor)


def _lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
