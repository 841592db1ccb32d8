"""Gives JSON types to arguments that a model wrote as bare text in tags, by the tool's schema."""

import json
from collections.abc import Mapping

import msgspec

from gpupool.protocol.tasks import Tool

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print earlier calls
_KINDS: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def tagged_arguments(values: Mapping[str, str], tool: Tool) -> str:
    schema = json.loads(tool.parameters)
    properties = _lookup(schema, "properties")
    typed = {key: _typed(text, _kinds(_lookup(properties, key), schema)) for key, text in values.items()}
    return json.dumps(typed, ensure_ascii=False)


def _typed(text: str, kinds: set[str]) -> object:
    try:
        value = msgspec.json.decode(_PYTHON_WORDS.get(text.strip(), text))
    except (msgspec.DecodeError, RecursionError):
        return text
    if "string" in kinds and (isinstance(value, str) or not kinds & _KINDS[type(value)]):
        return text
    return value


def _kinds(schema: object, root: object) -> set[str]:
    """The types that a schema names. Nobody has checked it, so any part may be of any shape."""
    kinds: set[str] = set()
    pending, seen = [schema], set()
    while pending:
        if not isinstance(part := pending.pop(), dict) or id(part) in seen:
            continue
        seen.add(id(part))
        kinds.update(map(str, _listed(part.get("type"))))
        for value in _listed(part.get("enum")) + _listed(part.get("const")):
            kinds |= _KINDS[type(value)]
        pending += [branch for key in ("anyOf", "oneOf", "allOf") for branch in _listed(part.get(key))]
        if isinstance(reference := part.get("$ref"), str):
            pending.append(_lookup(root, *reference.split("/")[1:]))
    return kinds


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _lookup(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
