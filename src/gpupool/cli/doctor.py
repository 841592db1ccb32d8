"""`gpupool doctor`: its flags, and how it prints what it finds."""

from typing import Annotated

import typer

from gpupool.cli.options import AsJson
from gpupool.cli.server import StateFolder
from gpupool.cli.terminal import inert
from gpupool.cli.worker import ConfigFile


def doctor(
    config: ConfigFile = None,
    server: Annotated[
        str | None, typer.Option(help="A URL to try. Default: the one that it joined, or its own server's.")
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", help="A chat model to try. Default: those in the settings.")
    ] = None,
    as_json: AsJson = False,
    data_dir: StateFolder = None,
) -> None:
    """Explain what is wrong with this machine or its link, and how to fix it."""
    from gpupool.cli.checkup import examine
    from gpupool.cli.display import print_json
    from gpupool.config.datadir import DataDir

    findings = []
    for finding in examine(config, server, model, DataDir(data_dir)):
        findings.append(finding)
        if not as_json:
            status = "PROBLEM" if finding.status == "problem" else finding.status
            print(inert(f"{status:9}{finding.topic:10}{' '.join(finding.text.splitlines())}"), flush=True)
            if finding.fix:
                print(inert(f"{'':19}Fix: {finding.fix}"), flush=True)
    if as_json:
        print_json(findings)
    if any(finding.status == "problem" for finding in findings):
        raise typer.Exit(1)
