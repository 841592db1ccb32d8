"""The engines for embeddings and for reranking."""

from pathlib import Path
from typing import Any

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize
from transformers import AutoConfig

from gpupool.config import EmbeddingConfig, EngineConfig, RerankConfig
from gpupool.engines.embedding.encoder import Encoder, Input
from gpupool.engines.oneshot.engine import OneShotEngine
from gpupool.errors import ModelError
from gpupool.protocol.events import TaskError
from gpupool.protocol.media import Embeddings, EmbedTask, Relevance, RerankTask

_SCORING = ("ForSequenceClassification", "ForCausalLM")


class EmbeddingEngine(OneShotEngine[EmbeddingConfig]):
    job_type = "embedding"
    keys_type = EmbeddingConfig

    def _load(self, folder: Path, device: torch.device) -> "Embedder":
        return Embedder(SentenceTransformer(str(folder), **_options(self.keys, device, self._dtype(device))))


class RerankEngine(OneShotEngine[RerankConfig]):
    job_type = "rerank"
    keys_type = RerankConfig

    def _load(self, folder: Path, device: torch.device) -> "Reranker":
        model = CrossEncoder(str(folder), **_options(self.keys, device, self._dtype(device)))
        # To any other model the library adds a scoring layer of random weights.
        saved = AutoConfig.from_pretrained(folder, trust_remote_code=self.keys.trust_remote_code)
        trained = len(model) > 1 or any(name.endswith(_SCORING) for name in saved.architectures or ())
        if not trained or model.num_labels != 1:
            raise ModelError(
                f"{self.config['model_id']} gives no relevance score. "
                "Name a cross-encoder, such as BAAI/bge-reranker-v2-m3."
            )
        return Reranker(model)


class Embedder(Encoder[EmbedTask]):
    task_type = EmbedTask

    def __init__(self, model: SentenceTransformer) -> None:
        super().__init__(model)
        self._model = model
        self._dimensions = self._forward(["a"]).shape[1]
        self._normalises = any(isinstance(module, Normalize) for module in model)

    def _inputs(self, task: EmbedTask) -> list[Input]:
        if (task.dimensions or 0) > self._dimensions:
            message = f"`dimensions` is {task.dimensions}, and {task.model} has only {self._dimensions}."
            raise TaskError("invalid_request", message, "dimensions")
        return [(text,) for text in task.texts]

    def _check_length(self, task: EmbedTask, index: int, size: str) -> None:
        if not task.truncate:
            raise _too_long(f"Text {index} has {size}", self.context, "input")

    def _forward(self, inputs: list[Any]) -> torch.Tensor:
        return self._model.encode(
            inputs, batch_size=len(inputs), convert_to_tensor=True, show_progress_bar=False
        )

    def _result(self, task: EmbedTask, rows: torch.Tensor, tokens: int) -> Embeddings:
        if task.dimensions and task.dimensions < self._dimensions:
            rows = rows[:, : task.dimensions]
            if self._normalises:
                rows = torch.nn.functional.normalize(rows, dim=1)
        return Embeddings(tuple(row.tobytes() for row in rows.numpy().astype("<f4")), tokens)


class Reranker(Encoder[RerankTask]):
    task_type = RerankTask

    def __init__(self, model: CrossEncoder) -> None:
        super().__init__(model)
        self._model = model

    def _inputs(self, task: RerankTask) -> list[Input]:
        return [(task.query, document) for document in task.documents]

    def _check_length(self, task: RerankTask, index: int, size: str) -> None:
        if not task.truncate:
            raise _too_long(f"The query and document {index} have {size}", self.context, "documents")

    def _forward(self, inputs: list[Any]) -> torch.Tensor:
        return self._model.predict(
            inputs,
            batch_size=len(inputs),
            activation_fn=torch.sigmoid,
            convert_to_tensor=True,
            show_progress_bar=False,
        )

    def _result(self, task: RerankTask, rows: torch.Tensor, tokens: int) -> Relevance:
        return Relevance(tuple(rows.tolist()), tokens)


def _options(keys: EngineConfig, device: torch.device, dtype: torch.dtype | None) -> dict[str, Any]:
    return {
        "device": str(device),
        "local_files_only": True,
        "trust_remote_code": keys.trust_remote_code,
        "model_kwargs": {"dtype": dtype or "auto"},
    }


def _too_long(subject: str, window: int, param: str) -> TaskError:
    message = f"{subject}, and the model's window is {window} tokens. Send less, or set `truncate` to true."
    return TaskError("context_length_exceeded", message, param)
