"""The commands that talk to a running server. Heavy imports stay inside them, so that --help is quick."""

import json
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from lorakeet.cli.sources import adapter_files, default_name
from lorakeet.errors import InvalidInputError, LorakeetError

if TYPE_CHECKING:
    from lorakeet.cli.client import Client

LOCAL_URL = "http://127.0.0.1:8000"
TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

Url = Annotated[str, Option(envvar="LORAKEET_URL", help="The server's address.", rich_help_panel="Server")]
Key = Annotated[
    str | None,
    Option(envvar=["LORAKEET_ADMIN_KEY", "LORAKEET_API_KEY"], help="The admin or API key.", rich_help_panel="Server"),
]


def add_commands(app: typer.Typer) -> None:
    adapters = typer.Typer(help="Upload, list, roll back and delete adapters.", no_args_is_help=True)
    adapters.command("push")(push)
    adapters.command("list")(list_adapters)
    adapters.command("activate")(activate)
    adapters.command("rm")(remove)
    app.command()(generate)
    app.command()(verify)
    app.add_typer(adapters, name="adapters")


def generate(
    prompt: Annotated[str, Argument(help="The text to continue, or - to read it from standard input.")],
    adapter: Annotated[
        list[str] | None, Option("--adapter", "-a", help="NAME or NAME@VERSION. To blend, repeat it as NAME=WEIGHT.")
    ] = None,
    max_tokens: Annotated[int | None, Option("--max-tokens", "-n", help="New tokens. Default: 128.")] = None,
    temperature: Annotated[float | None, Option("--temperature", "-t", help="0 is greedy. Default: 1.")] = None,
    top_k: Annotated[int | None, Option(help="Draw from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Draw from the likeliest tokens that add up to this.")] = None,
    min_p: Annotated[float | None, Option(help="Drop tokens below this share of the top probability.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="Above 1, repeats become less likely.")] = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same draws.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. May be repeated.")] = None,
    regex: Annotated[str | None, Option(help="Make the text match this expression.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the whole response as JSON.")] = False,
    url: Url = LOCAL_URL,
    key: Key = None,
) -> None:
    """Stream text from the base model or an adapter."""
    with connected(url, key) as client:
        fields = {
            "prompt": sys.stdin.read() if prompt == "-" else prompt,
            "adapter": read_selector(adapter or []),
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "repetition_penalty": repetition_penalty,
            "seed": seed,
            "stop": stop,
            "regex": regex,
        }
        request = {name: value for name, value in fields.items() if value is not None}
        if as_json:
            print(json.dumps(client.call("POST", "/generate", json=request)))
        else:
            print_stream(str(request["prompt"]), client.generate(request))


def push(
    source: Annotated[str, Argument(help="A PEFT folder, an archive of one, a labml file, or a hub name.")],
    name: Annotated[str | None, Option(help="The name to serve it under. Default: the source's.")] = None,
    alpha: Annotated[float | None, Option(help="A labml file's alpha. Default: its rank.")] = None,
    url: Url = LOCAL_URL,
    key: Key = None,
) -> None:
    """Upload an adapter. A name in use gets a new version."""
    with connected(url, key) as client:
        added = client.upload(name or default_name(source), adapter_files(source), alpha)
        print(f"{added['name']}@{added['version']}")
        typer.secho(f'Try it: lorakeet generate "Once upon a time" --adapter {added["name"]}', dim=True, err=True)


def list_adapters(
    as_json: Annotated[bool, Option("--json", help="Print the server's answer as JSON.")] = False,
    url: Url = LOCAL_URL,
    key: Key = None,
) -> None:
    """List the adapters and their versions."""
    from rich import filesize
    from rich.console import Console
    from rich.table import Column, Table

    with connected(url, key) as client:
        answer = client.call("GET", "/adapters")
    if as_json:
        print(json.dumps(answer))
    elif not answer["adapters"]:
        print("No adapters yet. Upload one with `lorakeet adapters push`.")
    else:
        headings = "Name", "Current", "Other versions", "Format", "Rank", "Size"
        table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
        for row in answer["adapters"]:
            others = "\n".join(version for version in reversed(row["versions"]) if version != row["version"])
            size = filesize.decimal(row["size_bytes"])
            kind = printable(row["error"] or row["format"]) + (", preloaded" if row["preloaded"] else "")
            table.add_row(row["name"], row["version"], others, kind, str(row["rank"]), size)
        Console(markup=False).print(table)


def activate(
    name: Annotated[str, Argument(help="NAME, or NAME@VERSION.")],
    version: Annotated[str | None, Argument(help="A version from `lorakeet adapters list`.")] = None,
    url: Url = LOCAL_URL,
    key: Key = None,
) -> None:
    """Make another version of an adapter the current one."""
    from lorakeet.cli.client import adapter_path

    with connected(url, key) as client:
        if version is None:
            name, _, version = name.partition("@")
        if not version:
            raise InvalidInputError(f"Name a version, as in {name}@VERSION. `lorakeet adapters list` shows them.")
        client.call("POST", f"{adapter_path(name)}/activate", json={"version": version})
        print(f"{name} now serves {version}.")


