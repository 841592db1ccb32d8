"""Builds the command line from the list of commands, and turns each mistake into one line."""

import io
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated

import typer

from gpupool.cli.terminal import tell
from gpupool.errors import GpupoolError


def run(commands: Iterable[str]) -> int | None:
    """Run the command in `sys.argv`, and give its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may lack a character of an answer.
    try:
        # Windows would otherwise expand `*` and `%NAME%` in a prompt.
        status: int | None = _build(commands)(
            prog_name="gpupool", standalone_mode=False, windows_expand_args=False
        )
    except GpupoolError as error:
        tell(f"error: {error}")
        return 1
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "gpupool"
        tell(f"error: {error.format_message()} (see `{command} --help`)")
        return error.exit_code
    return status


def _build(commands: Iterable[str]) -> typer.Typer:
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback(invoke_without_command=True)(_root)
    for name in commands:
        command = getattr(import_module(f"gpupool.cli.{name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command()(command)
    return app


def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """One OpenAI-compatible endpoint on the machines that you already own."""
    if version:
        from importlib import metadata

        print(f"gpupool {metadata.version('gpupool')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())
