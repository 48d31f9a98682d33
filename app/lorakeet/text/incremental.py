"""Text as it is generated: one token at a time, cut at the first stop string."""

from codecs import utf_8_decode
from collections.abc import Sequence


class Detokenizer:
    """A token can end inside a character, whose bytes then wait for the next."""

    __slots__ = ("_partial", "_pieces", "_strip_space")

    def __init__(self, pieces: Sequence[bytes], strip_space: bool = False) -> None:
        self._pieces = pieces
        self._strip_space = strip_space  # the first space is the tokenizer's, not the text's
        self._partial = b""

    def add(self, token: int) -> str:
        data = self._partial + self._pieces[token]
        if self._strip_space and data:
            data, self._strip_space = data.removeprefix(b" "), False
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        return self._partial.decode(errors="replace")


class StopScanner:
    """Passes text on, except for an ending that may yet become a stop string."""

    __slots__ = ("_held", "_stops", "stopped")

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def add(self, text: str, last: bool = False) -> str:
        text = self._held + text
        if matches := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(matches)]
        safe = len(text) if last else min([_start_of_overlap(text, stop) for stop in self._stops])
        self._held = text[safe:]
        return text[:safe]


def _start_of_overlap(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(len(text) - len(stop), 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
