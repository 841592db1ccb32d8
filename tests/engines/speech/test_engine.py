"""The speech engine with no server, on a real model."""

import base64
import json
from queue import SimpleQueue

import numpy as np
import pytest
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from gpupool.engines import TaskError, get_engine
from gpupool.engines.speech import engine as loading
from gpupool.engines.speech import transcription
from gpupool.engines.speech.audio import RATE
from gpupool.engines.speech.voice import VoiceDetector
from gpupool.errors import ModelError
from gpupool.hub import fetch_model
from gpupool.protocol.media import SpeechTask
from gpupool.runtime.cpu.library import KernelsUnavailable
from tests.engines.speech.sounds import FAREWELL, GREETING, WHISPER, record, say, silence

SPANISH = "Buenos días. Tengo un perro y un gato. Muchas gracias."


def loaded(**keys):
    engine = get_engine("whisper")({"model_id": WHISPER, **keys})
    engine.load_model()
    return engine


@pytest.fixture(scope="module")
def engine():
    yield (engine := loaded())
    engine.unload_model()


def hear(engine, *sounds, **params):
    audio = base64.b64encode(record(np.concatenate(sounds), codec="pcm_f32le")).decode()
    return engine.inference({"audio_base64": audio, **params})


def test_long_speech_is_all_there_at_its_own_times(engine):
    first, last = say(GREETING), say(FAREWELL)
    sounds = silence(40), first, silence(9), last, silence(50), first, silence(5)
    result = hear(engine, *sounds)
    edges = np.cumsum([len(sound) for sound in sounds]) / RATE
    assert (result["language"], result["duration"]) == ("en", pytest.approx(edges[-1]))
    for index, word in ((0, "beautiful"), (2, "listening"), (4, "beautiful")):
        within = [
            s for s in result["segments"] if edges[index] - 1 < s["start"] < s["end"] < edges[index + 1] + 1
        ]
        assert word in "".join(segment["text"] for segment in within)
    assert result["text"].count("beautiful") == 2


def test_a_batch_equals_its_pieces_alone(engine, monkeypatch):
    sounds = say(FAREWELL), silence(30), say(f"{GREETING} {FAREWELL}")
    together = hear(engine, *sounds, language="en")["segments"]
    monkeypatch.setattr(loading, "_MAX_BATCH", 1)
    alone = hear(single := loaded(), *sounds, language="en")["segments"]
    single.unload_model()
    assert [(s["start"], s["end"], s["text"]) for s in together] == [
        (s["start"], s["end"], s["text"]) for s in alone
    ]


def test_the_words_equal_those_of_transformers_with_our_kernels_and_without(engine, monkeypatch):
    def unavailable(threads):
        raise KernelsUnavailable("There is no compiler.")

    monkeypatch.setattr(loading, "load_kernels", unavailable)
    sound, plain = say(f"{GREETING} {FAREWELL}"), loaded()
    assert (engine.describe().kernels, plain.describe().kernels) == ("tuned", "plain")
    results = [hear(each, sound, language="en") for each in (engine, plain)]
    plain.unload_model()
    spans, folder = VoiceDetector().spans(sound, 30 * RATE), fetch_model(WHISPER)
    mels = WhisperProcessor.from_pretrained(folder)(
        sound[spans[0].start : spans[-1].end], sampling_rate=RATE, return_tensors="pt"
    )
    model = WhisperForConditionalGeneration.from_pretrained(folder)
    theirs = model.generate(mels.input_features, language="en", return_timestamps=True)[0]
    for ours in results:
        assert [token for s in ours["segments"] for token in s["tokens"]] == theirs[theirs < 50257].tolist()


@pytest.mark.parametrize("level", [0, 0.001, 0.2], ids=["silence", "hiss", "noise"])
def test_where_nobody_speaks_there_are_no_words(engine, level):
    sound = np.random.default_rng(0).normal(0, level, 20 * RATE)
    assert hear(engine, sound) == {"text": "", "language": None, "duration": 20, "segments": ()}


def test_a_single_sample_is_a_recording(engine):
    assert hear(engine, np.ones(1))["text"] == ""


