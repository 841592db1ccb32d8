"""`gpupool config show`."""

import json

from gpupool.cli.options import AsJson, group
from gpupool.cli.server import StateFolder
from gpupool.cli.terminal import inert
from gpupool.cli.worker import ConfigFile

_WIDEST_VALUE = 40  # a longer one pushes only its own source aside

config = group("See a worker's settings.")


@config.command()
def show(config: ConfigFile = None, as_json: AsJson = False, data_dir: StateFolder = None) -> None:
    """Print the worker settings in force, and where each came from. Secrets are masked."""
    from gpupool.config import WorkerConfig, report
    from gpupool.config.datadir import DataDir
    from gpupool.config.loading import gather
    from gpupool.worker.identity import read_identity

    draft = gather(config, enrolled=read_identity(DataDir(data_dir)))
    settings = WorkerConfig.parse(draft.keys, draft.sources)
    if as_json:
        print(json.dumps(report.shown(settings), indent=2))
    else:
        table = [(key, _spelt(value), source) for key, value, source in report.rows(settings, draft)]
        keys = max(len(key) for key, _, _ in table)
        values = min(max(len(value) for _, value, _ in table), _WIDEST_VALUE)
        for key, value, source in [("KEY", "VALUE", "FROM"), *table]:
            print(inert(f"{key:<{keys}}  {value:<{values}}  {source}"))


def _spelt(value: object) -> str:
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value, ensure_ascii=False)
