"""What a client asks of a speech model, on a route or in a job, and what a job gives."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from gpupool.protocol.events import Accepted, Output
from gpupool.protocol.inline import read_file
from gpupool.protocol.limits import Limits
from gpupool.protocol.media import Segment, SpeechTask, Transcript
from gpupool.protocol.openai.decoding import invalid
from gpupool.protocol.openai.generation import check_limit, unsupported
from gpupool.protocol.orders import JobKind, ModelName, Order, read_params, result_of

# A server cannot decode sound, so a job's time goes by its size: six times its length at 24 kbit/s.
_SECONDS_PER_BYTE = 1 / 500
OPENAI_MODEL = "whisper-1"  # clients send it unasked


class _Hearing(Struct, frozen=True, kw_only=True):
    language: Annotated[str, Meta(max_length=64)] | None = None  # a code or an English name
    prompt: Annotated[str, Meta(max_length=32_000)] | None = None  # spellings, or the text that came before
    temperature: Annotated[float, Meta(ge=0, le=1)] | None = None

    def _task(self, audio: bytes, task_id: str, model: str, translate: bool) -> SpeechTask:
        return SpeechTask(
            audio, self.language, translate, self.prompt, self.temperature or 0.0, id=task_id, model=model
        )


class SpeechRequest(_Hearing, frozen=True, kw_only=True):
    """The fields that come with a recording."""

    model: ModelName | None = None  # the only speech model that there is
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: list[Literal["segment", "word"]] = []
    stream: bool = False
    user: str | None = None

    def to_task(self, audio: bytes, task_id: str, *, translate: bool) -> SpeechTask:
        if "word" in self.timestamp_granularities:
            raise unsupported("timestamp_granularities", "the times of single words")
        if self.stream:
            raise unsupported("stream", "streamed transcripts")
        if not audio:
            raise invalid("file", "`file` is empty. Send the whole recording.")
        model = "" if self.model == OPENAI_MODEL else self.model or ""
        return self._task(audio, task_id, model, translate)


class _SpeechParams(_Hearing, frozen=True, kw_only=True):
    model: ModelName
    audio_base64: str | None = None
    file_id: Annotated[str, Meta(min_length=1, max_length=128)] | None = None
    task: Literal["transcribe", "translate"] = "transcribe"


class SpeechResult(Struct, frozen=True):
    text: str
    language: str | None  # its code. None: nobody spoke
    duration: float  # seconds
    segments: tuple[Segment, ...]


def whole_text(segments: Sequence[Segment]) -> str:
    """Each segment brings the space before it, in the languages that have one."""
    return "".join(segment.text for segment in segments).strip()


def _order(params: Mapping[str, Any], task_id: str, limits: Limits) -> Order:
    asked = read_params(params, _SpeechParams, limits)
    if (asked.audio_base64 is None) == (asked.file_id is None):
        raise invalid("audio_base64", "Give the recording once: as `audio_base64`, or as a `file_id`.")
    audio = b"" if asked.audio_base64 is None else read_file(asked.audio_base64, "audio_base64")
    check_limit(limits, "max_audio_bytes", len(audio), "audio_base64", "The size of the recording in bytes")
    return Order(asked._task(audio, task_id, asked.model, asked.task == "translate"), file_id=asked.file_id)


def _result(order: Order, accepted: Accepted, outputs: Sequence[Output]) -> SpeechResult:
    heard = result_of(outputs, Transcript)
    return SpeechResult(whole_text(heard.segments), heard.language, heard.duration, heard.segments)


SPEECH_JOB = JobKind(_order, _result, _SECONDS_PER_BYTE)
