"""`lorakeet serve`. Its options are made from the fields of Settings."""

import inspect
import json
import logging
import sys
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn, get_args, get_origin

import typer
from pydantic import ByteSize, ValidationError
from pydantic.fields import FieldInfo

from lorakeet.errors import LorakeetError
from lorakeet.settings import EngineSettings, Settings

if TYPE_CHECKING:
    from lorakeet.api.service import Service

logger = logging.getLogger(__name__)

PANELS = ("Server", "Engine", "Limits")
METAVARS = {"int": "N", "float": "NUMBER", "ByteSize": "SIZE", "Path": "PATH", "SecretStr": "KEY"}


def serve(**options: Any) -> None:
    """Start the server. Each option is also an environment variable: --max-body is LORAKEET_MAX_BODY."""
    import uvloop

    from lorakeet.api import server
    from lorakeet.api.logs import configure_logging
    from lorakeet.cluster import opener_for

    try:
        settings = Settings(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        _fail(" ".join(f"{_flag(str(each['loc'][0]))}: {each['msg']}." for each in error.errors()), status=2)
    configure_logging(settings.log_format, settings.log_level)
    logger.info("Loading %s", settings.model)
    try:
        status = uvloop.run(server.serve(settings, partial(_announce, settings), opener_for(settings)))
    except LorakeetError as error:
        _fail(error.message, status=1)
    raise typer.Exit(status)


def _fail(message: str, status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise typer.Exit(status)


def _announce(settings: Settings, address: str, service: "Service") -> None:
    from msgspec.structs import asdict

    ready, access = service.engine.ready, service.access
    made_key = {"admin_key": access.admin_key} if access.made_admin_key else {}
    if settings.log_format == "json":
        lines = [
            json.dumps({"message": "ready", "address": address, "model": settings.model} | asdict(ready) | made_key)
        ]
    else:
        lines = [
            f"Lorakeet is serving at {address}",
            f"  model      {settings.model}, with a context of {ready.context:,} tokens",
            f"  device     {ready.device}, {ready.dtype}, up to {ready.max_batch} requests a step",
            f"  memory     weights {_size(ready.weight_bytes)}, KV cache {_size(ready.kv_bytes)} "
            f"({ready.kv_tokens:,} tokens), adapters {_size(ready.adapter_bytes)}",
        ]
        if settings.replicas:
            lines.append(f"  replicas   {settings.replicas}, on Ray Serve; the figures above are each one's")
        if made_key:
            lines.append(f"  admin key  {access.admin_key} (made for this run; choose your own with --admin-key)")
    print(*lines, sep="\n", flush=True)


def _size(size: int) -> str:
    return ByteSize(size).human_readable(separator=" ")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _panel(name: str) -> str:
    if name in EngineSettings.model_fields:
        return "Engine"
    return "Limits" if name.startswith("max_") or name.endswith("_timeout") else "Server"


def _option(name: str, field: FieldInfo) -> inspect.Parameter:
    """Typer passes text on, from the option or its variable. Settings parses it and has the defaults."""
    kind: Any = field.annotation
    kind = get_args(kind)[0] if type(None) in get_args(kind) else kind
    default = _size(field.default).replace(".0 ", "") if isinstance(field.default, ByteSize) else field.default
    option = typer.Option(
        None,
        _flag(name),
        envvar=f"LORAKEET_{name.upper()}",
        help=f"{field.description} Default: {default}." if default else field.description,
        metavar="|".join(get_args(kind)) if get_origin(kind) is Literal else METAVARS.get(kind.__name__, "TEXT"),
        show_default=False,
        show_envvar=False,
        rich_help_panel=_panel(name),
    )
    annotation = bool | None if kind is bool else str | None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation)


_fields = sorted(Settings.model_fields.items(), key=lambda item: PANELS.index(_panel(item[0])))
serve.__signature__ = inspect.Signature([_option(name, field) for name, field in _fields])  # type: ignore[attr-defined]
