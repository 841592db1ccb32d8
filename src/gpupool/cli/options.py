"""The flags that client commands share."""

from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[str | None, typer.Option("--model", help="Default: the first that the server lists.")]
ApiKey = Annotated[
    str | None, typer.Option("--api-key", help="Default: GPUPOOL_API_KEY, else the local server's own key.")
]
DataFolder = Annotated[
    Path | None, typer.Option("--data-dir", help="The local server's data folder. Default: the platform's.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Wait = Annotated[bool, typer.Option("--wait", help="Follow it until it ends. Ctrl-C leaves it running.")]
Timeout = Annotated[
    float | None, typer.Option(min=0, metavar="SECONDS", help="Wait, but for no longer than this.")
]


def group(summary: str) -> typer.Typer:
    """A command with subcommands, which lists them when it is given none."""
    commands = typer.Typer(help=summary, rich_markup_mode=None)

    @commands.callback(invoke_without_command=True)
    def list_commands(context: typer.Context) -> None:
        if context.invoked_subcommand is None:
            print(context.get_help())

    return commands
