"""Reads and checks the JSON files in a model's folder, which people edit by hand."""

import codecs
import json
from pathlib import Path
from typing import Any

from gpupool.errors import ModelError


def read_object(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}). Fetch the model again.") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} is not a JSON object. Fetch the model again.")
    return content


def check_configs(folder: Path) -> None:
    """Names the file and the fix where transformers, which reads these itself, would name neither."""
    for path in (folder / "config.json", folder / "tokenizer_config.json"):
        if read_object(path) and path.read_bytes().startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE)):
            raise ModelError(
                f"{path} starts with a byte order mark, which transformers cannot read. "
                "Save it as UTF-8 without a BOM."
            )
