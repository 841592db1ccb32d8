"""Reading the YAML file and `.env` into raw keys that remember where they came from."""

import io
import json
import os
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dotenv
import yaml
from dotenv.parser import parse_stream

from gpupool.config.section import ConfigError, KeyPath

DOTENV = Path(".env")


@dataclass
class Draft:
    """Settings before validation. Scalars are still text: a key's type decides what `NO` or `1e5` is."""

    keys: dict[str, Any] = field(default_factory=dict)
    sources: dict[KeyPath, str] = field(default_factory=dict)

    def source(self, path: KeyPath) -> str | None:
        """Where a key was set, unless it is unset. A list's only entry needs no index."""
        found: Any = self.keys
        reached: KeyPath = ()
        for key in path:
            if isinstance(found, list):
                index = key if isinstance(key, int) else 0
                found, reached = found[index] if found else None, (*reached, index)
            if isinstance(key, str):
                found, reached = found.get(key) if isinstance(found, dict) else None, (*reached, key)
        return None if found is None else self.sources.get(reached)

    def apply_environment(self, variables: Mapping[str, KeyPath]) -> None:
        """Set each variable's key from `.env`, and then from the environment."""
        dotenv = load_dotenv(keep_back=variables)
        for place, values in ((".env", dotenv), ("the environment", os.environ)):
            for name, path in variables.items():
                value = values.get(name, "").strip()
                if value.lower() not in ("", "null"):
                    self.override(path, value, f"{name} in {place}")

    def override(self, path: KeyPath, value: str, source: str) -> None:
        """Set one key. Among several engines, that is the one with this value already, else the first."""
        section: Any = self.keys
        reached: KeyPath = ()
        for key in path[:-1]:
            section[key] = section.get(key) or {}
            section, reached = section[key], (*reached, key)
            if isinstance(section, list):
                held = [entry.get(path[-1]) if isinstance(entry, dict) else None for entry in section]
                index = held.index(value) if value in held else 0
                section, reached = section[index], (*reached, index)
            if not isinstance(section, dict):
                return  # Validation reports the malformed section.
        section[path[-1]] = value
        self.sources[*reached, path[-1]] = source


def read_yaml(file: Path) -> Draft:
    draft = Draft()

    def place(mark: Any) -> str:
        return f"{file}, line {mark.line + 1}"

    def build(node: yaml.Node, path: KeyPath) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") or not node.value else node.value
        if isinstance(node, yaml.SequenceNode):
            draft.sources |= {(*path, i): place(item.start_mark) for i, item in enumerate(node.value)}
            return [build(item, (*path, i)) for i, item in enumerate(node.value)]
        written = [str(key.value) for key, _ in node.value]
        for i, (key, _) in enumerate(node.value):
            if written[i] in written[:i]:
                raise ConfigError(f"{place(key.start_mark)}: {key.value} is set twice; keep one")
        yaml.SafeLoader("").flatten_mapping(node)  # type: ignore[arg-type]  # expands `<<: *anchor`
        draft.sources |= {(*path, str(key.value)): place(key.start_mark) for key, _ in node.value}
        return {str(key.value): build(value, (*path, str(key.value))) for key, value in node.value}

    try:
        root = yaml.compose(_read(file), yaml.SafeLoader)
        keys = (build(root, ()) if root else None) or {}
    except yaml.MarkedYAMLError as error:
        begun = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise ConfigError(
            f"{place(error.problem_mark)} is not valid YAML: {error.problem}{begun}. "
            "Indent with plain spaces, put one after each colon, and close each quote"
        ) from None
    except yaml.YAMLError:
        raise ConfigError(f"{file} is not plain UTF-8 or UTF-16 text: save it as UTF-8") from None
    except RecursionError:
        raise ConfigError(
            f"{file} nests too deeply: remove any alias that is inside its own anchor"
        ) from None
    if not isinstance(keys, dict):
        raise ConfigError(f"{file} should hold `key: value` lines, with a space after each colon")
    draft.keys = keys
    return draft


def load_dotenv(keep_back: Container[str] = ()) -> dict[str, str]:
    """Read `.env`, and give the environment those of its variables that it lacks, but for `keep_back`."""
    values = read_dotenv()
    os.environ.update({n: v for n, v in values.items() if n not in keep_back and not os.environ.get(n)})
    return values


def read_dotenv() -> dict[str, str]:
    if not DOTENV.is_file():  # A virtual environment is sometimes given this name.
        return {}
    data = _read(DOTENV)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise ConfigError(f"{DOTENV} is not UTF-8 or UTF-16 text: save it as UTF-8") from None
    for binding in parse_stream(io.StringIO(text, newline=None)):
        statement = binding.original.string
        if binding.error or "\0" in statement or not re.fullmatch(r"[\w.-]*", binding.key or ""):
            line = binding.original.line + statement.removesuffix(statement.lstrip()).count("\n")
            raise ConfigError(f"{DOTENV}, line {line} cannot be read: write it as NAME=value")
    parsed = dotenv.dotenv_values(stream=io.StringIO(text, newline=None))
    return {name: value for name, value in parsed.items() if value}


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise ConfigError(
            f"Cannot read {file}: {error.strerror}. Check the path and its permissions"
        ) from None
