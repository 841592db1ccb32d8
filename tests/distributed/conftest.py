"""A tiny model, whole and in three parts."""

from contextlib import ExitStack

import pytest

from tests.distributed.circle import loaded, save_model


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def whole(folder):
    with loaded(folder) as engine:
        yield engine


@pytest.fixture(scope="module")
def parts(folder):
    with ExitStack() as stack:
        yield [stack.enter_context(loaded(folder, layers)) for layers in ("0:1", "1:3", "3:4")]
