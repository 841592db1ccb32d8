"""Checks a task against a model, and settles its prompt ids and settings."""

from collections.abc import Callable
from dataclasses import replace

from gpupool.engines.native.model import TextModel
from gpupool.engines.settling import check_ids, check_length, check_text, settle, too_long
from gpupool.protocol.events import Accepted, TaskError
from gpupool.protocol.task_types import pictures_in
from gpupool.protocol.tasks import ChatPrompt, GenerateTask, Prompt, TextPrompt, TokenPrompt

_MAX_COUNTED_TOKENS = 2**20  # of a prompt that is only counted, whatever the window

# Gives the ids of a rendered chat and its pictures' files. Only a vision model has one.
See = Callable[[str, tuple[bytes, ...]], tuple[int, ...]]


def admit(task: GenerateTask, model: TextModel, see: See | None = None) -> Accepted:
    """Raises `TaskError` for whatever the runtime must never see."""
    if not task.prompts or task.n < 1:
        raise TaskError("invalid_request", "Ask for at least one answer to at least one prompt.", "prompt")
    check_ids(task.sampling.logit_bias, model.vocabulary, model.name, "logit_bias")
    reader = replace(model, context=_MAX_COUNTED_TOKENS) if task.count_only else model
    prompts = tuple(_prompt_ids(prompt, task, reader, see) for prompt in task.prompts)
    for choice, generated in task.generated.items():
        check_ids(generated, model.vocabulary, model.name, "generated")
        if (length := len(prompts[choice // task.n]) + len(generated)) > model.context:
            raise too_long(f"the prompt and the answer so far have {length}", model.context, "prompt")
    room = max(model.context - min(map(len, prompts)), 0)
    return Accepted(prompts, settle(task, room, model.temperature, model.max_new_tokens), model.fingerprint)


def _prompt_ids(prompt: Prompt, task: GenerateTask, model: TextModel, see: See | None) -> tuple[int, ...]:
    param = "messages" if isinstance(prompt, ChatPrompt) else "prompt"
    pictures = pictures_in(prompt)
    if pictures and see is None:
        message = f"{model.name} reads only text. Send the messages without images, or ask a vision model."
        raise TaskError("invalid_request", message, "messages")
    if isinstance(prompt, TokenPrompt):
        ids = prompt.ids
    elif isinstance(prompt, TextPrompt):
        text = _checked(prompt.text, model, param)
        ids = tuple(model.tokenizer.encode_document(text)) if text else ()
    else:
        text = _checked(_render(prompt, task, model), model, param)
        ids = see(text, pictures) if see and pictures else tuple(model.tokenizer.encode(text))
    check_length(len(ids), model.context, param, answered=task.sampling.max_tokens != 0)
    check_ids(ids, model.vocabulary, model.name, param)
    return ids


def _checked(text: str, model: TextModel, param: str) -> str:
    check_text(text, model.context, param)
    # Up to twice the window, a prompt is cheap enough to count exactly, which tells its sender what to cut.
    if model.tokenizer.far_exceeds(text, 2 * model.context):
        raise too_long(f"the prompt has more than {2 * model.context}", model.context, param)
    return text


def _render(prompt: ChatPrompt, task: GenerateTask, model: TextModel) -> str:
    if (template := model.tokenizer.template) is None:
        refusal = f"{model.name} has no chat template. Send it a plain prompt at /v1/completions."
        raise TaskError("invalid_request", refusal, "messages")
    tools = task.callable_tools.offered if task.callable_tools else ()
    for count, name in ((len(prompt.messages), "messages"), (len(tools), "tools")):
        if count > model.context:
            raise too_long(f"the prompt has {count} {name}", model.context, "messages")
    # Few templates would show it.
    if any(message.pictures and message.role == "system" for message in prompt.messages):
        refusal = "A system message holds an image. Move the image to a user's message."
        raise TaskError("invalid_request", refusal, "messages")
    return template.render(prompt.messages, tools, task.thinking, task.prefill) if prompt.messages else ""
