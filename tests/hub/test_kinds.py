"""The files of each kind of model, and a folder that the pool's server shares."""

import hashlib
import json
from urllib.parse import parse_qs, urlsplit

import pytest
from safetensors.torch import save
from torch import zeros

from gpupool.hub import Served, SharedFile, share_folder, span_digest, weights_id
from tests.hub.mock_hub import NAME, MockHub, refusal
from tests.hub.test_layers import assert_holds

WEIGHTS = save({"w": zeros(250)})
MODULES = [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}, {"path": "3_Normalize"}]
PIPELINE = {"_class_name": "P", "unet": ["a", "B"], "vae": ["a", "B"], "tokenizer": ["a", "B"]}
PIPELINE |= {"scheduler": ["a", "B"], "text_encoder": ["a", "B"], "safety_checker": [None, None]}
INDEX = {"weight_map": {"w": "diffusion_pytorch_model.fp16-1-of-1.safetensors"}}
WINDOW = {"sentence_bert_config.json": {"max_seq_length": 256}}
BASE = "model.safetensors tokenizer.json"
REPOSITORIES = {
    "embedding": (
        {"config.json": {"architectures": ["BertModel"]}, "modules.json": MODULES, **WINDOW},
        f"{BASE} config_sentence_transformers.json 1_Pooling/config.json"
        " 2_Dense/config.json 2_Dense/model.safetensors",
    ),
    "rerank": ({"config.json": {"architectures": ["BertForSequenceClassification"]}}, BASE),
    "whisper": (
        {"config.json": {"model_type": "whisper"}},
        f"{BASE} preprocessor_config.json normalizer.json",
    ),
    "vision": ({"config.json": {"vision_config": {}}}, f"{BASE} processor_config.json chat_template.json"),
    "llm": ({"config.json": {"model_type": "new", "architectures": ["NewLMHeadModel"]}}, BASE),
    "image_gen": (
        {"model_index.json": PIPELINE, "unet/diffusion_pytorch_model.safetensors.index.fp16.json": INDEX},
        "unet/config.json unet/diffusion_pytorch_model.fp16-1-of-1.safetensors vae/config.json"
        " vae/diffusion_pytorch_model.safetensors tokenizer/spiece.model text_encoder/model.safetensors"
        " scheduler/scheduler_config.json",
    ),
}
SPARE = (
    "README.md onnx/model.onnx onnx/config.json pytorch_model.bin 2_Dense/pytorch_model.bin v1.safetensors"
    " vae/diffusion_pytorch_model.fp16.safetensors safety_checker/model.safetensors unet/mine.py"
)


@pytest.mark.parametrize("kind", REPOSITORIES)
def test_each_kind_is_recognised_sized_and_given_just_its_files(hub, fetch, inspect, kind):
    described, others = REPOSITORIES[kind]
    hub.files = {name: WEIGHTS if "safet" in name else name.encode() for name in f"{others} {SPARE}".split()}
    hub.files |= {name: json.dumps(content).encode() for name, content in described.items()}
    outline = inspect(NAME)
    assert (outline.kind, bool(outline.whole_only)) == (kind, True)
    assert (outline.context == 256) == (kind == "embedding")
    assert outline.footprint().need() == 1000 * others.count(".safetensors")
    folder = fetch(NAME, kind=kind)
    held = {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}
    assert held == {*described, *others.split()} == {file.name for file in share_folder(folder, kind)}
    hub.stop()
    assert (fetch(NAME, kind=kind), inspect(NAME)) == (folder, outline)
    assert weights_id(folder)


def test_a_component_with_only_pickled_weights_needs_leave(hub, fetch):
    hub.files |= {"modules.json": json.dumps(MODULES).encode(), "2_Dense/pytorch_model.bin": b"p"}
    assert "only pickled weights" in refusal(fetch, kind="embedding")
    assert (fetch(NAME, kind="embedding", allow_pickle=True) / "2_Dense/pytorch_model.bin").exists()
    assert "no model_index.json" in refusal(fetch, kind="image_gen")


@pytest.fixture
def served(tiny_hub, tiny):
    files = share_folder(tiny)

    def answer(exchange):
        url = urlsplit(exchange.path)
        if exchange.headers["Authorization"] != "Bearer worker":
            return exchange.reply({}, 401)
        if url.path == "/shared/manifest":
            return exchange.reply([file._asdict() for file in files])
        name = next(file.name for file in files if file.sha256 in url.path)
        if url.path.endswith("/digest"):
            start, end = (int(parse_qs(url.query)[key][0]) for key in ("start", "end"))
            return exchange.reply(span_digest(tiny / name, start, end).encode())
        return tiny_hub.send(exchange, name, {})

    tiny_hub.answer = answer
    return Served.ask(f"{tiny_hub.url}/shared", {"Authorization": "Bearer worker"})


@pytest.mark.parametrize("layers", [None, range(1, 3)])
def test_a_servers_folder_is_fetched_checksummed(tiny_hub, fetch, served, tiny, layers):
    assert "401" in refusal(fetch, "/srv/my model", served=served._replace(headers={}), layers=layers)
    good = tiny_hub.files
    tiny_hub.files = {
        name: data[:3000] + bytes(len(data) - 3000) if name.endswith(".safetensors") else data
        for name, data in good.items()
    }
    assert "wrong checksum" in refusal(fetch, "/srv/my model", served=served, layers=layers)
    tiny_hub.files = good
    folder = fetch("/srv/my model", served=served, layers=layers)
    assert_holds(folder, tiny, layers or range(4))
    assert weights_id(folder) == weights_id(tiny)
    tiny_hub.stop()
    assert fetch("/srv/my model", served=served, layers=layers) == folder


def test_a_server_that_the_link_reaches_without_a_proxy_gives_its_files_so(fetch, served, monkeypatch):
    with MockHub() as proxy:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url)
        assert fetch("/srv/my model", served=served._replace(proxied=False)).is_dir()
        assert not proxy.requests
        assert "401" in refusal(fetch, "/srv/another", served=served)


@pytest.mark.parametrize("path", ["../..", "/abs", "a\\..", "C:"])
def test_a_listing_cannot_name_a_file_outside_the_models_folder(hub, fetch, path):
    hub.files |= {
        "modules.json": json.dumps([{"path": ""}, {"path": path}]).encode(),
        f"{path}/config.json": b"",
    }
    files = [
        SharedFile(name, len(data), hashlib.sha256(data).hexdigest()) for name, data in hub.files.items()
    ]
    hub.answer = lambda exchange: hub.send(
        exchange, next(f.name for f in files if f.sha256 in exchange.path), {}
    )
    assert "outside the model's folder" in refusal(fetch, served=Served(hub.url, files, {}), kind="embedding")
