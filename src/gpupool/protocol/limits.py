"""How large a request may be. The admin changes each limit through a `GPUPOOL_` variable."""

from typing import Any, Self

from pydantic import Field, ModelWrapValidatorHandler, PositiveInt, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from gpupool.errors import GpupoolError
from gpupool.protocol.media import MAX_IMAGE_PIXELS


def variable(limit: str) -> str:
    """The environment variable that sets a field of `Limits`."""
    return f"GPUPOOL_{limit.upper()}"


class Limits(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="GPUPOOL_", env_ignore_empty=True, frozen=True)

    max_body_bytes: PositiveInt = 32 * 2**20
    max_json_depth: int = Field(default=64, ge=8, le=256)  # the decoder recurses once for each level
    max_json_values: PositiveInt = 2**20  # a decoded value can take twenty times the room of its JSON
    max_n: PositiveInt = 128
    max_choices: PositiveInt = 1024  # prompts times n
    max_stop_strings: PositiveInt = 64
    max_stop_length: PositiveInt = 1024  # characters
    max_logit_bias: PositiveInt = 1024  # entries
    max_top_logprobs: PositiveInt = 20
    max_embedding_inputs: PositiveInt = 2048  # texts to embed, or documents to rerank
    max_image_pixels: PositiveInt = MAX_IMAGE_PIXELS  # of a picture sent, or of all those asked for
    max_image_steps: PositiveInt = 200
    max_audio_bytes: PositiveInt = 200 * 2**20
    max_file_bytes: PositiveInt = 200 * 2**20
    max_batch_lines: PositiveInt = 50_000
    # What one key may have waiting or running, and stored.
    max_queued_jobs: PositiveInt = 10_000
    max_queued_job_bytes: PositiveInt = 2**30
    max_queued_lines: PositiveInt = 500_000
    max_stored_bytes: PositiveInt = 10 * 2**30

    @model_validator(mode="wrap")
    @classmethod
    def _name_the_variable(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        try:
            return validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            name = variable(str(fault["loc"][0]))
            raise GpupoolError(
                f"{name} is {fault['input']!r}. {fault['msg']}: correct or unset it."
            ) from None

    def excess(self, limit: str, subject: str) -> str:
        """What to tell a client whose `subject` is past the field named `limit`."""
        return (
            f"{subject} is over the limit of {getattr(self, limit)}. "
            f"Send less, or ask the admin to raise {variable(limit)}."
        )
