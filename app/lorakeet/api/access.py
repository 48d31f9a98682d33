"""Who may do what: keys, and the two checks that keep other people's web pages out."""

import hmac
import ipaddress
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from lorakeet.errors import ForbiddenError, UnauthorizedError
from lorakeet.settings import Settings

READING_METHODS = ("GET", "HEAD", "OPTIONS")
OPEN_PATHS = ("/", "/docs", "/openapi.json", "/health", "/metrics", "/favicon.ico")


@dataclass(frozen=True, repr=False)
class Access:
    api_key: str | None
    admin_key: str | None  # None leaves adapter writes open
    loopback: bool
    made_admin_key: bool

    @classmethod
    def of(cls, settings: Settings) -> "Access":
        api_key, admin_key = (key.get_secret_value() if key else None for key in (settings.api_key, settings.admin_key))
        loopback = is_loopback(settings.host)
        make = admin_key is None and not (loopback and api_key is None)
        return cls(api_key, secrets.token_hex(24) if make else admin_key, loopback, make)

    def check(self, method: str, path: str, headers: dict[bytes, bytes]) -> None:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        token = token.strip() if scheme.lower() == b"bearer" else b""
        is_admin = _matches(token, self.admin_key)
        has_key = _matches(token, self.api_key) or is_admin
        reads = method in READING_METHODS
        writes = not reads and path.startswith("/adapters")
        # A page can point its own domain at 127.0.0.1, and is then of the same origin. Its Host gives it away.
        if self.loopback and self.api_key is None and not has_key and not is_loopback(_hostname(headers)):
            raise ForbiddenError("With no key, this server answers only to localhost. Set --api-key to use a proxy.")
        if (writes or not (reads or has_key)) and _from_another_origin(headers):
            raise ForbiddenError("A web page of another origin may not make this request.")
        if writes and self.admin_key is not None and not is_admin:
            refusal = ForbiddenError if has_key else UnauthorizedError
            raise refusal("Changing adapters needs the admin key: Authorization: Bearer KEY.")
        if self.api_key is not None and not has_key and not (reads and _is_open(path)):
            raise UnauthorizedError("The API key is missing or wrong: send Authorization: Bearer KEY.")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _matches(token: bytes, key: str | None) -> bool:
    return key is not None and hmac.compare_digest(token, key.encode())


def _is_open(path: str) -> bool:
    return path in OPEN_PATHS or path.startswith("/static/")


def _hostname(headers: dict[bytes, bytes]) -> str:
    try:
        return urlsplit("//" + headers.get(b"host", b"localhost").decode("latin-1")).hostname or ""
    except ValueError:
        return ""


def _from_another_origin(headers: dict[bytes, bytes]) -> bool:
    # The browser's own verdict holds even behind a proxy that rewrites Host. No page can set either header.
    if (site := headers.get(b"sec-fetch-site")) is not None:
        return site not in (b"same-origin", b"none")
    origin = headers.get(b"origin")
    return origin is not None and origin.partition(b"://")[2].lower() != headers.get(b"host", b"?").lower()
