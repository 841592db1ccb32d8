"""What an engine loads, and what it says of itself."""

import pytest

from gpupool.config import ConfigError
from gpupool.engines import LLMEngine, TaskError
from gpupool.errors import ModelError
from gpupool.runtime.options import LoadOptions
from tests.engines.scripted import CONTEXT, ScriptedRunner
from tests.engines.tiny import sentencepiece, write_model

MODULE = "gpupool.engines.native.engine"


def test_every_key_reaches_the_hub_and_the_runtime(start, runner, tiny, tmp_path, monkeypatch):
    asked = {}
    monkeypatch.setattr(f"{MODULE}.fetch_model", lambda model, **how: asked.update(how, model=model) or tiny)
    monkeypatch.setattr(f"{MODULE}.weight_budget", lambda options: options.max_memory_bytes)
    keys = {"kv_cache_gb": 0.5, "threads": 3, "context": 100, "dtype": "float16", "enable_cpu_offload": False}
    keys |= {"device_id": 1, "max_memory_gb": 2, "models_dir": tmp_path, "revision": "v2", "alias": "small"}
    info = start("owner/model", **keys).describe()
    assert asked == {
        "model": "owner/model",
        "revision": "v2",
        "cache_dir": tmp_path,
        "allow_pickle": True,
        "allow_code": False,
        "max_weight_bytes": 2**31,
        "storage": None,
        "kind": "llm",
        "layers": None,
    }
    assert runner.options == LoadOptions(
        device_id=1,
        dtype="float16",
        context=100,
        max_memory_bytes=2**31,
        kv_cache_bytes=2**29,
        cpu_offload=False,
        threads=3,
        draft_tokens="auto",
    )
    assert (info.model, info.alias, info.context) == ("owner/model", "small", CONTEXT)

    start("owner/model", trust_remote_code=True)
    assert (asked["allow_code"], runner.options.trust_remote_code) == (True, True)


def test_the_fingerprint_follows_what_decides_an_answer_and_nothing_else(start, tmp_path, monkeypatch):
    def fingerprint(folder, runner=None, **keys):
        return start(folder, runner or ScriptedRunner(), **keys).describe().fingerprint

    usual = fingerprint(write_model(tmp_path / "a"))
    assert fingerprint(write_model(tmp_path / "b"), ScriptedRunner(context=8), alias="b", threads=1) == usual

    larger = sentencepiece()
    larger.add_tokens(["new"])
    larger.save_pretrained(tmp_path / "b")
    others = [
        fingerprint(tmp_path / "b"),
        fingerprint(write_model(tmp_path / "c", weights=b"others")),
        fingerprint(tmp_path / "a", ScriptedRunner(dtype="float16")),
    ]
    monkeypatch.setattr(f"{MODULE}.SAMPLER_VERSION", "another")
    assert len({usual, *others, fingerprint(tmp_path / "a")}) == 5


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"treads": 2}, "did you mean threads"), ({"context": 0}, "context"), ({"backend": "vllm"}, "vllm")],
)
def test_a_wrong_key_is_named(keys, cause):
    with pytest.raises(ConfigError, match=cause):
        LLMEngine(keys)


def test_an_engine_that_failed_to_load_stays_unloaded(tmp_path):
    engine = LLMEngine({"model_id": str(tmp_path)})
    with pytest.raises(ModelError):
        engine.load_model()
    engine.unload_model()
    assert engine.get_status()["loaded"] is False
    with pytest.raises(TaskError, match=r"load_model\(\)"):
        engine.inference({"messages": [{"role": "user", "content": "a"}]})
