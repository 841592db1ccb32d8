"""Where the project's own files are, and a quick way to load a settings file."""

from pathlib import Path

from gpupool.config import load_config

ROOT = Path(__file__).parents[2]


def load(text, **flags):
    Path("config.yaml").write_text(text, encoding="utf-8")
    return load_config(**flags)
