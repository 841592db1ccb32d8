"""Keys that make sense only for one model are refused where none is named."""

import pytest

from gpupool.config import ConfigError, WorkerConfig
from gpupool.worker.named import open_choices


@pytest.mark.parametrize(
    "llm", [{"layers": "0:2"}, {"server_url": "http://127.0.0.1:1"}, {"sglang": {"use_server_mode": True}}]
)
def test_no_default_model_stands_in_for_one_that_must_be_named(llm):
    with pytest.raises(ConfigError, match="needs a model_id"):
        open_choices(WorkerConfig(engines={"llm": llm}), chat=False)
    assert open_choices(WorkerConfig(engines={"llm": llm | {"model_id": "a/b"}}), chat=False) == []
