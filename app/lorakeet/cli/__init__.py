"""The `lorakeet` command. Each subcommand imports what it needs only when it runs, so that --help is quick."""

import typer

from lorakeet.cli.remote import add_commands
from lorakeet.cli.serve import serve

app = typer.Typer(
    help="An inference server for many LoRA adapters on one base model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, keys among them
)
app.command()(serve)
add_commands(app)
