"""Turns a JSON body into a typed request, or into an error that names the field at fault."""

import codecs
import re
from typing import TypeVar

import msgspec

from gpupool.protocol.events import TaskError
from gpupool.protocol.limits import Limits

T = TypeVar("T")

_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))
_SLICE = 2**16  # bytes split at a time, which bounds the memory of their pieces
_LAST_KEY = re.compile(rb'.*[{,]\s*+"([a-z_]{1,64})"\s*+:', re.DOTALL)

# msgspec tells where a fault is only in its messages.
_BYTE = re.compile(r"\(byte (\d+)\)$")
_PATH = re.compile(r" - at (?:`key` in )?`\$\.?([^`]*)`$")
_MISSING = re.compile(r"Object missing required field `(\w+)`")


def invalid(param: str | None, message: str) -> TaskError:
    return TaskError("invalid_request", message, param)


def decode(body: bytes, schema: type[T], limits: Limits) -> T:
    """Unknown keys are skipped. Every string in the result is valid Unicode, and every float is finite."""
    body = body.removeprefix(codecs.BOM_UTF8)
    _check_structure(body, limits)
    try:
        body.decode()  # msgspec would not say where the encoding is wrong
        return msgspec.json.decode(body, type=schema)
    except UnicodeDecodeError as error:
        raise _malformed(body, error.start, f"byte {error.start} is not UTF-8") from None
    except msgspec.ValidationError as error:
        raise _mistyped(str(error)) from None
    except msgspec.DecodeError as error:
        at = _BYTE.search(str(error))
        reason = str(error).removeprefix("JSON is malformed: ")
        raise _malformed(body, int(at[1]) if at else len(body), reason) from None


def _check_structure(body: bytes, limits: Limits) -> None:
    """Measures a body by its punctuation, so that one past a limit is never built."""
    marks = _punctuation(body, enough=2 * limits.max_json_values)
    brackets = marks.replace(b",", b"")
    too_deep = invalid(None, limits.excess("max_json_depth", "The nesting depth of the body"))
    if b"[" * (limits.max_json_depth + 1) in brackets:
        raise too_deep
    if marks.count(b",") + len(brackets) // 2 > limits.max_json_values:
        raise invalid(None, limits.excess("max_json_values", "The number of JSON values in the body"))
    for _ in range(limits.max_json_depth):  # each pass takes off the innermost level
        brackets = brackets.replace(b"[]", b"")
    if b"[]" in brackets or brackets.count(b"[") > limits.max_json_depth:
        raise too_deep


def _punctuation(body: bytes, enough: int) -> bytes:
    """The commas and brackets outside strings, all brackets made square. Stops once well past `enough`."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_SQUARE, _NOT_PUNCTUATION).replace(b'""', b"")
    outside = bytearray()
    quotes = 0
    for start in range(0, len(marks), _SLICE):
        pieces = marks[start : start + _SLICE].split(b'"')
        outside += b"".join(pieces[quotes % 2 :: 2])
        quotes += len(pieces) - 1
        if len(outside) > enough + _SLICE:
            break
    return bytes(outside)


def _malformed(body: bytes, offset: int, reason: str) -> TaskError:
    key = _LAST_KEY.match(body, endpos=offset)
    field = key[1].decode() if key else None
    near = f" near `{field}`" if field else ""
    advice = "Send a JSON object in UTF-8, with no NaN, Infinity or lone surrogate."
    return invalid(field, f"The body is not valid JSON{near}: {reason}. {advice}")


def _mistyped(message: str) -> TaskError:
    at = _PATH.search(message)
    reason, path = (message[: at.start()], at[1].removesuffix("[...]")) if at else (message, "")
    if missing := _MISSING.fullmatch(reason):
        path = f"{path}.{missing[1]}".removeprefix(".")
        return invalid(path, f"`{path}` is required.")
    subject = f"`{path}`" if path else "The body"
    return invalid(path or None, f"{subject} is invalid: {reason:.200}.")
