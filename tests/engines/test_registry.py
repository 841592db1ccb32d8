"""Finding engines by name, ours and other packages'."""

import os
import subprocess
import sys
from typing import get_args

import pytest

from gpupool import engines
from gpupool.engines import EngineUnavailableError, LLMEngine, create_llm_engine, get_engine, list_engines
from gpupool.engines.registry import installed_types
from gpupool.protocol.media import ModelType

PLUGIN = """
from gpupool.engines import BaseEngine

class Shout(BaseEngine):
    def load_model(self): self.loaded = True
    def unload_model(self): self.loaded = False
    def inference(self, params): return {"response": params["text"].upper()}
"""


def python(code, path=""):
    environment = os.environ | {"PYTHONPATH": str(path)}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", ["llm", "native", "Transformers", "LLM_native"])
def test_the_native_engine_has_several_names(name):
    assert get_engine(name) is LLMEngine
    assert type(create_llm_engine({"backend": name, "model_id": "owner/model"})) is LLMEngine


@pytest.mark.parametrize(
    ("keys", "engine"),
    [
        ({"backend": "LLM_vllm_async"}, "VLLMAsyncEngine"),
        ({"backend": "vllm"}, "VLLMEngine"),
        ({"backend": "llm_sglang"}, "SGLangEngine"),
        ({"backend": "llm_llamacpp"}, "LlamaCppEngine"),
        ({"model_id": "models/small.GGUF"}, "LlamaCppEngine"),
        ({"model_id": "owner/model:Q4_K_M", "backend": "auto"}, "LlamaCppEngine"),
        ({"model_id": "owner/model:7b", "server_url": "server.test"}, "OpenAIEngine"),
    ],
)
def test_the_keys_name_or_imply_a_backend(keys, engine):
    assert type(create_llm_engine(keys)) is getattr(engines, engine)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(EngineUnavailableError, match=r"'lmm'\. There are: .*llm, .*native"):
        get_engine("lmm")


def test_the_list_tells_what_can_run():
    listed = list_engines()
    assert listed[engines.get_recommended_backend()] == {"available": True, "reason": None}
    assert installed_types() == list(get_args(ModelType))


def test_every_public_name_exists():
    assert all(hasattr(engines, name) for name in engines.__all__)


def test_without_torch_the_package_imports_and_names_the_extra():
    code = "import sys; sys.modules['torch'] = None\n"
    code += "from gpupool.engines import list_engines; print(list_engines()['llm'])"
    assert "needs torch: add gpupool[worker]" in python(code)


def test_another_package_adds_an_engine_of_three_methods(tmp_path):
    (tmp_path / "shout.py").write_text(PLUGIN)
    (metadata := tmp_path / "shout-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: shout\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[gpupool.engines]\nshout = shout:Shout\nbroken = absent:Engine\n"
    )
    code = """
import sys
from gpupool.engines import get_engine
from gpupool.protocol.tasks import GenerateTask

engine = get_engine("shout")({"model_id": "loud"})
engine.load_model()
assert engine.inference({"text": "a"}) == {"response": "A"}
assert engine.get_status()["loaded"] and engine.describe().model == "loud"
engine.submit(GenerateTask("id", "loud", ()), print)
engine.unload_model()
engine.wait()
assert "torch" not in sys.modules
try:
    get_engine("broken")
except ValueError as error:
    print(error)
"""
    printed = python(code, tmp_path)
    assert "Shout does not stream text" in printed
    assert "The broken engine cannot be imported (No module named 'absent')" in printed
