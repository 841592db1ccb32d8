"""`gpupool bench`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from gpupool.cli.options import ApiKey, DataFolder, Model
from gpupool.cli.terminal import inert, tell


def bench(
    url: Annotated[
        str | None, typer.Argument(help="With or without /v1. Default: GPUPOOL_URL, else the local server.")
    ] = None,
    model: Model = None,
    api_key: ApiKey = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every round.")] = False,
    data_dir: DataFolder = None,
) -> None:
    """Measure the speed of any OpenAI-compatible server."""
    from gpupool.client.address import find_address
    from gpupool.client.bench import WORKLOADS, run_workloads
    from gpupool.client.endpoint import Endpoint

    with Endpoint(find_address(url, api_key, data_dir)) as endpoint:
        report = run_workloads(endpoint, model or endpoint.first_model(), announce=tell)
    if as_json:
        print(json.dumps(asdict(report), indent=2))
        return
    print(inert(f"{report.model} at {report.url}"))
    for name, figure in report.figures.items():
        value = "-" if figure.median is None else f"{figure.median:.2f}"
        print(f"{name.replace('_', ' '):<12}{value:>10} {figure.unit:<12}{WORKLOADS[name].work}")
    for note in report.notes:
        print(f"Note: {note}")
