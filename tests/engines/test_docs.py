"""The examples of the Python page run as written."""

import re
from pathlib import Path

from gpupool.engines import ENGINE_REGISTRY

PAGE = Path(__file__).parents[2] / "docs" / "python.md"


def test_the_examples_run(smol, capsys):
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    exec("\n".join(examples), {"__name__": "example"})
    del ENGINE_REGISTRY["shout"]
    printed = capsys.readouterr().out
    assert printed.count("Paris") == 3
    assert "HELLO" in printed
