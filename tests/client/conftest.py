"""What the SDK's tests share: a clean environment, and servers to call."""

import os
from contextlib import ExitStack

import pytest

from gpupool.client.wire import AsyncWire, BlockingWire
from tests.client.mock_pool import Scripted, opened


@pytest.fixture(autouse=True)
def no_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("GPUPOOL_")]:
        monkeypatch.delenv(name)


@pytest.fixture(params=["blocking", "async"])
def connect(request, tmp_path):
    """Opens clients, of each kind in turn."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            opened(request.param, *args, **{"data_dir": tmp_path} | options)
        )


@pytest.fixture
def scripted():
    with ExitStack() as stack:
        yield lambda *replies: stack.enter_context(Scripted(*replies))


@pytest.fixture
def pauses(monkeypatch):
    """The seconds for which clients would have slept."""
    asked = []

    async def note(self, seconds):
        asked.append(seconds)

    for wire in (AsyncWire, BlockingWire):
        monkeypatch.setattr(wire, "sleep", note)
    return asked
