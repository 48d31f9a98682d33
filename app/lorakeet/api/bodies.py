"""Reads a JSON body within its limits, and writes JSON and errors.

FastAPI's own reader takes NaN and any number of values, and reports every wrong item of a list.
"""

import asyncio
from codecs import BOM_UTF8
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response

from lorakeet.api.requests import Body
from lorakeet.errors import InvalidInputError, LorakeetError, TooLargeError
from lorakeet.settings import Settings

Parsed = TypeVar("Parsed", bound=Body)

MAX_JSON_VALUES = 500_000  # parsing holds the GIL for a time that grows with values, far more than with bytes
SMALL_BODY = 32 << 10  # checked on the event loop; a larger one goes to a thread
RETRY_AFTER_SECONDS = "1"

encode_json = msgspec.json.Encoder().encode


async def read_body(request: Request, kind: type[Parsed], settings: Settings) -> Parsed:
    try:
        async with asyncio.timeout(settings.client_timeout):
            data = await _read_bytes(request)
    except TimeoutError:
        raise InvalidInputError(f"The body did not arrive within {settings.client_timeout:g} s.") from None
    return _parse(data, kind) if len(data) <= SMALL_BODY else await asyncio.to_thread(_parse, data, kind)


def explain(errors: list[Any]) -> InvalidInputError:
    """pydantic's complaints about the first wrong field. Of a union's members, those that got furthest are heard."""
    if not errors[0]["loc"]:
        return InvalidInputError("The body must be a JSON object.")
    param = str(errors[0]["loc"][0])
    errors = [error for error in errors if error["loc"][0] == errors[0]["loc"][0]]
    errors = [error for error in errors if not error["type"].endswith("_type")] or errors
    deepest = max((error["loc"] for error in errors), key=len)
    reasons = dict.fromkeys(error["msg"] for error in errors if len(error["loc"]) == len(deepest))
    steps = [str(step)[:100] for step in deepest if step not in ("str", "int") and "[" not in str(step)]
    reason = ", or ".join(reasons).replace(", or Input should be", " or")
    return InvalidInputError(f"{'.'.join(steps)}: {reason}.", param)


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode_json(content), status, headers, media_type="application/json")


def error_body(error: LorakeetError) -> dict[str, Any]:
    # A message may quote a file's name, in which Python keeps undecodable bytes as surrogates.
    message = error.message.encode(errors="backslashreplace").decode()
    return {"error": {"message": message, "type": error.kind, "param": error.param}}


def error_response(error: LorakeetError) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": RETRY_AFTER_SECONDS}}
    return json_response(error_body(error), error.status, headers.get(error.status))


async def _read_bytes(request: Request) -> bytearray:
    data, values = bytearray(), 0
    async for chunk in request.stream():
        data += chunk
        values += sum(map(chunk.count, b",:[{"))  # in strings too, which is near enough
        if values > MAX_JSON_VALUES:
            raise TooLargeError(f"The body has more than {MAX_JSON_VALUES:,} commas, colons and opening brackets.")
    return data


def _parse(data: bytearray, kind: type[Parsed]) -> Parsed:
    try:
        return kind.model_validate(msgspec.json.decode(data.removeprefix(BOM_UTF8)))
    except ValidationError as error:
        raise explain(error.errors(include_url=False, include_input=False, include_context=False)) from None
    except RecursionError:
        raise InvalidInputError("The body is nested too deeply.") from None
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise InvalidInputError(f"The body is not valid JSON: {error}.") from None
