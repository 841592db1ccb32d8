"""Which type of model a task needs."""

from gpupool.protocol.media import EmbedTask, HiddenTask, ImageTask, ModelType, RerankTask, SpeechTask
from gpupool.protocol.tasks import ChatPrompt, GenerateTask, Prompt, Task, TextPrompt

_ONE_SHOT: dict[type[Task], ModelType] = {
    EmbedTask: "embedding",
    RerankTask: "rerank",
    ImageTask: "image_gen",
    SpeechTask: "whisper",
    HiddenTask: "llm",
}


def needed_type(task: Task) -> ModelType:
    if isinstance(task, GenerateTask):
        return "vision" if any(map(pictures_in, task.prompts)) else "llm"
    return _ONE_SHOT[type(task)]


def pictures_in(prompt: Prompt) -> tuple[bytes, ...]:
    if isinstance(prompt, ChatPrompt):
        return tuple(picture.data for message in prompt.messages for picture in message.pictures)
    return () if isinstance(prompt, TextPrompt) else prompt.pictures
