"""What every language-model engine settles before it accepts a task."""

import secrets
from collections.abc import Collection

from msgspec.structs import replace

from gpupool.protocol.events import TaskError
from gpupool.protocol.tasks import GenerateTask, Sampling

# Far above any real text's average. Without it, characters that a tokenizer drops could be read without end.
MAX_CHARACTERS_PER_TOKEN = 32


def settle(task: GenerateTask, room: int, temperature: float, max_new_tokens: int | None) -> Sampling:
    """The task's settings with no None left. `room` is the most tokens that an answer could have."""
    asked = task.sampling
    cap = (max_new_tokens or task.default_max_tokens) if asked.max_tokens is None else asked.max_tokens
    return replace(
        asked,
        max_tokens=room if cap is None else min(cap, room),
        temperature=temperature if asked.temperature is None else asked.temperature,
        seed=secrets.randbits(63) if asked.seed is None else asked.seed,
    )


def check_length(length: int, context: int, param: str, *, answered: bool) -> None:
    if not length:
        raise TaskError("invalid_request", f"`{param}` is empty. Give at least one token.", param)
    if length > context:
        raise too_long(f"the prompt has {length}", context, param)
    if answered and length == context:
        raise too_long(f"the prompt has {length}, which leaves none for the answer", context, param)


def check_ids(ids: Collection[int], vocabulary: int, model: str, param: str) -> None:
    for token in ids:
        if not 0 <= token < vocabulary:
            message = (
                f"`{param}` holds the token id {token}, but those of {model} "
                f"run from 0 to {vocabulary - 1}. Use this model's tokenizer."
            )
            raise TaskError("invalid_request", message, param)


def check_text(text: str, context: int, param: str) -> None:
    if len(text) > (limit := MAX_CHARACTERS_PER_TOKEN * context):
        raise too_long(f"the prompt has {len(text)} characters, over the limit of {limit}", context, param)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        message = f"`{param}` holds half of a surrogate pair. Send whole characters."
        raise TaskError("invalid_request", message, param) from error


def too_long(size: str, context: int, param: str) -> TaskError:
    message = f"This model's maximum context length is {context} tokens, but {size}. Shorten it."
    return TaskError("context_length_exceeded", message, param)
