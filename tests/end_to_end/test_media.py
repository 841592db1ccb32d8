"""Embeddings, reranking and images on a real pool: by route, job, batch and direct call."""

import base64
import io
import json
import os
import struct
import subprocess

import numpy as np
import openai
import pytest
from PIL import Image

from gpupool import Client, RefusedError
from tests.end_to_end.forking import forking
from tests.end_to_end.pool import pool
from tests.engines.image.tiny import drawn, stable_diffusion
from tests.manual.pages import examples, run
from tests.worker.direct.rig import OWNER_KEY, add_direct_worker

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["A cat sits on the mat.", "A kitten rests on a rug.", "Interest rates rose."]
QUERY = "What happened to the cost of loans?"


@pytest.fixture(scope="module")
def it(tmp_path_factory):
    folder, pipeline = tmp_path_factory.mktemp("media"), stable_diffusion()
    pipeline.save_pretrained(folder / "painter")
    engines = {
        "embedding": {"model_id": EMBEDDER},
        "image_gen": {"model_id": str(folder / "painter"), "alias": "painter", "default_steps": 2},
        "rerank": {"model_id": RERANKER},
    }
    modules = "gpupool.engines.embedding.engine", "gpupool.engines.image.engine"
    with forking(modules=modules) as engine, pool(folder, silence=60) as it:
        it.worker = add_direct_worker(it, settings={"engines": engines}, engine=engine, GPU_LLM_MODEL="")
        it.worker.wait_for(lambda: len(it.worker.view["loaded_models"]) == 3)
        it.pipeline = pipeline
        with Client(it.server.root, it.server.key) as it.client:
            yield it


@pytest.fixture(params=["server", "worker"])
def sdk(request, it):
    if request.param == "server":
        return it.server.sdk
    return openai.OpenAI(base_url=f"{it.worker.url}/v1", api_key=OWNER_KEY, http_client=it.worker.http)


def pixels(png):
    return Image.open(io.BytesIO(png)).tobytes()


def test_embeddings_put_like_texts_together(sdk):
    raw = sdk.embeddings.with_raw_response.create(model=EMBEDDER.upper(), input=TEXTS)
    reply = raw.parse()
    cat, kitten, rates = (np.array(each.embedding) for each in reply.data)
    assert (cat.shape, raw.headers["X-Gpupool-Route"]) == ((384,), "one")
    assert cat @ kitten > 0.5 > 0.2 > cat @ rates
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (24, 24)


