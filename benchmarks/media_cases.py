"""The calls that `media.py` times: for each type of model, the same work in its library and on its route."""

import base64
import io
import random
import runpy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
from spoken import recording

from gpupool.errors import GpupoolError
from gpupool.hub import fetch_model


class Case(NamedTuple):
    name: str
    library: Callable[[], object]
    pool: Callable[[httpx2.Client], object]
    speedup: float | None = None  # that the pool should reach. None: it may be a little slower


Suite = Callable[[Path], tuple[str, list[Case]]]
"""Given a scratch folder, it loads a model into its library, and gives the model's name and the cases."""

_WORDS = "the a pool of machines answers every question about rivers cities music and weather".split()  # noqa: SIM905
_AT_ONCE = 32


def post(http: httpx2.Client, path: str, **request: Any) -> Any:
    reply = http.post(path, **request)
    if reply.is_error:
        raise GpupoolError(f"{path} answered {reply.status_code}: {reply.text}")
    return reply.json()


def _texts(count: int, words: int) -> list[str]:
    chance = random.Random(words)
    return [" ".join(chance.choices(_WORDS, k=words)) for _ in range(count)]


def _embedding(scratch: Path) -> tuple[str, list[Case]]:
    from sentence_transformers import SentenceTransformer

    model = "sentence-transformers/all-MiniLM-L6-v2"
    library = SentenceTransformer(str(fetch_model(model, kind="embedding")))
    clients, singles = ThreadPoolExecutor(_AT_ONCE), _texts(_AT_ONCE, 12)

    def ask(texts: str | list[str], http: httpx2.Client) -> Any:
        """In base64, as OpenAI's SDK asks."""
        return post(
            http, "/v1/embeddings", json={"model": model, "input": texts, "encoding_format": "base64"}
        )

    inputs = {"1 text of 12 words": _texts(1, 12), "32 texts of 200 words": _texts(32, 200)}
    return model, [
        *(Case(name, partial(library.encode, texts), partial(ask, texts)) for name, texts in inputs.items()),
        Case(
            f"{_AT_ONCE} requests at once, or in a loop",
            lambda: [library.encode(text) for text in singles],
            lambda http: list(clients.map(partial(ask, http=http), singles)),
            speedup=2,
        ),
    ]


def _rerank(scratch: Path) -> tuple[str, list[Case]]:
    from sentence_transformers import CrossEncoder

    model, [query] = "cross-encoder/ms-marco-MiniLM-L6-v2", _texts(1, 8)
    library = CrossEncoder(str(fetch_model(model, kind="rerank")))

    def case(count: int, words: int) -> Case:
        documents = _texts(count, words)
        return Case(
            f"{count} documents of {words} words",
            lambda: library.rank(query, documents),
            partial(post, path="/v1/rerank", json={"model": model, "query": query, "documents": documents}),
        )

    return model, [case(2, 12), case(32, 200)]


def _images(scratch: Path) -> tuple[str, list[Case]]:
    """On the tests' pipeline of random weights, whose steps are so quick that any overhead shows."""
    tiny = runpy.run_path(str(Path(__file__).parents[1] / "tests/engines/image/tiny.py"))
    library = tiny["stable_diffusion"]()
    library.save_pretrained(folder := scratch / "pipeline")

    def case(side: int, steps: int) -> Case:
        body = {"prompt": "a cat", "size": f"{side}x{side}", "steps": steps}
        return Case(
            f"{side} by {side} pixels, {steps} steps",
            lambda: library("a cat", width=side, height=side, num_inference_steps=steps),
            partial(post, path="/v1/images/generations", json=body),
        )

    return str(folder), [case(32, 2), case(64, 20)]


def _speech(scratch: Path) -> tuple[str, list[Case]]:
    """The library is handed decoded samples, and the pool the file."""
    import numpy as np
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    from gpupool.engines.speech.audio import RATE, read_sound

    model = "openai/whisper-tiny"
    folder = fetch_model(model, kind="whisper")
    processor: Any = WhisperProcessor.from_pretrained(folder)
    library: Any = WhisperForConditionalGeneration.from_pretrained(folder)

    def transcribe(sound: Any) -> object:
        whole = {"truncation": False, "padding": "longest"} if len(sound) > 30 * RATE else {}
        inputs = processor(
            sound, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole
        )
        return processor.batch_decode(library.generate(**inputs, language="en", return_timestamps=True))

    def case(seconds: int) -> Case:
        file = recording(seconds)[0]
        sound = np.concatenate(list(read_sound(io.BytesIO(file))))
        return Case(
            f"{len(sound) / RATE:.0f} s of speech",
            partial(transcribe, sound),
            partial(post, path="/v1/audio/transcriptions", files={"file": file}, data={"language": "en"}),
        )

    return model, [case(1), case(60)]


def _vision(scratch: Path) -> tuple[str, list[Case]]:
    """Both sides read each picture as one tile."""
    import torch
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    folder = fetch_model(model, kind="vision")
    processor: Any = AutoProcessor.from_pretrained(folder)
    library: Any = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    Image.radial_gradient("L").resize((512, 384)).convert("RGB").save(file := io.BytesIO(), "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"

    def case(pictures: int, tokens: int) -> Case:
        question = {"type": "text", "text": "Describe this."}

        def answer() -> object:
            turn = {"role": "user", "content": [*[{"type": "image"}] * pictures, question]}
            inputs = processor(
                text=processor.apply_chat_template([turn], add_generation_prompt=True),
                images=[Image.open(file) for _ in range(pictures)],
                size={"longest_edge": 512},
                return_tensors="pt",
            )
            length = {"min_new_tokens": tokens, "max_new_tokens": tokens}
            return processor.batch_decode(library.generate(**inputs, **length, do_sample=False))

        parts = [*[{"type": "image_url", "image_url": {"url": url}}] * pictures, question]
        body = {"model": model, "messages": [{"role": "user", "content": parts}], "max_tokens": tokens}
        return Case(
            f"{pictures} picture{'s' * (pictures > 1)}, {tokens} tokens out",
            answer,
            partial(post, path="/v1/chat/completions", json=body | {"temperature": 0, "ignore_eos": True}),
        )

    return model, [case(1, 4), case(2, 32)]


SUITES: dict[str, Suite] = {
    "embedding": _embedding,
    "rerank": _rerank,
    "image_gen": _images,
    "whisper": _speech,
    "vision": _vision,
}
