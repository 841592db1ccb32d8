"""What a task needs: its type of model, and room on a link for its media."""

from gpupool.protocol.media import EmbedTask, HiddenTask, ImageTask, ModelType, RerankTask, SpeechTask
from gpupool.protocol.openai.decoding import invalid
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


def serves(model: ModelType, needed: ModelType) -> bool:
    return model == needed or (model, needed) == ("vision", "llm")


def check_type(name: str, model: ModelType, needed: ModelType) -> None:
    if not serves(model, needed):
        raise invalid("model", f"{name} is a model of the type {model}, and this request needs {needed}.")


def media_bytes(task: Task) -> int:
    """About how large it is, where that can be enough to matter."""
    match task:
        case GenerateTask():
            return sum(len(picture) for prompt in task.prompts for picture in pictures_in(prompt))
        case SpeechTask():
            return len(task.audio)
        case HiddenTask():
            return len(task.states or b"")
        case EmbedTask():
            return sum(map(len, task.texts))
        case RerankTask():
            return sum(map(len, task.documents))
    return 0


def pictures_in(prompt: Prompt) -> tuple[bytes, ...]:
    if isinstance(prompt, ChatPrompt):
        return tuple(picture.data for message in prompt.messages for picture in message.pictures)
    return () if isinstance(prompt, TextPrompt) else prompt.pictures