def test_base64_on_the_wire_is_little_endian_float32(it):
    def ask(**more):
        body = {"model": EMBEDDER, "input": "a cat", "dimensions": 8, "user": None} | more
        return it.server.admin.post("/v1/embeddings", json=body).json()

    openai.types.CreateEmbeddingResponse.model_validate(plain := ask())
    packed = base64.b64decode(ask(encoding_format="base64")["data"][0]["embedding"], validate=True)
    assert list(struct.unpack("<8f", packed)) == plain["data"][0]["embedding"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input": [9906, 1917]}, "check_embedding_ctx_length=False"),
        ({"input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
        ({"input": []}, "at least one text"),
        ({"input": ["a"] * 2049}, "GPUPOOL_MAX_EMBEDDING_INPUTS"),
        ({"input": "word " * 255}, "257 tokens, and the model's window is 256"),
        ({"input": "a", "dimensions": 0}, "dimensions"),
        ({"input": "a", "model": RERANKER}, "rerank"),
    ],
)
def test_a_bad_request_for_embeddings_gets_a_400_with_its_cause(sdk, body, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        sdk.embeddings.create(**{"model": EMBEDDER} | body)


def test_reranking_puts_the_answer_first(sdk):
    body = {"model": RERANKER, "query": QUERY, "documents": [*TEXTS[:2], {"text": TEXTS[2]}], "top_n": 2}
    best, other = sdk.post("/rerank", body=body, cast_to=object)["results"]
    assert (best["index"], best["document"]) == (2, {"text": TEXTS[2]})
    assert 0 < other["relevance_score"] < best["relevance_score"] < 1
    bare = sdk.post("/rerank", body=body | {"return_documents": False}, cast_to=object)["results"][0]
    assert bare.keys() == {"index", "relevance_score"}


def test_pictures_equal_the_librarys(sdk, it):
    reply = sdk.images.generate(prompt="a cat", n=2, size="24x16", extra_body={"seed": 3})
    assert [pixels(base64.b64decode(each.b64_json)) for each in reply.data] == [
        drawn(it.pipeline, "a cat", seed, width=24, height=16, num_inference_steps=2) for seed in (3, 4)
    ]
    [linked] = sdk.images.generate(model="painter", prompt="a cat", response_format="url").data
    assert linked.url.startswith("data:image/png;base64,iVBOR")
    with pytest.raises(openai.BadRequestError, match="WIDTHxHEIGHT"):
        sdk.images.generate(prompt="a cat", size="large")


@pytest.mark.parametrize("direct", [False, True])
def test_each_type_of_job_finds_its_own_model(it, direct):
    client, before = it.client, len(it.client.jobs(limit=100))
    expected = [each.embedding for each in it.server.sdk.embeddings.create(model=EMBEDDER, input=TEXTS).data]
    np.testing.assert_allclose(client.embed(TEXTS, direct=direct).embeddings, expected, atol=1e-6)
    assert [each.index for each in client.rerank(QUERY, TEXTS, top_n=1, direct=direct).results] == [2]
    picture = client.generate_image("a cat", direct=direct)
    assert pixels(picture.image) == drawn(it.pipeline, "a cat", picture.seed, num_inference_steps=2)
    assert len(client.jobs(limit=100)) - before == (0 if direct else 3)


def test_a_job_for_a_model_of_another_type_is_refused_when_it_is_sent(it):
    with pytest.raises(RefusedError, match=r"type rerank.*needs embedding"):
        it.client.submit("embedding", {"texts": ["a"], "model": RERANKER})
    with pytest.raises(RefusedError, match="type llm"):
        it.client.chat("Hello")


def test_the_command_gives_its_prompt_to_any_type_of_job(it):
    done = it.command("job", "submit", "--type", "embedding", "a cat", "--wait")
    assert json.loads(done.stdout)["embeddings"] == it.client.embed("a cat").embeddings


def batch_of(it, folder, url, model, bodies):
    lines = [
        {"custom_id": name, "url": url, "body": {"model": model} | body} for name, body in bodies.items()
    ]
    (path := folder / "lines.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return it.client.batch_results(it.client.wait_batch(it.client.submit_batch(path).id).id)


def test_batches_rerank_and_draw_as_the_routes_would(it, tmp_path):
    body = {"query": QUERY, "documents": TEXTS, "top_n": 1}
    [line] = batch_of(it, tmp_path, "/v1/rerank", RERANKER, {"a": body})
    alone = it.server.admin.post("/v1/rerank", json=body | {"model": RERANKER}).json()
    assert line.response.body | {"id": alone["id"]} == alone
    [line] = batch_of(it, tmp_path, "/v1/images/generations", "painter", {"a": {"prompt": "a cat"}})
    [picture] = line.response.body["data"]
    expected = drawn(it.pipeline, "a cat", picture["seed"], num_inference_steps=2)
    assert pixels(base64.b64decode(picture["b64_json"])) == expected


def test_a_batch_of_embeddings_answers_each_line_as_the_route_would(it, tmp_path):
    bodies = {
        "plain": {"input": TEXTS},
        "packed": {"input": "a", "encoding_format": "base64"},
        "long": {"input": "word " * 255},
    }
    plain, packed, long = batch_of(it, tmp_path, "/v1/embeddings", EMBEDDER, bodies)
    assert len(openai.types.CreateEmbeddingResponse.model_validate(plain.response.body).data) == 3
    assert len(base64.b64decode(packed.response.body["data"][0]["embedding"])) == 4 * 384
    assert long.error.code == "context_length_exceeded"


def test_a_keys_models_and_budget_hold_for_these_tasks_too(it):
    key = it.client.create_key("small", models=[EMBEDDER], token_budget=20)
    sdk = it.server.sdk.with_options(api_key=key.key)
    with pytest.raises(openai.PermissionDeniedError):
        sdk.images.generate(model="painter", prompt="a cat")
    with pytest.raises(openai.NotFoundError):
        sdk.images.generate(prompt="a cat")
    sdk.embeddings.create(model=EMBEDDER, input=TEXTS)
    with pytest.raises(openai.RateLimitError, match="budget of 20 tokens"):
        sdk.embeddings.create(model=EMBEDDER, input="a")


def test_the_manuals_examples(it, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run(*examples("docs/embeddings.md", "python"), openai_client=it.server.sdk)
    assert capsys.readouterr().out.startswith("384 ")
    env = os.environ | {"GPUPOOL_URL": it.server.root, "GPUPOOL_API_KEY": it.server.key, "no_proxy": "*"}
    ranked = subprocess.check_output(examples("docs/embeddings.md", "sh")[1], shell=True, env=env)
    assert json.loads(ranked)["results"][0]["index"] == 1
    drawing = examples("docs/images.md", "python")[0].replace("1024x768", "32x24")
    run(drawing, openai_client=it.server.sdk)
    assert Image.open("fox.png").size == (32, 24)
