"""`gpupool invite`: the command that joins one machine to the pool."""

import sys
from typing import Annotated, Literal

import typer

from gpupool.cli.connect import connect
from gpupool.cli.options import ApiKey, AsJson, DataFolder


def invite(
    guest: Annotated[
        bool, typer.Option("--guest", help="A stranger's machine: it serves only keys that allow guests.")
    ] = False,
    system: Annotated[
        Literal["linux", "macos", "windows"] | None,
        typer.Option("--os", case_sensitive=False, help="Of the machine. Default: this one's."),
    ] = None,
    no_install: Annotated[
        bool, typer.Option("--no-install", help="The machine has gpupool already: only join.")
    ] = False,
    as_json: AsJson = False,
    api_key: ApiKey = None,
    data_dir: DataFolder = None,
) -> None:
    """Print the command that installs gpupool on one machine, and joins it to the pool."""
    import os
    import time

    import msgspec

    from gpupool.cli.display import print_json
    from gpupool.cli.lifetime import say
    from gpupool.cli.terminal import tell
    from gpupool.protocol.enrolment import InviteToken
    from gpupool.protocol.join_lines import JoinLines, shareable_mirrors

    with connect(api_key, data_dir) as client:
        made = client.create_invite(guest=guest)
    system = system or ("windows" if sys.platform == "win32" else "linux")
    mirrors = {"HF_ENDPOINT": made.hf_endpoint} if made.hf_endpoint else {}
    mirrors |= made.mirrors | shareable_mirrors(os.environ)
    lines = JoinLines(made.url, InviteToken.parse(made.token), made.model, mirrors)
    installing = lines.installing(system) if made.commands else None  # an older server hands out nothing

    if as_json:
        commands = {"command": lines.joining(system), "install_command": installing}
        print_json(msgspec.structs.asdict(made) | commands)
    else:
        until = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(made.expires_at))
        shell = ", in PowerShell" if system == "windows" else ""
        tell(f"Run this on the machine{shell}. It works once, until {until}:")
        say(installing if installing and not no_install else lines.joining(system))
    if made.warning:
        tell(f"warning: {made.warning}")
