"""`gpupool invite`: the command that joins one machine to the pool."""

import sys
from typing import Annotated, Literal

import typer

from gpupool.cli.connect import connect
from gpupool.cli.options import ApiKey, AsJson, DataFolder

System = Literal["linux", "macos", "windows"]

_WARNINGS = {
    "loopback": (
        "{url} works only on the server's own machine. For others, start the server with "
        "`--host 0.0.0.0 --tls auto`, or with --public-url if a proxy or a tunnel leads to it."
    ),
    "private": (
        "{url} works only inside its own network. For a machine elsewhere, forward a port or use a tunnel, "
        "and start the server with --public-url. Or put both machines on one overlay network."
    ),
}


def invite(
    guest: Annotated[
        bool, typer.Option("--guest", help="A stranger's machine: it serves only keys that allow guests.")
    ] = False,
    system: Annotated[
        System | None, typer.Option("--os", case_sensitive=False, help="Of the machine. Default: this one's.")
    ] = None,
    as_json: AsJson = False,
    api_key: ApiKey = None,
    data_dir: DataFolder = None,
) -> None:
    """Print the command that joins one machine to the pool."""
    import os
    import time

    import msgspec

    from gpupool.cli.display import print_json
    from gpupool.cli.lifetime import say
    from gpupool.cli.terminal import tell
    from gpupool.host.shell import posix_line, powershell_line
    from gpupool.protocol.enrolment import shareable_mirror
    from gpupool.transport.url import reach

    with connect(api_key, data_dir) as client:
        made = client.create_invite(guest=guest)
    windows = system == "windows" if system else sys.platform == "win32"
    mirror = shareable_mirror(os.environ.get("HF_ENDPOINT", "")) or made.hf_endpoint
    words = ["gpupool", "worker", "--server", made.url, "--join", made.token]
    words += ["--model", made.model] if made.model else []
    command = (powershell_line if windows else posix_line)({"HF_ENDPOINT": mirror} if mirror else {}, words)
    warning = _WARNINGS.get(reach(made.url), "").format(url=made.url) or None

    if as_json:
        print_json(msgspec.structs.asdict(made) | {"command": command, "warning": warning})
    else:
        until = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(made.expires_at))
        tell('The machine needs gpupool. In a clone of it, run `python -m pip install ".[worker]"`.')
        tell(f"Then run this there{', in PowerShell' if windows else ''}. It works once, until {until}:")
        say(command)
    if warning:
        tell(f"warning: {warning}")
