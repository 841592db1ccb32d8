"""Real speech and vision models behind a real server: by route, by job, directly and by command."""

import base64
import signal
from itertools import islice

import httpx2
import numpy as np
import openai
import pytest

from tests.end_to_end.forking import forking
from tests.end_to_end.launch import Program
from tests.end_to_end.pool import pool
from tests.engines.speech.sounds import FAREWELL, GREETING, WHISPER, record, say, silence
from tests.engines.vision.drawings import SMOL_VLM, chat, encoded, sign
from tests.manual.pages import examples, run

BOTH = {
    "GPU_LLM_MODEL": "",
    "GPU_VISION_MODEL": SMOL_VLM,
    "GPU_WHISPER_MODEL": WHISPER,
    "GPU_DIRECT_ENABLED": "true",
    "GPU_DIRECT_PORT": "0",
}


@pytest.fixture(scope="module")
def it(tmp_path_factory):
    say(GREETING)
    with (
        forking(modules=["gpupool.engines.speech.engine", "gpupool.engines.vision.engine"]) as engine,
        pool(tmp_path_factory.mktemp("senses"), resume_wait=300, load_wait=300, silence=300) as it,
    ):
        it.engine = engine
        it.add_worker("first", engine=engine, env=BOTH).wait_for(
            lambda: len(it.workers[0].view["loaded_models"]) == 2
        )
        yield it


def job(it, kind, **params):
    done = it.server.admin.post("/api/v1/jobs/sync", json={"type": kind, "params": params}).json()
    assert done["status"] == "completed", done
    return done["result"]


def directly(it, kind, **params):
    nearest = it.server.admin.get("/api/v1/jobs/direct/nearest", params={"job_type": kind}).json()
    headers, body = {"Authorization": f"Bearer {nearest['ticket']}"}, {"type": kind, "params": params}
    reply = httpx2.post(
        f"{nearest['direct_url']}/inference", json=body, headers=headers, trust_env=False, timeout=300
    )
    assert reply.json()["success"], reply.text
    return reply.json()["result"]


def test_a_phones_recording_is_transcribed_past_thirty_seconds(it):
    sound = np.concatenate([say(GREETING), silence(35), say(FAREWELL)])
    file = "blob", record(sound, "ipod", "aac", 44_100, "stereo")
    heard = it.server.sdk.audio.transcriptions.create(
        file=file, model=WHISPER, response_format="verbose_json"
    )
    assert (heard.language, "beautiful" in heard.text) == ("english", True)
    assert "listening" in heard.segments[-1].text
    assert heard.segments[-1].start == pytest.approx(35 + len(say(GREETING)) / 16_000, abs=1)


def test_a_browsers_recording_is_translated(it):
    file = "blob", record(say("Buenos días. Muchas gracias.", "es"), "webm", "libopus", 48_000)
    assert "thank" in it.server.sdk.audio.translations.create(file=file, model="whisper-1").text.lower()


def test_the_manuals_examples(it, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "talk.m4a").write_bytes(record(say(FAREWELL), "ipod", "aac"))
    run(examples("docs/speech.md", "python")[0], openai_client=it.server.sdk)
    assert "listening" in capsys.readouterr().out
    sign("Total: 42").save("receipt.jpg")
    reply = run(examples("docs/vision.md", "python")[0], openai_client=it.server.sdk)["reply"]
    assert "42" in reply.choices[0].message.content


def test_corrupt_files_get_a_400(it):
    with pytest.raises(openai.BadRequestError, match="recording cannot be read"):
        it.server.sdk.audio.transcriptions.create(file=("a.mp3", b"no sound" * 99), model=WHISPER)
    with pytest.raises(openai.BadRequestError, match="Cannot read the picture"):
        it.server.sdk.chat.completions.create(model=SMOL_VLM, messages=chat(b"no picture"), stream=True)


@pytest.mark.parametrize(("way", "model"), [(job, None), (directly, "whisper-1")])
def test_speech_as_a_job_and_directly(it, way, model):
    result = way(it, "whisper", model=model, audio_base64=base64.b64encode(record(say(FAREWELL))).decode())
    assert (result["language"], "listening" in result["text"]) == ("en", True)


@pytest.mark.parametrize(
    ("way", "params", "word"),
    [(job, {"task": "ocr"}, "hello"), (directly, {"question": "What color is the background?"}, "yellow")],
)
def test_vision_as_a_job_and_directly(it, way, params, word):
    picture = encoded(sign("HELLO", "yellow"))
    result = way(it, "vision", image_base64=picture, temperature=0, max_tokens=12, **params)
    assert word in result["response"].lower()
    assert result["task"] == params.get("task", "image_qa")


def test_a_folder_is_transcribed_once_though_the_command_is_stopped(it, tmp_path):
    def count(route):
        return len(it.server.admin.get(route).json()["data"])

    (folder := tmp_path / "in" / "día 1").mkdir(parents=True)
    (folder / "talk.wav").write_bytes(record(np.concatenate([silence(2), say(FAREWELL)]), rate=48_000))
    (folder / "broken.mp3").write_bytes(b"no sound" * 99)
    words, out = ["transcribe", folder.parent, "--out", tmp_path / "out"], tmp_path / "out" / "día 1"
    jobs = count("/api/v1/jobs")
    it.workers[0].freeze()
    try:
        command = Program(tmp_path, words, {"GPUPOOL_URL": it.server.root, "GPUPOOL_API_KEY": it.server.key})
        command.wait_for(lambda: any(note.stat().st_size for note in out.glob(".*.job")))
        assert command.stop(signal.SIGINT) == 130
    finally:
        it.workers[0].thaw()

    second = it.command(*words)
    assert (second.returncode, second.stdout) == (1, f"{out / 'talk.srt'}\n")
    assert "broken.mp3: The recording cannot be read" in second.stderr
    number, times, text = (out / "talk.srt").read_text().splitlines()[:3]
    assert (number, times[:8] in ("00:00:01", "00:00:02"), "listening" in text) == ("1", True, True)
    (folder / "broken.mp3").unlink()
    assert it.command(*words).stderr == "0 transcribed, 1 already done.\n"
    assert (count("/api/v1/jobs"), count("/v1/files"), len(list(out.iterdir()))) == (jobs + 1, 0, 1)


def test_an_answer_about_two_pictures_outlives_a_kill_at_token_ten(it):
    def ask():
        return it.server.sdk.chat.completions.create(
            model=SMOL_VLM,
            messages=chat(sign("CAT"), sign("DOG"), "Which word is in each of the two images?"),
            temperature=0,
            max_tokens=30,
            logprobs=True,
            stream=True,
            extra_body={"ignore_eos": True},
        )

    def tokens(chunks):
        scores = (choice.logprobs for chunk in chunks for choice in chunk.choices if choice.logprobs)
        return [entry.token for each in scores for entry in each.content]

    undisturbed = tokens(ask())
    stream = ask()
    opening = list(islice(stream, 1 + 10))  # the role, and then ten tokens
    it.workers[0].kill()
    it.add_worker("heir", engine=it.engine, env={"GPU_LLM_MODEL": "", "GPU_VISION_MODEL": SMOL_VLM})
    rest = list(stream)
    assert (len(tokens(opening)), len(undisturbed)) == (10, 30)
    assert tokens(opening + rest) == undisturbed
    assert rest[-1].gpupool == {"route": ["heir"], "recoveries": 1}
    assert all(word in "".join(undisturbed).lower() for word in ("cat", "dog"))
