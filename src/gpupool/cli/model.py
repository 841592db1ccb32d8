"""`gpupool model`."""

from typing import TYPE_CHECKING, Annotated

import typer

from gpupool.cli.connect import connect
from gpupool.cli.display import cell, print_json
from gpupool.cli.model_options import (
    Alias,
    Context,
    Draft,
    KeepLoaded,
    Kind,
    ModelId,
    Quantization,
    Revision,
    located,
    options_given,
)
from gpupool.cli.options import ApiKey, AsJson, DataFolder, group
from gpupool.cli.placements import print_models, print_plan
from gpupool.cli.terminal import tell

if TYPE_CHECKING:
    from gpupool.client import Client

model = group("Add, list, unload and remove the pool's models.")

Name = Annotated[str, typer.Argument(metavar="MODEL", help="Its id or alias, from `gpupool model list`.")]


@model.command()
def add(
    model_id: ModelId,
    alias: Alias = None,
    kind: Kind = None,
    revision: Revision = None,
    quantization: Quantization = None,
    context: Context = None,
    keep_loaded: KeepLoaded = False,
    draft: Draft = None,
    as_json: AsJson = False,
    api_key: ApiKey = None,
    data_dir: DataFolder = None,
) -> None:
    """Place a model on the workers, whole or split, and start its download. Add it again to change it."""
    asked = options_given(alias, kind, revision, quantization, context, keep_loaded, draft)
    with connect(api_key, data_dir) as client:
        planned = client.add_model(located(model_id), **asked)
    if as_json:
        print_json(planned)
        return
    print_plan(planned, asked)
    if planned.fits:
        tell("Added. Its workers are fetching it: `gpupool status` shows how far they are.")
    else:
        tell("Added, and it will be placed once there is room. `gpupool invite` adds a machine.")


@model.command("list")
def list_models(as_json: AsJson = False, api_key: ApiKey = None, data_dir: DataFolder = None) -> None:
    """Show each model's state and workers."""
    with connect(api_key, data_dir) as client:
        models = client.pool_models()
    if as_json:
        print_json(models)
    elif models:
        print_models(models)
    else:
        print("No model has been added. `gpupool model add ID` adds one.")
        print("`gpupool status` also shows those that workers name themselves.")


@model.command()
def unload(name: Name, as_json: AsJson = False, api_key: ApiKey = None, data_dir: DataFolder = None) -> None:
    """Free a model's memory once its requests have ended. The next request loads it again."""
    with connect(api_key, data_dir) as client:
        done = client.unload_model(_known_as(name, client))
    if as_json:
        print_json(done)
    else:
        print(cell(f"Unloading {done.model}, once its requests have ended."))


@model.command()
def remove(name: Name, as_json: AsJson = False, api_key: ApiKey = None, data_dir: DataFolder = None) -> None:
    """Take a model out of the pool."""
    with connect(api_key, data_dir) as client:
        done = client.remove_model(_known_as(name, client))
    if as_json:
        print_json(done)
    else:
        print(cell(f"Removed {done.model}."))


def _known_as(name: str, client: "Client") -> str:
    """An alias outranks a folder here that has the same name."""
    names = {each.casefold() for listed in client.pool_models() for each in listed.names}
    return name if name.casefold() in names else located(name)
