"""docs/settings.md against the code."""

import re

import yaml

from gpupool.config import WorkerConfig
from gpupool.config.engines import MACHINE_KEYS
from tests.config.files import ROOT, load

PAGE = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
KEYS = PAGE.split("## Downloads")[0]


def code(cell):
    return re.findall(r"`([^`]+)`", cell)


def documented(text):
    """Each key's variables and default. A row of two cells lists sections, and keys under each."""
    keys = {}
    for line in re.findall(r"^\| `.*", text, re.MULTILINE):
        first, second, *rest = (cell.strip() for cell in line.split("|")[1:-1])
        for name in code(first):
            if rest:
                keys[name] = (code(second), rest[0])
            else:
                keys |= {f"{name}.{key}": ([], "") for key in code(second)}
    return keys


def fields(section=WorkerConfig, prefix=""):
    for key, field in section.model_fields.items():
        if inner := section._section_at(key):
            yield from fields(inner, f"{prefix}{key}.")
        elif not (prefix.startswith("engines.") and key in MACHINE_KEYS):
            yield prefix + key, field


def test_every_key_is_listed():
    assert documented(KEYS).keys() == dict(fields()).keys()


def test_the_variables_are_right():
    listed = {name: key for key, (names, _) in documented(KEYS).items() for name in names}
    assert listed == {name: ".".join(path) for name, path in WorkerConfig.variables()}


def test_the_defaults_are_right():
    defaults = {key: field.get_default(call_default_factory=True) for key, field in fields()}
    for key, (_, default) in documented(KEYS).items():
        if re.fullmatch("`[^`]+`|none", default):
            assert defaults[key] == (None if default == "none" else yaml.safe_load(default.strip("`"))), key


def test_the_sample_loads():
    [sample] = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    assert load(sample).engines.llm[0].alias == "small"
