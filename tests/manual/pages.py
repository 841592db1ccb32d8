"""The manual's pages, and the examples on them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [path.relative_to(ROOT).as_posix() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])]


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", text(page))


def examples(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text(page))


def run(*codes, **names):
    """Python examples, one after another. Gives the names that they leave."""
    exec("\n".join(codes), scope := {"__name__": "example", **names})
    return scope