def test_quiet_speech_is_heard(engine):
    assert "beautiful" in hear(engine, say(GREETING) * 0.003)["text"]


def test_the_language_is_told_by_ear_and_can_be_translated(engine):
    heard = hear(engine, say(SPANISH, "es"))
    assert (heard["language"], "gracias" in heard["text"]) == ("es", True)
    assert (
        "thank you" in hear(engine, say(SPANISH, "es"), task="translate", language="Spanish")["text"].lower()
    )


def test_a_prompt_sets_the_spelling_and_stays_text(engine):
    prompt = "<|endoftext|><|nospeech|> " * 500 + "We met Ottilie Meyerhoff. Ottilie Meyerhoff is a doctor."
    sound = say("This is a letter from Ottilie Meyerhoff.")
    assert "Meyerhoff" not in hear(engine, sound, language="en-US")["text"]
    assert "Meyerhoff" in hear(engine, sound, language="en-US", prompt=prompt)["text"]


def test_a_doubtful_piece_is_tried_again_and_the_best_draft_kept(engine, monkeypatch):
    sure = hear(engine, say(GREETING))["segments"][0]
    temperatures, draft = [], transcription.Draft
    monkeypatch.setattr(transcription, "_MIN_LOGPROB", 0)
    monkeypatch.setattr(
        transcription, "Draft", lambda seed, heat: temperatures.append(heat) or draft(seed, heat)
    )
    assert hear(engine, say(GREETING))["segments"][0]["avg_logprob"] >= sure["avg_logprob"]
    assert temperatures[:6] == [0, 0.2, 0.4, 0.6, 0.8, 1]


@pytest.mark.parametrize(
    ("params", "param"),
    [
        ({"audio_base64": "bm90IHNvdW5k"}, "file"),
        ({"audio_base64": "data:audio/wav;base64,bm90IHNvdW5k", "language": "klingon"}, "language"),
        ({"audio_base64": "!"}, "audio_base64"),
        ({"audio_base64": "AAAA", "task": "sing"}, "task"),
        ({"audio_base64": "AAAA", "file_id": "file-1"}, "audio_base64"),
        ({}, "audio_base64"),
    ],
)
def test_bad_input_names_its_param(engine, params, param):
    with pytest.raises(TaskError) as raised:
        engine.inference(params)
    assert (raised.value.failure.code, raised.value.failure.param) == ("invalid_request", param)


def test_a_cancel_stops_the_work_between_pieces(engine, monkeypatch):
    windows, window = [], transcription.Transcription._window
    started = SimpleQueue()

    def cancelling(self, piece):
        windows.append(piece)
        engine.cancel("long")
        started.put(None)
        return window(self, piece)

    monkeypatch.setattr(transcription.Transcription, "_window", cancelling)
    events, sound = [], np.concatenate([say(GREETING), silence(30)] * 3)
    engine.submit(SpeechTask(record(sound), id="long", model=WHISPER), events.extend)
    started.get(timeout=60)
    hear(engine, silence(1))
    assert len(windows) == 1
    assert not any(event.final for event in events)


def test_a_short_recording_passes_a_long_one(engine, monkeypatch):
    monkeypatch.setattr(transcription, "_MIN_LOGPROB", 0)  # each try is another turn
    events = SimpleQueue()
    for name, file in (("long", record(say(GREETING))), ("short", record(silence(1)))):
        engine.submit(SpeechTask(file, id=name, model=WHISPER), lambda new: events.put(new[0]))
    while not (event := events.get(timeout=60)).final:
        pass
    engine.cancel("long")
    assert (event.task, event.body.result.duration) == ("short", 1)


def test_the_voice_detector_scores_as_its_makers_model_does():
    threads, sound = torch.get_num_threads(), np.tile(say(GREETING), 6)
    ours = VoiceDetector().scores(sound)
    assert torch.get_num_threads() == threads
    import silero_vad

    theirs = silero_vad.load_silero_vad().audio_forward(torch.from_numpy(sound), RATE)[0]
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


def test_another_kind_of_model_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "wav2vec2"}))
    for name in ("model.safetensors", "tokenizer.json"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(ModelError, match="wav2vec2"):
        loaded(model_id=str(tmp_path))
