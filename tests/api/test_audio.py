"""The audio routes, over a scripted service."""

import openai
import pytest
from openai.types.audio import TranscriptionVerbose, TranslationVerbose

from gpupool.api import create_app
from gpupool.protocol.events import Output
from gpupool.protocol.limits import Limits
from gpupool.protocol.media import Segment, SpeechTask, Transcript

HEARD = Transcript(
    "de",
    3700.5,
    (Segment(0.5, 59.9996, " Guten Tag."), Segment(3661.25, 3662, " a --> <b>\n\n& c")),
    "german",
)
FILE = ("blob", b"sound")


@pytest.fixture
def app(service):
    service.script = (Output(()), Output((), last=True, result=HEARD))
    return create_app(service, Limits(max_audio_bytes=1000))


async def test_the_form_becomes_a_task(sdk, service):
    reply = await sdk.audio.transcriptions.create(
        file=FILE,
        model="Acme/Ears",
        language="de",
        prompt="Grüße",
        temperature=0.5,
        timestamp_granularities=["segment"],
    )
    assert (reply.text, reply.usage.seconds) == ("Guten Tag. a --> <b>\n\n& c", 3701)
    [task] = service.tasks
    assert (task.audio, task.model, task.language, task.prompt) == (b"sound", "Acme/Ears", "de", "Grüße")
    assert (task.temperature, task.translate) == (0.5, False)


async def test_openais_model_name_and_blank_fields_mean_the_default(http, service):
    blank = {"model": "whisper-1", "language": "", "temperature": "", "response_format": "", "other": "x"}
    reply = await http.post("/v1/audio/translations", files={"file": FILE}, data=blank)
    assert reply.headers["x-gpupool-route"] == "desk"
    assert service.tasks == [SpeechTask(b"sound", translate=True, id=service.tasks[0].id, model="")]


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("text", "Guten Tag. a --> <b>\n\n& c\n"),
        (
            "srt",
            "1\n00:00:00,500 --> 00:01:00,000\nGuten Tag.\n\n"
            "2\n01:01:01,250 --> 01:01:02,000\na \u2192 <b> & c\n\n",
        ),
        (
            "vtt",
            "WEBVTT\n\n00:00:00.500 --> 00:01:00.000\nGuten Tag.\n\n"
            "01:01:01.250 --> 01:01:02.000\na --&gt; &lt;b&gt; &amp; c\n\n",
        ),
    ],
)
async def test_plain_formats_keep_the_words_as_text(sdk, form, expected):
    assert await sdk.audio.transcriptions.create(file=FILE, model="m", response_format=form) == expected


@pytest.mark.parametrize(
    ("route", "schema", "language"),
    [("transcriptions", TranscriptionVerbose, "german"), ("translations", TranslationVerbose, "english")],
)
async def test_verbose_json_is_valid_for_the_sdk(http, route, schema, language):
    reply = await http.post(
        f"/v1/audio/{route}", files={"file": FILE}, data={"response_format": "verbose_json"}
    )
    body = schema.model_validate_json(reply.content)
    assert (body.language, body.duration) == (language, 3700.5)
    assert [(each.id, each.start) for each in body.segments] == [(0, 0.5), (1, 3661.25)]


@pytest.mark.parametrize(
    "wrong",
    [
        {"response_format": "docx"},
        {"temperature": "warm"},
        {"temperature": "nan"},
        {"temperature": 2},
        {"timestamp_granularities": ["word"]},
        {"stream": True},
        {"file": ("blob", b"")},
    ],
    ids=str,
)
async def test_a_wrong_field_is_named(sdk, service, wrong):
    with pytest.raises(openai.BadRequestError) as raised:
        await sdk.audio.transcriptions.create(**{"file": FILE, "model": "m"} | wrong)
    assert ([raised.value.param], service.tasks) == (list(wrong), [])


async def test_a_recording_past_the_limit_reaches_no_worker(http, service):
    reply = await http.post("/v1/audio/transcriptions", files={"file": ("blob", bytes(1001))})
    assert (reply.status_code, service.tasks) == (413, [])
    assert "GPUPOOL_MAX_AUDIO_BYTES" in reply.text
