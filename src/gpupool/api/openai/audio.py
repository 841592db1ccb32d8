"""The routes of `/v1/audio`."""

import math
from uuid import uuid4

import msgspec
from fastapi import APIRouter, Request, Response
from starlette.datastructures import FormData

from gpupool.api.auth import CurrentCaller, with_user
from gpupool.api.body import uploaded
from gpupool.api.errors import json_response
from gpupool.api.oneshot import perform
from gpupool.api.openapi import form_body
from gpupool.api.service import Caller, TaskService
from gpupool.protocol.limits import Limits
from gpupool.protocol.media import Transcript
from gpupool.protocol.openai.decoding import invalid
from gpupool.protocol.speech import SpeechRequest, whole_text
from gpupool.protocol.subtitles import WRITERS

_HOW = "Send a multipart form with the recording as `file`."
_FORM = form_body(msgspec.json.schema_components([SpeechRequest])[1][SpeechRequest.__name__]["properties"])
_INERT = {"X-Content-Type-Options": "nosniff"}  # a browser must not take a transcript for a page


def audio_routes(service: TaskService, limits: Limits) -> APIRouter:
    router = APIRouter(prefix="/audio")

    async def hear(request: Request, caller: Caller, *, translate: bool) -> Response:
        async with uploaded(request, limits, "max_audio_bytes", _HOW) as (upload, form):
            asked = _fields(form)
            task = asked.to_task(await upload.read(), uuid4().hex, translate=translate)
        done = await perform(request, service, with_user(caller, asked.user), task, Transcript)
        heard, shape = done.result, asked.response_format
        if write := WRITERS.get(shape):
            kind = "text/vtt" if shape == "vtt" else "text/plain"
            return Response(write(heard.segments), headers=done.headers | _INERT, media_type=kind)
        body = {
            "text": whole_text(heard.segments),
            **(_details(heard, translate) if shape == "verbose_json" else {}),
            "usage": {"type": "duration", "seconds": math.ceil(heard.duration)},
            "gpupool": done.provenance,
        }
        return json_response(body, headers=done.headers)

    @router.post("/transcriptions", openapi_extra=_FORM)
    async def create_transcription(request: Request, caller: CurrentCaller) -> Response:
        return await hear(request, caller, translate=False)

    @router.post("/translations", openapi_extra=_FORM)
    async def create_translation(request: Request, caller: CurrentCaller) -> Response:
        """Into English."""
        return await hear(request, caller, translate=True)

    return router


def _fields(form: FormData) -> SpeechRequest:
    """A form has no null, so a blank field is an absent one."""
    given: dict[str, object] = {name: text for name, text in form.items() if isinstance(text, str) and text}
    name = "timestamp_granularities"
    given[name] = [each for each in form.getlist(name) + form.getlist(f"{name}[]") if each]
    for name, value in given.items():
        try:
            msgspec.convert({name: value}, SpeechRequest, strict=False)
        except msgspec.ValidationError as error:
            raise invalid(name, f"`{name}` is invalid: {str(error).partition(' - at ')[0]:.200}.") from None
    return msgspec.convert(given, SpeechRequest, strict=False)


def _details(heard: Transcript, translated: bool) -> dict[str, object]:
    segments = [
        {"id": index, "seek": round(segment.start * 100), **msgspec.structs.asdict(segment)}
        for index, segment in enumerate(heard.segments)
    ]
    return {
        "task": "translate" if translated else "transcribe",
        "language": "english" if translated else heard.language_name or "",
        "duration": heard.duration,
        "segments": segments,
    }
