"""One log line a request, for a terminal or as JSON. Prompts, answers, query strings and keys are never logged."""

import json
import logging
import re
import sys
from dataclasses import dataclass, field
from datetime import UTC, datetime
from time import monotonic
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lorakeet.api.generation import Generation

CLIENT_LEFT = 499  # the status that nginx logs when there is nobody to answer
_PLAIN = re.compile(r"[\w./@:+-]*", re.ASCII)


@dataclass(slots=True)
class RequestRecord:
    id: str
    arrived_at: float = field(default_factory=monotonic)
    status: int | None = None
    generation: "Generation | None" = None


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={_quoted(str(value))}" for name, value in getattr(record, "fields", {}).items())
        message = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in record.getMessage().strip())
        line = f"{self.formatTime(record, '%H:%M:%S')} {record.levelname:<7} {message}{fields}"
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage().strip(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure_logging(form: str, level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonFormatter() if form == "json" else TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("lorakeet").setLevel(level.upper())


def _quoted(value: str) -> str:
    """A user's text cannot start a line of its own, pass for another field, or steer the terminal."""
    return value if _PLAIN.fullmatch(value) else json.dumps(value)
