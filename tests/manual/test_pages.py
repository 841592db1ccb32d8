"""Every page against the code and the other pages."""

import ast
import json
import re
import shlex

import pytest
import typer
import yaml

from gpupool.cli import COMMANDS
from gpupool.cli.app import _build
from gpupool.config import WorkerConfig
from gpupool.config.sources import read_yaml
from tests.manual.pages import PAGES, ROOT, examples, prose, text

GPUPOOL = typer.main.get_command(_build(COMMANDS))
PROGRAM = r"(?<!--servers )(?<![\w-])gpupool|sh install\.sh|sh -s --|gpupool-(?:server|worker)"
CALL = re.compile(rf"(?:{PROGRAM}) +([a-z][^|)>&\n]*)")  # up to a pipe, or the end of a substitution


def parse(words, command=GPUPOOL):
    """Raises what the command line would for these arguments, and runs nothing."""
    if hasattr(command, "commands"):
        return parse(words[1:], command.commands[words[0]])
    return command.make_context("gpupool", words).params


def calls(page):
    lines = "".join(examples(page, "(?:sh|console)")).replace("\\\n", " ")
    return [shlex.split(found) for found in CALL.findall(re.sub(r"(?m)(^| )#.*", "", lines))]


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield ((ROOT / page).parent / path if path else ROOT / page).resolve(), anchor


@pytest.mark.parametrize("page", PAGES)
def test_its_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(path))
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                path
            )


@pytest.mark.parametrize("page", PAGES)
def test_its_examples_are_valid(page, tmp_path):
    for words in calls(page):
        parse(words)
    for code in examples(page, "python"):
        compile(code, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    for lines in examples(page, "json"):
        json.loads(lines)
    for settings in examples(page, "yaml"):
        if yaml.safe_load(settings).keys() & WorkerConfig.model_fields:  # else it is another program's
            (file := tmp_path / "config.yaml").write_text(settings, encoding="utf-8")
            WorkerConfig.parse(read_yaml(file).keys)


def test_the_readme_leads_to_every_page():
    assert {path for path, _ in links("README.md")} >= {
        (ROOT / page).resolve() for page in PAGES if page != "README.md"
    }


def test_the_two_readmes_give_the_same_commands():
    english, chinese = (
        [words[: 1 if "chat" in words else None] for words in calls(page)]
        for page in ("README.md", "README.zh-CN.md")
    )
    assert english == chinese
    assert ["model", "add", "openai/whisper-small"] in english


def test_the_manual_and_the_code_know_the_same_variables():
    def variables(texts):
        return set(re.findall(r"\bGPUPOOL_(?!TEST_|MAX_)[A-Z_]*[A-Z]\b", "".join(texts)))

    sources = [*ROOT.glob("src/**/*.py"), ROOT / "install.sh"]
    assert variables(map(text, PAGES)) == variables(map(text, sources))
