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
