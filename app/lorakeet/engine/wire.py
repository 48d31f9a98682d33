"""Messages on a stream socket: four bytes of length, then MessagePack."""

from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgspec

Message = TypeVar("Message")
PREFIX = 4

_encoder = msgspec.msgpack.Encoder()


def frame(message: msgspec.Struct) -> bytes:
    body = _encoder.encode(message)
    return len(body).to_bytes(PREFIX) + body


class Unframer(Generic[Message]):
    def __init__(self, message_type: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(message_type)
        self._pending = bytearray()

    def feed(self, data: bytes) -> Iterator[Message]:
        """The messages that `data` completes."""
        self._pending += data
        while len(self._pending) >= (end := PREFIX + int.from_bytes(self._pending[:PREFIX])):
            message = self._decoder.decode(self._pending[PREFIX:end])
            del self._pending[:end]
            yield message
