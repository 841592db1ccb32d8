"""Where settings come from, in what order, and what a wrong one says."""

import os
import socket
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpupool.config import ConfigError, LLMConfig, WorkerConfig, load_config
from tests.config.files import load

reusing_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def test_defaults():
    config = load_config()
    assert (config.name, config.region, config.log_level) == (socket.gethostname(), "asia-east", "info")
    assert (config.heartbeat_interval, config.poll_interval) == (30, 2)
    assert config.server.model_dump() == {"url": "http://localhost:8000", "timeout": 30, "verify_ssl": True}
    assert config.engines.llm == []


def test_each_source_outranks_the_next_key_by_key():
    def model(**flags):
        llm = load_config(**flags).engines.llm[0]
        assert llm.threads == 3
        return llm.model_id

    load("engines: {llm: {model_id: yaml, threads: 3}}")
    assert model() == "yaml"
    Path(".env").write_text("GPU_LLM_MODEL=dotenv")
    assert model() == "dotenv"
    os.environ["GPU_LLM_MODEL"] = "environment"
    assert model() == "environment"
    assert model(model="flag") == "flag"


@pytest.mark.parametrize(
    ("name", "text", "key", "value"),
    [
        ("GPU_WORKER_NAME", "007", "name", "007"),
        ("GPU_REGION", "my-attic", "region", "my-attic"),
        ("GPU_SERVER_URL", "http://你的服务器地址:8000", "server.url", "http://你的服务器地址:8000"),
        ("GPU_SERVER_TIMEOUT", "1.5", "server.timeout", 1.5),
        ("GPU_SERVER_VERIFY_SSL", "false", "server.verify_ssl", False),
        ("GPU_DEVICE_ID", "1", "gpu.device_id", 1),
        ("GPU_MAX_MEMORY_GB", "7.5", "gpu.max_memory_gb", 7.5),
        ("GPU_ENABLE_CPU_OFFLOAD", "False ", "gpu.enable_cpu_offload", False),
        ("GPU_MODELS_DIR", "~/models", "storage.models_dir", Path.home() / "models"),
        ("GPU_SUPPORTED_TYPES", " LLM, ", "supported_types", ["llm"]),
        ("GPU_HEARTBEAT_INTERVAL", "5", "heartbeat_interval", 5),
        ("GPU_POLL_INTERVAL", "0.5", "poll_interval", 0.5),
        ("GPU_LOG_LEVEL", "DEBUG", "log_level", "debug"),
        ("GPU_WORKER_ID", "0042", "worker_id", "0042"),
        ("GPU_WORKER_TOKEN", "abc", "token", "abc"),
        ("GPU_COUNTRY", "NO", "country", "NO"),
        ("GPU_CITY", "São Paulo", "city", "São Paulo"),
        ("GPU_TIMEZONE", "europe/oslo", "timezone", "Europe/Oslo"),
        ("GPU_DEVICE_ID", "2, 0", "gpu.device_id", [2, 0]),
        ("GPU_DEVICE_ID", "ALL", "gpu.device_id", "all"),
        ("GPU_DIRECT_ENABLED", "yes", "direct.enabled", True),
        ("GPU_DIRECT_HOST", "::1", "direct.host", "::1"),
        ("GPU_DIRECT_PORT", "0", "direct.port", 0),
        ("GPU_DIRECT_PUBLIC_URL", "https://lab.test/gpu", "direct.public_url", "https://lab.test/gpu"),
        ("GPU_DIRECT_API_KEY", "1e5", "direct.api_key", "1e5"),
        ("GPU_PEER_ENABLED", "0", "peer.enabled", False),
        ("GPU_PEER_HOST", "lab", "peer.host", "lab"),
        ("GPU_PEER_PORT", "9000", "peer.port", 9000),
        ("GPU_MAX_STORAGE_GB", "20", "storage.max_gb", 20),
        ("GPU_ACCEPTANCE_RATE", "0", "load_control.acceptance_rate", 0),
        ("GPU_MAX_CONCURRENT_JOBS", "2", "load_control.max_concurrent_jobs", 2),
        ("GPU_MAX_JOBS_PER_HOUR", "90", "load_control.max_jobs_per_hour", 90),
        ("GPU_COOLDOWN_SECONDS", "1.5", "load_control.cooldown_seconds", 1.5),
        ("GPU_WORKING_HOURS_START", "08", "load_control.working_hours_start", 8),
        ("GPU_WORKING_HOURS_END", "7:05", "load_control.working_hours_end", "07:05"),
        ("GPU_YIELD_TO", "Big Game.exe, blender,", "load_control.yield_to", ["Big Game.exe", "blender"]),
        ("GPU_YIELD_WHEN_BUSY", "on", "load_control.yield_when_busy", True),
    ],
)
def test_variables(name, text, key, value):
    os.environ[name] = text
    found = load_config()
    for part in key.split("."):
        found = getattr(found, part)
    assert found == value