def remove(
    names: Annotated[list[str], Argument(help="NAME for every version, or NAME@VERSION for one that is not current.")],
    url: Url = LOCAL_URL,
    key: Key = None,
) -> None:
    """Delete adapters, or single versions."""
    from lorakeet.cli.client import adapter_path

    with connected(url, key) as client:
        for name in names:
            client.call("DELETE", adapter_path(name))
            print(f"Deleted {name}.")


def verify(
    adapter: Annotated[str, Argument(help="The PEFT adapter's folder or hub name.")],
    name: Annotated[str | None, Option(help="Its name on the server. Default: upload a copy, then delete it.")] = None,
    model: Annotated[str | None, Option(help="The base, for transformers. Default: the server's.")] = None,
    model_class: Annotated[str | None, Option(help="MODULE:CLASS, for a base that transformers lacks.")] = None,
    prompt: Annotated[str, Option(help="Where the compared text starts from.")] = "Once upon a time",
    tokens: Annotated[int, Option(min=2, help="Tokens compared in prefill, and as many in decoding.")] = 32,
    tolerance: Annotated[
        float | None, Option(help="Default: 0.001, or in 16 bits twice PEFT's own error in that type.")
    ] = None,
    url: Url = LOCAL_URL,
    key: Key = None,
) -> None:
    """Compare the server's log-probabilities with PEFT's."""
    with connected(url, key) as client:
        health = client.call("GET", "/health")
        files = peft_files(adapter)
        try:
            from lorakeet.cli.verify import compare, load_peft, served_scores, temporary_upload
        except ModuleNotFoundError as error:
            raise LorakeetError(f"{error}. Install what verify needs: pip install peft transformers") from error
        with nullcontext(name) if name else temporary_upload(client, files) as served:
            scores = served_scores(client, served, prompt, tokens)
        result = compare(scores, load_peft(model or health["model"], files[0].parent, model_class), health["dtype"])

    tolerance = result.tolerance if tolerance is None else tolerance
    print(f"Compared {result.count} log-probabilities: the server in {health['dtype']}, PEFT in float32.")
    print(f"The adapter moves them from the base's by up to {result.adapter_effect:.3g}.")
    print(f"Largest difference: {result.difference:.3g} (tolerance {tolerance:.3g})")
    if not result.difference <= tolerance:
        typer.secho("The server differs from PEFT.", fg="red")
        raise typer.Exit(1)
    typer.secho("The server matches PEFT.", fg="green")


def peft_files(source: str) -> list[Path]:
    advice = "PEFT needs the adapter's own folder. For one that is already served: lorakeet verify FOLDER --name NAME"
    try:
        files = adapter_files(source)
    except InvalidInputError as error:
        raise InvalidInputError(f"{error.message}\n{advice}") from error
    if len(files) == 1:
        raise InvalidInputError(f"{source} is a single file.\n{advice}")
    return files


@contextmanager
def connected(url: str, key: str | None) -> Iterator["Client"]:
    """A client, in a block whose errors end the command with their message and no traceback."""
    from lorakeet.cli.client import Client

    try:
        yield Client(url, key)
    except BrokenPipeError:
        raise  # The reader left, as `head` does, and Typer ends quietly.
    except (LorakeetError, OSError, UnicodeError) as error:
        typer.secho(f"Error: {printable(str(error))}", fg="red", err=True)
        raise typer.Exit(1) from error


def read_selector(adapters: list[str]) -> str | dict[str, float] | None:
    if len(adapters) <= 1 and "=" not in "".join(adapters):
        return adapters[0] if adapters else None
    blend: dict[str, float] = {}
    for name, _, weight in (adapter.partition("=") for adapter in adapters):
        try:
            blend[name] = blend.get(name, 0) + float(weight)
        except ValueError as error:
            raise InvalidInputError(f"In a blend, {name} needs a number as its weight: {name}=0.5") from error
    return blend


def print_stream(prompt: str, events: Iterable[dict[str, Any]]) -> None:
    """A pipe gets the new text as it is. A terminal also gets the prompt, and sees control characters spelled out."""
    terminal = sys.stdout.isatty()
    start, first = time.perf_counter(), None
    for event in events:
        if first is None:
            first = time.perf_counter()
            if terminal:
                typer.secho(printable(prompt), dim=True, nl=False)
        print(printable(event["text"]) if terminal else event["text"], end="", flush=True)
    print(flush=True)
    end, tokens = time.perf_counter(), event["usage"]["completion_tokens"]
    figures = (
        f"{tokens} tokens, {tokens / (end - start):.1f} a second, first in {1000 * ((first or end) - start):.0f} ms"
    )
    typer.secho(f"{event['adapter'] or 'base model'}: {figures}, seed {event['seed']}", dim=True, err=True)


def printable(text: str) -> str:
    return TERMINAL_CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", text)
