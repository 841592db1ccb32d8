"""The embedding and reranking engines on real models, beside sentence-transformers' own answers."""

import json
import shutil
import threading

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from gpupool.engines import TaskError, get_engine
from gpupool.errors import ModelError
from gpupool.hub import fetch_model
from gpupool.protocol.media import EmbedTask
from tests.engines.oneshot.events import Watched

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["The cat sat.", "", "你好 \U0001f600\0", "word " * 254, "http://127.0.0.1:9/a.png"]


def loaded(kind, model):
    engine = get_engine(kind)({"model_id": str(model)})
    engine.load_model()
    return engine


@pytest.fixture(scope="module")
def embedder():
    yield (engine := loaded("embedding", EMBEDDER))
    engine.unload_model()


@pytest.fixture(scope="module")
def reranker():
    yield (engine := loaded("rerank", RERANKER))
    engine.unload_model()


@pytest.fixture(scope="module")
def library():
    return SentenceTransformer(str(fetch_model(EMBEDDER, kind="embedding")), device="cpu")


def test_vectors_equal_the_librarys_in_order(embedder, library):
    result = embedder.inference({"texts": TEXTS})
    np.testing.assert_allclose(result["embeddings"], library.encode(TEXTS), atol=1e-5)
    assert result["usage"]["prompt_tokens"] == sum(map(len, library.tokenizer(TEXTS)["input_ids"]))


def test_a_model_keeps_its_own_pooling_and_prompt(tmp_path, library):
    folder = shutil.copytree(fetch_model(EMBEDDER, kind="embedding"), tmp_path / "model")
    pooling = {
        "word_embedding_dimension": 384,
        "pooling_mode_cls_token": True,
        "pooling_mode_mean_tokens": False,
    }
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    prompts = {"prompts": {"query": "find this "}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    engine = loaded("embedding", folder)
    result = engine.inference({"texts": "a cat"})
    engine.unload_model()
    first = library.encode("find this a cat", output_value="token_embeddings")[0]
    np.testing.assert_allclose(result["embeddings"][0], first / first.norm(), atol=1e-5)
    assert result["usage"]["prompt_tokens"] == 6


def test_fewer_dimensions_are_the_first_ones_at_unit_length(embedder, library):
    [vector] = embedder.inference({"texts": ["a cat"], "dimensions": 16})["embeddings"]
    expected = library.encode("a cat", truncate_dim=16, normalize_embeddings=True)
    np.testing.assert_allclose(vector, expected, atol=1e-5)
    with pytest.raises(TaskError, match=r"385.*only 384"):
        embedder.inference({"texts": ["a cat"], "dimensions": 385})


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("word " * 255, "257 tokens"),
        ("word " * 10**6, r"at least \d+ tokens"),
        ("word " * 254 + " " * 10**6 + "word", "over 16384 characters"),
    ],
    ids=["by one", "by far", "behind blanks"],
)
def test_text_past_the_window_is_refused_with_both_counts_unless_it_may_be_cut(
    embedder, library, text, count
):
    with pytest.raises(TaskError, match=f"Text 1 has {count}.*window is 256") as refusal:
        embedder.inference({"texts": ["fits", text]})
    assert refusal.value.failure.code == "context_length_exceeded"
    result = embedder.inference({"texts": [text], "truncate": True})
    np.testing.assert_allclose(result["embeddings"][0], library.encode("word " * 254), atol=1e-5)
    assert result["usage"]["prompt_tokens"] == 256


@pytest.fixture
def passes(embedder):
    """The rows of each forward pass. The first is held until `go` is set."""

    class Passes(list):
        began, go = threading.Event(), threading.Event()

    def note(module, args):
        seen.append(len(args[0]["input_ids"]))
        seen.began.set()
        assert seen.go.wait(60)

    seen = Passes()
    with embedder._running[0]._model.register_forward_pre_hook(note):
        yield seen


def test_requests_that_wait_together_share_one_pass_beside_one_that_is_refused(embedder, library, passes):
    Watched(embedder, EmbedTask, ("first",))
    assert passes.began.wait(60)
    texts = [f"text number {n}" for n in range(32)]
    tasks = [Watched(embedder, EmbedTask, (text,)) for text in texts[:16]]
    refused = Watched(embedder, EmbedTask, ("word " * 300,))
    tasks += [Watched(embedder, EmbedTask, (text,)) for text in texts[16:]]
    passes.go.set()
    vectors = [np.frombuffer(each.end().vectors[0], "<f4") for each in tasks]
    np.testing.assert_allclose(vectors, library.encode(texts), atol=1e-5)
    assert refused.end().code == "context_length_exceeded"
    assert passes == [1, 32]


def test_a_short_request_overtakes_a_long_one(embedder, passes, monkeypatch):
    monkeypatch.setattr(embedder._running[0], "_step_tokens", 16)
    long = Watched(embedder, EmbedTask, ("one two",) * 2048)
    assert passes.began.wait(60)
    short = Watched(embedder, EmbedTask, ("one two",))
    passes.go.set()
    assert len(short.end().vectors) == 1
    embedder.cancel(long.task.id)
    assert sum(passes) < 2048


def test_scores_are_the_sigmoid_of_the_models_logits_most_relevant_first(reranker):
    query, documents = "Where is Paris?", ["Bananas are yellow.", "Paris is in France.", "Paris has a tower."]
    model = CrossEncoder(str(fetch_model(RERANKER, kind="rerank")), device="cpu")
    logits = model.predict([(query, each) for each in documents], activation_fn=torch.nn.Identity())
    results = reranker.inference({"query": query, "documents": documents, "top_n": 2})["results"]
    assert [each["index"] for each in results] == [1, 2]
    scores = [each["relevance_score"] for each in results]
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits[1:])), atol=1e-5)


def test_a_pair_past_the_window_is_refused_unless_it_may_be_cut(reranker):
    params = {"query": "a word", "documents": ["fits", "word " * 508]}
    with pytest.raises(TaskError, match=r"document 1 have 513 tokens.*window is 512"):
        reranker.inference(params)
    assert reranker.inference(params | {"truncate": True})["usage"]["total_tokens"] == 6 + 512


def test_an_embedding_model_is_not_loaded_as_a_reranker():
    with pytest.raises(ModelError, match="gives no relevance score"):
        loaded("rerank", EMBEDDER)
