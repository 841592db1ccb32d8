"""A tiny model, whole and in three parts."""

from contextlib import ExitStack

import pytest
import torch

from tests.distributed.circle import loaded, save_model
from tests.runtime.tiny import random_ids, reference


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


@pytest.fixture(scope="module")
def states(folder):
    """Embedded tokens, and transformers' own output of the last layer for them."""
    model = reference(folder).model
    model.norm = torch.nn.Identity()
    with torch.no_grad():
        inputs = model.embed_tokens(torch.tensor(random_ids(300, seed=3)))
        return inputs, model(inputs_embeds=inputs[None]).last_hidden_state[0]
