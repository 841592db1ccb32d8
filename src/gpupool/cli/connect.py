"""The SDK's client, as commands use it."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from gpupool.cli.terminal import tell

if TYPE_CHECKING:
    from gpupool.client import Client


class _Telling(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(record.getMessage())


def connect(api_key: str | None, data_dir: Path | None) -> "Client":
    from gpupool.client import Client

    logging.getLogger("gpupool.client").handlers = [_Telling()]
    return Client(api_key=api_key, data_dir=data_dir)
