"""What single keys of the settings accept and mean."""

import os
from datetime import time
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

import gpupool
import gpupool.config
from gpupool.config import ConfigError, LLMConfig, load_config
from gpupool.worker.identity import Identity
from tests.config.files import ROOT, load

ENROLLED = Identity("w-1", "enrolled-token", "https://enrolled.test")
ELABORATE = """
worker_id: null
gpu: {device_id: [1, 0], model: RTX 3060, memory_gb: 12, count: 2}
peer: {enabled: true, port: 9000}
supported_types: [llm, Whisper]
engines:
  llm:
    - model_id: org/big
      backend: SGLang
      quantization: fp8
      sglang: {tp_size: 2, mem_fraction_static: 0.7, extra_args: --log-level 'a b'}
    - model_id: org/split
      layers: 10:20
      draft_model_id: org/tiny
      draft_tokens: 4
      kv_ram_gb: 8
  whisper: {model_id: org/ears}
  image_gen: {model_id: org/paint, default_steps: 8, default_width: 512, default_height: 768}
"""


@pytest.mark.parametrize(
    ("start", "end", "hours"),
    [
        ("22", "7", (time(22), time(7))),
        ("22:30", '"06:15"', (time(22, 30), time(6, 15))),
        ("09", "24", (time(9), time(0))),
        ("18", "null", (time(18), time(0))),
        ("null", "6", (time(0), time(6))),
        ("0", "24", None),
        ("null", "null", None),
    ],
)
def test_working_hours(start, end, hours):
    config = load(f"load_control:\n  working_hours_start: {start}\n  working_hours_end: {end}")
    config.save("saved.yaml")
    assert config.load_control.hours == load_config("saved.yaml").load_control.hours == hours


def test_the_zone_is_the_machines_unless_named():
    assert load("country: NO").zone is None
    assert load("timezone: Asia/Kolkata").zone == ZoneInfo("Asia/Kolkata")


@pytest.mark.parametrize(
    ("text", "types"),
    [
        ("", ["llm", "vision", "image_gen", "whisper", "embedding", "rerank"]),
        ("engines: {whisper: {model_id: a}}", ["whisper"]),
        ("supported_types: [rerank, llm]\nengines: {whisper: {model_id: a}}", ["rerank", "llm"]),
    ],
)
def test_the_types_offered(text, types):
    assert load(text).types == types


def test_each_engine_has_a_variable_for_its_model():
    kinds = {"LLM": "llm", "VISION": "vision", "IMAGE": "image_gen", "WHISPER": "whisper"}
    kinds |= {"EMBEDDING": "embedding", "RERANK": "rerank"}
    os.environ.update({f"GPU_{name}_MODEL": f"org/{kind}" for name, kind in kinds.items()})
    models = {kind: entries[0].model_id for kind, entries in load_config().engines}
    assert models == {kind: f"org/{kind}" for kind in gpupool.DEFAULT_ENGINE_CONFIGS}


def test_keys_for_larger_pools_are_read_and_saved():
    config = load(ELABORATE)
    big, split = config.engines.llm
    assert (big.quantization, big.sglang.extra_args) == ("fp8", ["--log-level", "a b"])
    assert (split.layers, split.draft_tokens) == ("10:20", 4)
    assert config.engine_keys(split)["device_id"] == 1
    config.save("saved.yaml")
    assert load_config("saved.yaml") == config


def test_auto_keeps_a_quantization_that_the_native_engine_then_refuses():
    llm = LLMConfig.parse({"backend": "auto", "quantization": "fp8"})
    with pytest.raises(ConfigError, match="'fp8'"):
        llm.native_quantization  # noqa: B018


@pytest.mark.parametrize(
    "text", ["token: [hunter2]", "direct: {api_key: hunter2é}", "token: hunter2\nname: []"]
)
def test_an_error_never_shows_a_secret(text):
    with pytest.raises(ConfigError) as caught:
        load(text)
    assert "hunter2" not in str(caught.value)


def test_secrets_stay_out_of_a_repr_and_a_saved_file_is_private():
    config = load("token: hunter2\ndirect: {api_key: hunter2}\nengines: {llm: {api_key: hunter2}}")
    assert "hunter2" not in repr(config)
    config.save("saved.yaml")
    assert load_config("saved.yaml").token == "hunter2"
    assert os.name == "nt" or Path("saved.yaml").stat().st_mode & 0o777 == 0o600


def test_the_enrolled_url_outranks_only_the_file(caplog):
    assert load("server: {url: 'https://enrolled.test/'}", enrolled=ENROLLED).server.url == ENROLLED.url
    assert caplog.text == ""
    assert load("server:\n  url: http://file.test", enrolled=ENROLLED).server.url == ENROLLED.url
    assert "server.url (config.yaml, line 2) is passed over for https://enrolled.test" in caplog.text
    caplog.clear()
    Path(".env").write_text("GPU_SERVER_URL=http://dotenv.test")
    assert load_config(enrolled=ENROLLED).server.url == "http://dotenv.test"
    assert load_config(enrolled=ENROLLED, server="http://flag.test").server.url == "http://flag.test"
    assert caplog.text == ""


def test_enrolment_gives_defaults():
    config = load("worker_id: null\ntoken: mine", enrolled=ENROLLED)
    assert (config.worker_id, config.token, config.storage.max_gb) == ("w-1", "mine", None)
    guest = Identity("w-2", "token", "https://enrolled.test", guest=True)
    config = load("storage: {max_gb: null}", enrolled=guest)
    assert (config.storage.max_gb, config.peer.enabled) == (50, False)
    assert load("storage: {max_gb: 500}", enrolled=guest).storage.max_gb == 500


def test_the_examples_load():
    configs = {file.stem: load_config(file) for file in (ROOT / "examples").glob("*.yaml")}
    assert configs["evenings"].country == "NO"
    assert configs["evenings"].load_control.hours == (time(23, 30), time(7))


def test_every_section_is_public():
    assert [name for name in gpupool.config.__all__ if name not in gpupool.__all__] == []
