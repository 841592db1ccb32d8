"""A dispatcher among puppets, and a native engine on a scripted runner."""

import pytest

from tests.engines.conftest import engine, runner, start, tiny
from tests.server.dispatch.puppets import staged

__all__ = ["engine", "runner", "start", "tiny"]


@pytest.fixture
async def stage():
    context = staged()
    yield await context.__aenter__()
    await context.__aexit__(None, None, None)
