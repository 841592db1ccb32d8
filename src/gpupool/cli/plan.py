"""`gpupool plan`."""

from gpupool.cli.connect import connect
from gpupool.cli.display import print_json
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
from gpupool.cli.options import ApiKey, AsJson, DataFolder
from gpupool.cli.placements import print_plan


def plan(
    model: ModelId,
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
    """Show where a model would be placed and how fast it would run, before any weights are downloaded."""
    asked = options_given(alias, kind, revision, quantization, context, keep_loaded, draft)
    with connect(api_key, data_dir) as client:
        planned = client.plan_model(located(model), **asked)
    if as_json:
        print_json(planned)
    else:
        print_plan(planned, asked)
