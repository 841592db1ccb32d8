"""What we send SGLang, read by its own parsers. It needs no card, only a Python that imports `sglang`."""

import json
import os
import subprocess

import pytest

from gpupool.config import LLMConfig
from gpupool.engines.servers.launch import Berth, Weights
from gpupool.engines.servers.sglang import SGLang
from tests.engines.scripted import chat, run
from tests.engines.servers.test_answers import SETTINGS, WEATHER
from tests.engines.servers.test_launch import SGLANG_KEYS

PYTHON = os.environ.get("GPUPOOL_TEST_SGLANG")
READ = """
import argparse, json, sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock
from transformers.utils import is_torchvision_available

class Absent:  # only its image code needs torchvision, which does not import beside every torch
    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] == "torchvision" else None
    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec)
    def exec_module(self, module):
        pass

if not is_torchvision_available():
    sys.meta_path.append(Absent())

from sglang.api.v1.api_types import GenerateRequest
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, TokenizeRequest
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger

lines, requests = json.load(sys.stdin)
for path, body in requests:
    if path == "/generate":
        GenerateRequest.from_json_value(body)
    elif body:
        form = TokenizeRequest if path == "/tokenize" else ChatCompletionRequest
        form(**body)
        assert body.keys() <= form.model_fields.keys(), body
ServerArgs.add_cli_args(parser := argparse.ArgumentParser(allow_abbrev=False))
parsed = [parser.parse_args(ConfigArgumentMerger(parser).merge_config_with_args(words)) for words in lines]
print(json.dumps([vars(each) for each in parsed], default=str))
"""


@pytest.mark.skipif(not PYTHON, reason="set GPUPOOL_TEST_SGLANG to a Python that imports sglang")
def test_sglang_accepts_our_flags_and_requests(attach, server, tmp_path):
    def words(quantization):
        keys = LLMConfig(
            backend="sglang", sglang=SGLANG_KEYS, trust_remote_code=True, quantization=quantization
        )
        launch = SGLang(keys).launch(Weights(tmp_path, "", 8192), Berth("name", 1, "secret", tmp_path))
        return launch.arguments[1:]

    engine = attach("sglang")
    settings = SETTINGS | {"stop": ("END",), "logit_bias": {5: 1.0}, "cache_salt": "salt", "thinking": False}
    run(engine, chat("Hello"), **settings)
    run(engine, chat("Hello"), **settings, tools=WEATHER, logprobs=1, schema='{"type":"array"}')
    assert server.bodies("/generate")
    assert server.bodies("/v1/chat/completions")

    given = json.dumps([list(map(words, ("int8", "gptq", "awq", "fp8"))), server.requests])
    done = subprocess.run([PYTHON, "-c", READ], input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    parsed = json.loads(done.stdout.splitlines()[-1])
    expected = {"api_key": "secret", "host": "127.0.0.1", "disable_radix_cache": True, "random_seed": 5}
    expected |= {key: value for key, value in SGLANG_KEYS.items() if type(value) in (int, float)}
    assert {key: parsed[0][key] for key in expected} == expected