def test_null_and_empty_mean_unset():
    os.environ.update(GPU_REGION="", GPU_MAX_MEMORY_GB="null")
    config = load(
        "name: null\nregion: oceania\nserver:\ngpu: {device_id: ~}\nengines: {llm: {context: null}}"
    )
    assert (config.name, config.region) == (socket.gethostname(), "oceania")
    assert (config.gpu.device_id, config.gpu.max_memory_gb) == (0, None)
    assert config.engines.llm[0].context == 32768


def test_text_stays_as_it_was_written():
    config = load("name: NO\nregion: 10:20\nengines: {llm: {revision: 0123456, alias: 1.10}}")
    llm = config.engines.llm[0]
    assert (config.name, config.region, llm.revision, llm.alias) == ("NO", "10:20", "0123456", "1.10")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_load_as_windows_saves_them(encoding):
    Path("config.yaml").write_bytes("name: 小显卡\r\ngpu:\r\n  device_id: 2\r\n".encode(encoding))
    Path(".env").write_bytes("GPU_REGION=Tromsø\r\nGPU_SERVER_VERIFY_SSL=false\r\n".encode(encoding))
    config = load_config()
    assert (config.name, config.gpu.device_id) == ("小显卡", 2)
    assert (config.region, config.server.verify_ssl) == ("Tromsø", False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("name: a\nregoin: b", ["regoin (config.yaml, line 2)", "did you mean region?"]),
        ("regoin:", ["regoin", "not a setting"]),
        ("gpu:\n  device_id: first", ["gpu.device_id (config.yaml, line 2)", "integer", "'first'"]),
        ("gpu:\n  max_memory_gb: nan", ["gpu.max_memory_gb", "finite"]),
        ("gpu:\n  max_memory_gb: 7,5", ["gpu.max_memory_gb", "'7,5'"]),
        ("gpu: 0", ["gpu (config.yaml, line 1)", "key: value"]),
        ("engines:\n  llm:\n    modelid: a", ["engines.llm.modelid (config.yaml, line 3)", "model_id?"]),
        (
            "engines:\n  llm:\n  - model_id: a\n  - model_id: b\n    threads: 0",
            ["threads (config.yaml, line 5)"],
        ),
        ("engines:\n  llm: org/model", ["engines.llm (config.yaml, line 2)", "key: value"]),
        ("engines:\n  llm: [{model_id: a}, {model_id: A}]", ["two entries", "alias"]),
        ("engines:\n  llm: [{model_id: a}, {threads: 1}]", ["needs a model_id"]),
        ("engines:\n  llm: {max_memory_gb: 99}", ["max_memory_gb", "under `gpu`"]),
        ("supported_types:\n- llm\n- lmm", ["supported_types (config.yaml, line 3)", "'llm'"]),
        ("name: a\ngpu:\n\tdevice_id: 0", ["config.yaml, line 3", "not valid YAML"]),
        ("name: a\nregion: b\nname: c", ["line 3", "name is set twice"]),
        ("name:a", ["space after each colon"]),
        ("gpu: &a [*a]", ["alias"]),
        ("gpu:\n  device_id: [0, -1]", ["gpu.device_id (config.yaml, line 2)", "or all"]),
        ("timezone: Europe/Olso", ["timezone (config.yaml, line 1)", "'Europe/Olso'", "Europe/Oslo"]),
        ("timezone: Tokyo", ["Asia/Tokyo"]),
        ("timezone: ../UTC", ["no time zone"]),
        ("load_control:\n  working_hours_end: 25", ["working_hours_end (config.yaml, line 2)", "'25'"]),
        ("load_control:\n  working_hours_end: 22.30", ["such as 22:30", "'22.30'"]),
        ("load_control:\n  working_hours_end: 7:60", ["'7:60'"]),
        ("load_control: {working_hours_start: 9, working_hours_end: '9:00'}", ["equals", "leave both unset"]),
        ("load_control:\n  acceptance_rate: 80", ["acceptance_rate (config.yaml, line 2)", "1"]),
        ("direct:\n  port: 70000", ["direct.port (config.yaml, line 2)", "65535"]),
        ("engines:\n  llm:\n    quantization: FP8", ["quantization (config.yaml, line 3)", "'fp8'", "vllm"]),
        ("engines:\n  llm: {quantization: squeezellm}", ["'squeezellm'", "int8, int4, awq, gptq"]),
        ("engines:\n  llm: {layers: '20:10'}", ["engines.llm.layers", "'20:10'"]),
        ("engines:\n  llm: {draft_tokens: many}", ["engines.llm.draft_tokens (", "auto"]),
        ("engines:\n  llm: {storage_ledger: here}", ["storage_ledger", "remove it"]),
        ("engines:\n  llm:\n    vllm: {max_num_seq: 1}", ["vllm.max_num_seq (config.yaml, line 3)", "seqs?"]),
        ("engines:\n  llm:\n    sglang: {extra_args: --a 'b}", ["sglang.extra_args", "quotation"]),
        ("engines:\n  whisper: {default_steps: 4}", ["engines.whisper.default_steps", "not a setting"]),
    ],
)
def test_a_wrong_file_gives_one_line_with_the_key_and_its_place(text, words):
    with pytest.raises(ConfigError) as caught:
        load(text)
    assert "\n" not in str(caught.value)
    assert [word for word in words if word not in str(caught.value)] == []


