"""What every group of settings shares: nulls, environment names, and errors that name the key."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from gpupool.errors import GpupoolError

KeyPath = tuple[str | int, ...]


class ConfigError(GpupoolError, ValueError):
    """A setting is wrong, or a file of settings cannot be used."""


@dataclass(frozen=True)
class Env:
    """In a field's annotation, the environment variable that sets it."""

    name: str


class Mark(Enum):
    """In a field's annotation, what else is true of it."""

    SECRET = auto()  # its value is never shown


def _fit_for_a_header(key: str | None) -> str | None:
    if key and not (key.isascii() and key.isprintable()):
        raise ValueError("an HTTP header must carry it, so use only printable ASCII")
    return key


Secret = Annotated[str | None, AfterValidator(_fit_for_a_header), Field(repr=False), Mark.SECRET]
Port = Annotated[int, Field(ge=0, le=65535)]
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Folder = Annotated[Path, AfterValidator(Path.expanduser)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        str_strip_whitespace=True,
        str_min_length=1,
        validate_assignment=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, keys: Any) -> Any:
        if not isinstance(keys, Mapping):
            return keys
        return {key: value for key, value in keys.items() if value is not None or key not in cls.model_fields}

    @classmethod
    def parse(cls, keys: object, sources: Mapping[KeyPath, str] | None = None) -> Self:
        """Validate `keys`. A `ConfigError` names each wrong key and, from `sources`, where it was set."""
        try:
            return cls.model_validate(keys)
        except ValidationError as error:
            faults = (cls._describe(fault, sources or {}) for fault in error.errors())
            raise ConfigError("; ".join(faults)) from None

    @classmethod
    def variables(cls) -> Iterator[tuple[str, KeyPath]]:
        """Each environment variable, with the key that it sets."""
        for key, field in cls.model_fields.items():
            yield from ((mark.name, (key,)) for mark in field.metadata if isinstance(mark, Env))
            if section := cls._section_at(key):
                yield from ((name, (key, *path)) for name, path in section.variables())

    @classmethod
    def marked(cls, mark: Mark, keys: Sequence[str]) -> bool:
        """Whether the setting at these keys, or a section around it, has the mark."""
        if not keys or keys[0] not in cls.model_fields:
            return False
        section = cls._section_at(keys[0])
        return mark in cls.model_fields[keys[0]].metadata or bool(section and section.marked(mark, keys[1:]))

    def unused(self) -> list[str]:
        """The keys that this release ignores: none. Programs written for an earlier one may ask."""
        return []

    @classmethod
    def _section_at(cls, key: str) -> "type[Section] | None":
        annotation = cls.model_fields[key].annotation
        kinds = (annotation, *get_args(annotation))
        return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)

    @classmethod
    def _describe(cls, fault: ErrorDetails, sources: Mapping[KeyPath, str]) -> str:
        path = fault["loc"]
        keys = [part for part in path if isinstance(part, str)]
        # Where a list is one mapping in the file, or one variable, its source is recorded without the index.
        source = sources.get(path) or sources.get(tuple(keys))
        subject = (".".join(keys) or "the settings") + (f" ({source})" if source else "")
        if fault["type"] == "extra_forbidden":
            return f"{subject} is not a setting: {cls._suggest(keys)}"
        if fault["type"] == "value_error":
            return f"{subject}: {fault['ctx']['error']}"
        rule = fault["msg"].split(", unable to")[0].split(" ", 1)[1]
        if fault["type"] == "model_type":
            rule = "should hold `key: value` lines"
        if cls.marked(Mark.SECRET, keys):
            return f"{subject} {rule}"
        return f"{subject} {rule}, not {fault['input']!r:.60}"

    @classmethod
    def _suggest(cls, keys: list[str]) -> str:
        if len(keys) > 1 and (section := cls._section_at(keys[0])):
            return section._suggest(keys[1:])
        close = get_close_matches(keys[0].lower(), cls.model_fields, n=1, cutoff=0.75)
        return f"did you mean {close[0]}?" if close else f"the keys there are {', '.join(cls.model_fields)}"
