"""The `gpupool` command. Each subcommand imports its work only when it runs, so that `--help` is quick."""

import io
import sys
from typing import Annotated

import typer

from gpupool.cli.bench import bench
from gpupool.cli.chat import chat
from gpupool.cli.terminal import tell
from gpupool.cli.up import up
from gpupool.errors import GpupoolError

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command()(up)
app.command()(chat)
app.command()(bench)


@app.callback(invoke_without_command=True)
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


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may lack a character of an answer.
    try:
        # Windows would otherwise expand `*` and `%NAME%` in a prompt.
        status = app(prog_name="gpupool", standalone_mode=False, windows_expand_args=False)
    except GpupoolError as error:
        tell(f"error: {error}")
        status = 1
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "gpupool"
        tell(f"error: {error.format_message()} (see `{command} --help`)")
        status = error.exit_code
    sys.exit(status)
