"""Reads from a request which adapter it will use. A missing or wrong hint costs a load, never a wrong answer."""

import hashlib
from codecs import BOM_UTF8

import msgspec


class _Choice(msgspec.Struct):
    adapter: str | dict[str, float] | None = None
    model: str | None = None


def routing_hint(body: bytes, base_name: str) -> str:
    """Empty for the base model, and for a body that the replica will refuse."""
    try:
        choice = msgspec.json.decode(body.removeprefix(BOM_UTF8), type=_Choice)
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return ""
    selector = choice.adapter or (choice.model if choice.model != base_name else None)
    if not selector:
        return ""
    names = sorted(part.partition("@")[0] for part in ([selector] if isinstance(selector, str) else selector))
    # A digest, because Serve puts the id in its logs and metrics, and adapter names may be private.
    return hashlib.blake2b("+".join(names).encode(), digest_size=6).hexdigest()
