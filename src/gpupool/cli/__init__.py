"""The `gpupool` command. Each subcommand imports its work only when it runs, so that `--help` is quick."""

import sys

# Each is a module here, which holds a function or a `typer.Typer` of the same name.
COMMANDS = (
    *("up", "server", "invite", "revoke", "status", "model", "plan", "usage", "key"),  # the admin's
    *("backup", "restore", "copy_database"),
    *("worker", "pause", "resume", "leave", "config", "service", "update", "doctor"),  # a lender's
    *("chat", "bench", "job", "batch", "transcribe"),  # a user's
)


def main() -> None:
    try:
        from gpupool.cli.app import run  # Here, so that Ctrl-C during the import is caught too.

        sys.exit(run(COMMANDS))
    except KeyboardInterrupt:
        sys.exit(130)
