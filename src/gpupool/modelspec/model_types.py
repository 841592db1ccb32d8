"""The types of model, which are also those of tasks, jobs and engines."""

from typing import Literal

ModelType = Literal["llm", "vision", "image_gen", "whisper", "embedding", "rerank"]
