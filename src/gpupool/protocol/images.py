"""What a client asks of an image model, on a route or in a job, and what a job gives."""

import base64
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from gpupool.protocol.events import Accepted, Output
from gpupool.protocol.limits import Limits
from gpupool.protocol.media import Images, ImageTask
from gpupool.protocol.openai.decoding import invalid
from gpupool.protocol.openai.generation import Positive, check_limit, unsupported
from gpupool.protocol.orders import JobKind, ModelName, Order, read_params, result_of

_SIZE = re.compile(r"([1-9]\d{0,8}) *[x\u00d7] *([1-9]\d{0,8})", re.IGNORECASE)
_Word = Annotated[str, Meta(max_length=64)]


class _Drawing(Struct, frozen=True, kw_only=True):
    prompt: Annotated[str, Meta(min_length=1, max_length=32_000)]
    negative_prompt: Annotated[str, Meta(max_length=32_000)] | None = None
    steps: Positive | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None

    def _task(
        self, task_id: str, model: str, size: tuple[int | None, int | None], n: int, limits: Limits
    ) -> ImageTask:
        width, height = size
        check_limit(limits, "max_n", n, "n", "`n`")
        check_limit(limits, "max_image_steps", self.steps or 0, "steps", "`steps`")
        pixels = n * (width or height or 0) * (height or width or 0)
        check_limit(limits, "max_image_pixels", pixels, "size", "The number of pixels asked for")
        seed = secrets.randbits(32) if self.seed is None else self.seed
        negative = self.negative_prompt or None
        return ImageTask(self.prompt, seed, negative, width, height, self.steps, n, id=task_id, model=model)


class ImageRequest(_Drawing, frozen=True, kw_only=True):
    """Draw pictures from a prompt."""

    model: ModelName | None = None  # the only image model that there is
    n: Positive | None = None
    size: _Word | None = None  # WIDTHxHEIGHT, or auto
    response_format: Literal["b64_json", "url"] | None = None  # a URL is a data URI
    user: str | None = None

    # Read only to be refused: the picture would not be the one asked for.
    output_format: _Word | None = None
    background: _Word | None = None
    stream: bool | None = None

    refused: ClassVar[tuple[str, ...]] = ("output_format", "background", "stream")

    def to_task(self, task_id: str, limits: Limits) -> ImageTask:
        if self.output_format not in (None, "png"):
            raise unsupported("output_format", "pictures other than PNG")
        if self.background == "transparent":
            raise unsupported("background", "transparent pictures")
        if self.stream:
            raise unsupported("stream", "partial pictures")
        return self._task(task_id, self.model or "", self._size(), self.n or 1, limits)

    def _size(self) -> tuple[int | None, int | None]:
        if self.size in (None, "", "auto"):
            return None, None
        if match := _SIZE.fullmatch(self.size.strip()):
            return int(match[1]), int(match[2])
        raise invalid("size", f"`size` is {self.size!r}. Write WIDTHxHEIGHT, as in 1024x768, or auto.")


class _ImageParams(_Drawing, frozen=True, kw_only=True):
    model: ModelName
    width: Positive | None = None
    height: Positive | None = None


class ImageResult(Struct, frozen=True):
    image_base64: str
    width: int
    height: int
    seed: int
    format: Literal["png"]

    @property
    def image(self) -> bytes:
        """The file's bytes."""
        return base64.b64decode(self.image_base64)


def _order(params: Mapping[str, Any], task_id: str, limits: Limits) -> Order:
    asked = read_params(params, _ImageParams, limits)
    return Order(asked._task(task_id, asked.model, (asked.width, asked.height), 1, limits))


def _result(order: Order, accepted: Accepted, outputs: Sequence[Output]) -> ImageResult:
    assert isinstance(order.task, ImageTask)
    images = result_of(outputs, Images)
    encoded = base64.b64encode(images.pngs[0]).decode()
    return ImageResult(encoded, images.width, images.height, order.task.seed, "png")


IMAGE_JOB = JobKind(_order, _result)
