"""What a task is charged for."""

import pytest

from gpupool.protocol.events import Accepted
from gpupool.protocol.tasks import GenerateTask, TextPrompt
from gpupool.server.dispatch.delivered import Delivered


@pytest.mark.parametrize(("count_only", "charged"), [(False, 3), (True, 0)])
def test_a_prompt_that_is_only_counted_is_free(count_only, charged):
    task = GenerateTask("id", "model", (TextPrompt("Hi"),), count_only=count_only)
    assert Delivered(task, Accepted(((1, 2, 3),)), 64).prompt_tokens == charged
