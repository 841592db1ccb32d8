"""The options that `gpupool model add` and `gpupool plan` share."""

import os
from typing import Annotated, Any

import typer

from gpupool.errors import GpupoolError
from gpupool.modelspec.model_types import ModelType

ModelId = Annotated[str, typer.Argument(metavar="ID", help="A hub id, or a folder on the server.")]
Alias = Annotated[str | None, typer.Option(metavar="NAME", help="Another name for requests to use.")]
Kind = Annotated[
    ModelType | None, typer.Option("--type", case_sensitive=False, help="Default: what its files show.")
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit. It is fixed on adding.")]
Quantization = Annotated[str | None, typer.Option(help="int8 or int4, to take less memory.")]
Context = Annotated[
    int | None,
    typer.Option(
        min=1, max=2**31 - 1, metavar="N", help="Tokens. Default: 32,768, or the model's own if less."
    ),
]
KeepLoaded = Annotated[
    bool, typer.Option("--keep-loaded", help="Load it now, and never unload it for idling.")
]
Draft = Annotated[
    str | None,
    typer.Option(metavar="ID", help="A smaller model with the same tokenizer, to draft tokens for it."),
]


def options_given(
    alias: str | None,
    kind: ModelType | None,
    revision: str | None,
    quantization: str | None,
    context: int | None,
    keep_loaded: bool,
    draft: str | None,
) -> dict[str, Any]:
    """By the names that the SDK takes."""
    return {
        "alias": alias,
        "type": kind,
        "revision": revision,
        "quantization": quantization,
        "context": context,
        "keep_loaded": keep_loaded,
        "draft": None if draft is None else located(draft),
    }


def located(model: str) -> str:
    """A folder here becomes a whole path, since the server works in another."""
    if not model.strip():
        raise GpupoolError("The model's id is empty: give a hub id such as OWNER/NAME, or a folder")
    return os.path.realpath(model) if os.path.isdir(model) else model  # noqa: PTH112 (Path's can raise)
