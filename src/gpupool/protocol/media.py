"""The tasks that generate no tokens, and their results. Another worker simply starts one again."""

from msgspec import Struct

from gpupool.modelspec.model_types import ModelType as ModelType
from gpupool.protocol.lanes import Lane
from gpupool.protocol.rings import BlockRange

MAX_IMAGE_PIXELS = 100_000_000  # unless the admin changes it
MAX_MEDIA_BYTES = 208 * 2**20  # of a task or a result, which travels as one message within a link's queue


class OneShot(Struct, frozen=True, omit_defaults=True, kw_only=True):
    id: str
    model: str
    cache_salt: str = ""
    lane: Lane = "live"
    attempt: int = 0
    alone: bool = False  # it was running when an engine crashed, so it must now be its engine's only task
    request_id: str = ""  # for the logs


class EmbedTask(OneShot, frozen=True, tag="embed"):
    texts: tuple[str, ...]
    dimensions: int | None = None
    truncate: bool = False


class Embeddings(Struct, frozen=True, tag="embeddings"):
    vectors: tuple[bytes, ...]  # little-endian float32
    tokens: int


class RerankTask(OneShot, frozen=True, tag="rerank"):
    query: str
    documents: tuple[str, ...]
    truncate: bool = False


class Relevance(Struct, frozen=True, tag="relevance"):
    scores: tuple[float, ...]  # from 0 to 1, in the documents' order
    tokens: int


class ImageTask(OneShot, frozen=True, tag="image"):
    prompt: str
    seed: int  # image `i` is drawn from `seed + i`
    negative_prompt: str | None = None
    width: int | None = None  # None, here and below: what suits the model
    height: int | None = None
    steps: int | None = None
    n: int = 1


class Images(Struct, frozen=True, tag="images"):
    pngs: tuple[bytes, ...]
    width: int
    height: int


class SpeechTask(OneShot, frozen=True, tag="speech"):
    audio: bytes  # a whole file, in any format
    language: str | None = None  # None: as heard
    translate: bool = False  # into English
    prompt: str | None = None
    temperature: float = 0.0


class Segment(Struct, frozen=True):
    start: float  # seconds from the start of the recording
    end: float
    text: str
    tokens: tuple[int, ...] = ()
    temperature: float = 0.0
    avg_logprob: float = 0.0
    compression_ratio: float = 0.0
    no_speech_prob: float = 0.0


class Transcript(Struct, frozen=True, tag="transcript"):
    language: str | None  # None: nobody spoke
    duration: float  # seconds
    segments: tuple[Segment, ...]
    language_name: str | None = None


class HiddenTask(OneShot, frozen=True, tag="hidden"):
    """One step of a session, which runs hidden states through a model's layers."""

    session: str
    position: int  # of the first row. The session is first cut back to it
    max_length: int
    states: bytes | None  # a serialised tensor, [rows, hidden size]. None closes the session
    layers: BlockRange | None = None  # only these, from one worker's first to one's last. None: all

    @property
    def rows(self) -> int:
        """By the tensor's header, in which the first dimension follows six bytes."""
        return int.from_bytes((self.states or b"")[6:10], "little")


class HiddenStates(Struct, frozen=True, tag="hidden_states"):
    states: bytes
    layers: int = 0  # in the model


MediaTask = EmbedTask | RerankTask | ImageTask | SpeechTask | HiddenTask
MediaResult = Embeddings | Relevance | Images | Transcript | HiddenStates
