"""Checks a task against a model, and settles its prompt ids and settings."""

import dataclasses
import secrets
from collections.abc import Callable, Collection

from msgspec.structs import replace

from gpupool.engines.native.model import TextModel
from gpupool.protocol.events import Accepted, TaskError
from gpupool.protocol.tasks import ChatPrompt, GenerateTask, Prompt, TextPrompt, TokenPrompt

# Far above any real text's average. Without it, characters that a tokenizer drops could be read without end.
_MAX_CHARACTERS_PER_TOKEN = 32
_MAX_COUNTED_TOKENS = 2**20  # of a prompt that is only counted, whatever the window

# Gives the ids of a rendered chat and its pictures' files. Only a vision model has one.
See = Callable[[str, tuple[bytes, ...]], tuple[int, ...]]


def admit(task: GenerateTask, model: TextModel, see: See | None = None) -> Accepted:
    """Raises `TaskError` for whatever the runtime must never see."""
    asked = task.sampling
    if not task.prompts or task.n < 1:
        raise TaskError("invalid_request", "Ask for at least one answer to at least one prompt.", "prompt")
    _check_ids(asked.logit_bias, model, "logit_bias")
    reader = dataclasses.replace(model, context=_MAX_COUNTED_TOKENS) if task.count_only else model
    prompts = tuple(_prompt_ids(prompt, task, reader, see) for prompt in task.prompts)
    for choice, generated in task.generated.items():
        _check_ids(generated, model, "generated")
        if (length := len(prompts[choice // task.n]) + len(generated)) > model.context:
            raise _too_long(f"the prompt and the answer so far have {length}", model, "prompt")

    room = max(model.context - min(map(len, prompts)), 0)
    cap = (model.max_new_tokens or task.default_max_tokens) if asked.max_tokens is None else asked.max_tokens
    sampling = replace(
        asked,
        max_tokens=room if cap is None else min(cap, room),
        temperature=model.temperature if asked.temperature is None else asked.temperature,
        seed=secrets.randbits(63) if asked.seed is None else asked.seed,
    )
    return Accepted(prompts, sampling, model.fingerprint)


def _prompt_ids(prompt: Prompt, task: GenerateTask, model: TextModel, see: See | None) -> tuple[int, ...]:
    param = "messages" if isinstance(prompt, ChatPrompt) else "prompt"
    pictures = _pictures(prompt)
    if pictures and see is None:
        message = f"{model.name} reads only text. Send the messages without images, or ask a vision model."
        raise TaskError("invalid_request", message, "messages")
    if isinstance(prompt, TokenPrompt):
        ids = prompt.ids
    elif isinstance(prompt, TextPrompt):
        ids = (
            tuple(model.tokenizer.encode_document(_checked(prompt.text, model, param))) if prompt.text else ()
        )
    else:
        text = _checked(_render(prompt, task, model), model, param)
        ids = see(text, pictures) if see and pictures else tuple(model.tokenizer.encode(text))
    if not ids:
        raise TaskError("invalid_request", f"`{param}` is empty. Give at least one token.", param)
    if len(ids) > model.context:
        raise _too_long(f"the prompt has {len(ids)}", model, param)
    if task.sampling.max_tokens != 0 and len(ids) == model.context:
        raise _too_long(f"the prompt has {len(ids)}, which leaves none for the answer", model, param)
    _check_ids(ids, model, param)
    return ids


def _pictures(prompt: Prompt) -> tuple[bytes, ...]:
    if not isinstance(prompt, ChatPrompt):
        return prompt.pictures if isinstance(prompt, TokenPrompt) else ()
    if any(message.pictures and message.role == "system" for message in prompt.messages):
        raise TaskError(
            "invalid_request", "A system message holds an image. Move it to a user's.", "messages"
        )
    return tuple(picture.data for message in prompt.messages for picture in message.pictures)


def _checked(text: str, model: TextModel, param: str) -> str:
    if len(text) > (limit := _MAX_CHARACTERS_PER_TOKEN * model.context):
        raise _too_long(f"the prompt has {len(text)} characters, over the limit of {limit}", model, param)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        message = f"`{param}` holds half of a surrogate pair. Send whole characters."
        raise TaskError("invalid_request", message, param) from error
    # Up to twice the window, a prompt is cheap enough to count exactly, which tells its sender what to cut.
    if model.tokenizer.far_exceeds(text, 2 * model.context):
        raise _too_long(f"the prompt has more than {2 * model.context}", model, param)
    return text


def _render(prompt: ChatPrompt, task: GenerateTask, model: TextModel) -> str:
    if (template := model.tokenizer.template) is None:
        message = f"{model.name} has no chat template. Send it a plain prompt at /v1/completions."
        raise TaskError("invalid_request", message, "messages")
    if (count := len(prompt.messages)) > model.context:
        raise _too_long(f"the prompt has {count} messages", model, "messages")
    tools = task.callable_tools.offered if task.callable_tools else ()
    return template.render(prompt.messages, tools, task.thinking) if prompt.messages else ""


def _check_ids(ids: Collection[int], model: TextModel, param: str) -> None:
    for token in ids:
        if not 0 <= token < model.vocabulary:
            message = (
                f"`{param}` holds the token id {token}, but those of {model.name} "
                f"run from 0 to {model.vocabulary - 1}. Use this model's tokenizer."
            )
            raise TaskError("invalid_request", message, param)


def _too_long(size: str, model: TextModel, param: str) -> TaskError:
    message = f"This model's maximum context length is {model.context} tokens, but {size}. Shorten it."
    return TaskError("context_length_exceeded", message, param)
