"""The settings in force as they may be shown: secrets masked, and each value beside its source."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gpupool.config.engines import MACHINE_KEYS
from gpupool.config.section import KeyPath, Mark
from gpupool.config.sources import Draft
from gpupool.config.worker import WorkerConfig

MASK = "********"
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/]*(?=@)")
_SECRET_FLAG = re.compile(r"api.?key|hf.?token|password", re.IGNORECASE)


class Row(NamedTuple):
    key: str
    value: object
    source: str


def shown(config: WorkerConfig) -> dict[str, Any]:
    """Shaped like the YAML file, with every default filled in."""
    keys = config.model_dump(mode="json")
    keys.update(supported_types=config.types, engines={})
    for kind, entries in config.engines:
        engines = []
        for entry in entries:
            own = entry.model_dump(mode="json", exclude=set(MACHINE_KEYS))
            engines.append(own | {"enable_cpu_offload": config.engine_keys(entry)["enable_cpu_offload"]})
        if engines:
            keys["engines"][kind] = engines[0] if len(engines) == 1 else engines
    masked: dict[str, Any] = _masked(keys, ())
    return masked


def rows(config: WorkerConfig, draft: Draft) -> Iterator[Row]:
    for path, value in _leaves(shown(config), ()):
        names = [part for part in path if isinstance(part, str)]
        source = draft.source(path)
        if names[-1] == "enable_cpu_offload":  # an engine's follows the machine's
            source = source or draft.source(("gpu", "enable_cpu_offload"))
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
        yield Row(key[1:], value, source or "default")


def _masked(value: Any, names: tuple[str, ...]) -> Any:
    if isinstance(value, dict):
        return {key: _masked(inner, (*names, key)) for key, inner in value.items()}
    if names[-1] == "extra_args" and _SECRET_FLAG.search(str(value)):
        return [MASK]
    if isinstance(value, list):
        return [_masked(inner, names) for inner in value]
    if isinstance(value, str):
        return MASK if WorkerConfig.marked(Mark.SECRET, names) else _URL_CREDENTIALS.sub(MASK, value)
    return value


def _leaves(value: object, path: KeyPath) -> Iterator[tuple[KeyPath, object]]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _leaves(inner, (*path, key))
    elif isinstance(value, list) and path[0] == "engines" and len(path) == 2:
        for index, inner in enumerate(value):
            yield from _leaves(inner, (*path, index))
    else:
        yield path, value