def test_a_wrong_variable_names_its_source():
    load("gpu: {device_id: 0}")
    Path(".env").write_text("GPU_DEVICE_ID=x")
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"gpu.device_id \(GPU_DEVICE_ID in .env\)"):
            load_config()
    os.environ["GPU_DEVICE_ID"] = "-1"
    with pytest.raises(ConfigError, match=r"gpu.device_id \(GPU_DEVICE_ID in the environment\)"):
        load_config()


@pytest.mark.parametrize("line", ["HF_TOKEN: secret", "set HF_TOKEN=secret", "$env:HF_TOKEN='secret'"])
def test_a_broken_dotenv_line_is_named_but_not_shown(line):
    Path(".env").write_text(f"# tokens\nA=1\n\n{line}\n")
    with pytest.raises(ConfigError, match=r"\.env, line 4") as caught:
        load_config()
    assert "secret" not in str(caught.value)


def test_unreadable_files():
    with pytest.raises(ConfigError, match=r"Cannot read missing\.yaml"):
        load_config("missing.yaml")
    for name in (".env", "config.yaml"):
        Path(name).write_bytes("# Tromsø\n".encode("cp1252"))
        with pytest.raises(ConfigError, match=f"{name} .* save it as UTF-8"):
            load_config()


def test_the_rest_of_dotenv_reaches_the_environment_without_replacing_it():
    os.environ["HF_ENDPOINT"] = "first"
    Path(".env").write_text("export HF_TOKEN='hf_x'\nHF_ENDPOINT=second\nGPU_MAX_HEAP_SIZE=100\n")
    load_config()
    assert [os.environ[name] for name in ("HF_TOKEN", "HF_ENDPOINT", "GPU_MAX_HEAP_SIZE")] == [
        "hf_x",
        "first",
        "100",
    ]


def test_from_env_reads_no_yaml():
    load("name: file")
    os.environ["GPU_REGION"] = "oceania"
    config = WorkerConfig.from_env()
    assert (config.name, config.region) == (socket.gethostname(), "oceania")


@pytest.mark.parametrize(("flag", "models"), [("c", ["c", "b"]), ("b", ["a", "b"])])
def test_the_model_flag_among_several_engines(flag, models):
    config = load("engines: {llm: [&a {model_id: a, threads: 2}, {<<: *a, model_id: b}]}", model=flag)
    assert [(llm.model_id, llm.threads) for llm in config.engines.llm] == [(model, 2) for model in models]


@pytest.mark.parametrize(
    ("written", "backend"), [("Transformers", "native"), ("LLM_vllm_async", "vllm"), ("AUTO", "auto")]
)
def test_backend_aliases(written, backend):
    assert LLMConfig.parse({"backend": written}).backend == backend


def test_an_engine_follows_the_machine_unless_it_says_otherwise():
    config = load("""
        gpu: {device_id: 1, max_memory_gb: 4, enable_cpu_offload: false}
        storage: {models_dir: models, max_gb: 9}
        engines: {llm: [{model_id: a}, {model_id: b, enable_cpu_offload: true, max_new_tokens: 2048}]}
    """)
    config.save("saved.yaml")
    for each in (config, load_config("saved.yaml")):
        a, b = (LLMConfig.parse(each.engine_keys(llm)) for llm in each.engines.llm)
        assert (a.device_id, a.max_memory_gb, a.models_dir) == (1, 4, Path("models"))
        assert a.max_storage_gb == 9
        assert (a.enable_cpu_offload, b.enable_cpu_offload) == (False, True)
        assert (a.max_new_tokens, b.max_new_tokens) == (None, 2048)


def test_a_change_to_one_config_leaves_the_defaults_alone():
    WorkerConfig().gpu.device_id = 3
    assert WorkerConfig().gpu.device_id == 0


@reusing_fixtures
@given(
    st.text(min_size=1).filter(str.strip) | st.sampled_from(["null", "~", "no", "1e3"]), st.floats(0.1, 1e20)
)
def test_a_saved_file_loads_as_it_was(name, memory):
    config = WorkerConfig.parse({"name": name, "gpu": {"max_memory_gb": memory}})
    config.save("saved.yaml")
    assert load_config("saved.yaml") == config


PIECES = ["gpu", "engines", "llm", "model_id", "name", ": ", ":", "\n", "  ", "- ", "&a ", "*a", "<<", "null"]
PIECES += ["[", "]", "{", "}", ",", "'", '"', "? ", "!!null ", "---", "=", "1", "\0", "${", "GPU_DEVICE_ID"]
PIECES += ["device_id", "load_control", "working_hours_end", "timezone", "server", "url", "²"]


@settings(reusing_fixtures, max_examples=400)
@given(st.sampled_from(["config.yaml", ".env"]), st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_text_loads_or_gives_one_line(name, text):
    Path(name).write_text(text)
    try:
        load_config(model="a")
        message = ""
    except ConfigError as error:
        message = str(error)
    Path(name).unlink()
    assert "\n" not in message
