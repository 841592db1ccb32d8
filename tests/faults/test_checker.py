"""The checker, on histories that are made up: it passes a sound one, and names each kind of breach."""

from collections import Counter

import pytest
from msgspec.structs import replace

from tests.faults.checker import check, excuse, hits
from tests.faults.history import Answer, Census, Fault, History, Job, Model, Rebuff, Sighting, Stream
from tests.faults.schedule import DECK, Cast, schedule

ANSWER = Answer(list("abcd"), "abcd", "length", 4)
PART = Answer(list("ab"), "ab")
DONE = Sighting("completed", replace(ANSWER, tokens=[]), None, "noon", "w-1")
RUNNING = Sighting("running")


def kill(*names, start=101.0, end=102.0):
    return [Fault("worker", "kill", name, start, end, [name]) for name in names]


def stream(**changes):
    sound = {"question": 0, "model": "m", "replica": "r1", "began": 100.0, "heard": 101.0, "ended": 104.0}
    return Stream(**sound | {"ending": "done", "answer": ANSWER, "route": ["a"]} | changes)


def failed(ending="error", **changes):
    return stream(**{"ending": ending, "answer": PART} | changes)


def job(*sightings):
    return Job(question=0, id="job", accepted=100.0, ended=104.0, sightings=list(sightings))


def history(**changes):
    sound = {
        "seed": 0,
        "deadline": 15.0,
        "grace": 6.0,
        "models": {"m": Model(["a", "b"], 1)},
        "expected": [ANSWER],
    }
    return History(
        **sound | {"faults": kill("a"), "streams": [stream()], "jobs": [job(RUNNING, DONE)]} | changes
    )


def breaches(**changes):
    return [each.promise for each in check(history(**changes))]


def test_a_sound_history_passes():
    assert breaches(streams=[stream(), failed("left")], censuses=[Census(at=105.0)]) == []


@pytest.mark.parametrize("tokens", ["abXd", "abd", "abbcd", "abcdd", "bcd"])
@pytest.mark.parametrize("ending", ["done", "left"])
def test_a_wrong_missing_or_repeated_token_is_found(tokens, ending):
    for answer in (replace(ANSWER, tokens=list(tokens)), replace(ANSWER, text=tokens)):
        assert breaches(streams=[stream(answer=answer, ending=ending)]) == ["wrong token"]


@pytest.mark.parametrize(
    ("answer", "promise"),
    [
        (replace(PART, finish="stop", counted=2), "false stop"),
        (replace(PART, finish="length", counted=2), "false stop"),
        (replace(ANSWER, finish="stop"), "false stop"),
        (PART, "false stop"),
        (replace(ANSWER, counted=6), "wrong usage"),
    ],
)
def test_an_answer_must_end_as_the_undisturbed_one_did(answer, promise):
    assert breaches(streams=[stream(answer=answer)]) == [promise]


def fault(part, action="kill", target="r1", start=101.0, end=102.0):
    return [Fault(part, action, target, start, end)]


@pytest.mark.parametrize(
    ("seen", "faults", "why"),
    [
        (failed("broken"), fault("replica"), "its replica died"),
        (failed("broken"), fault("replica", target="r2"), None),
        (failed("broken"), fault("replica", "freeze"), None),
        (failed("broken"), fault("replica", start=98.0, end=99.0), None),
        (failed("broken"), fault("nats"), None),
        (failed("hung"), fault("nats"), None),
        (failed(), fault("nats"), "NATS was away"),
        (failed(), fault("nats link", "cut"), "NATS was away"),
        (failed(), fault("nats link", "cut", "r2"), None),
        (failed(), fault("nats", start=80.0, end=90.0), None),
        (failed(), fault("postgres"), None),
        (failed(ended=116.0), kill("a", "b", end=120.0), "no worker came by its deadline"),
        (failed(), kill("a", "b", end=120.0), None),
        (failed(ended=116.0, heard=110.0), kill("a", "b", end=120.0), None),
        (failed(ended=116.0), kill("a", end=120.0), None),
        (failed(ended=116.0), kill("a", end=120.0) + kill("b"), None),
        (failed("refused", status=503), kill("a", "b"), "its model's workers were away"),
        (failed("refused", status=500), kill("a", "b"), None),
        (failed("refused", status=503), kill("a"), None),
        (failed("refused", status=503), fault("postgres"), None),
    ],
)
def test_a_stream_may_fail_only_for_a_cause_that_the_promises_allow(seen, faults, why):
    assert excuse(history(faults=faults), seen) == why
    found = breaches(streams=[seen], faults=faults)
    assert any(promise.startswith("stream ") for promise in found) == (why is None)


@pytest.mark.parametrize(
    ("sightings", "promise"),
    [
        ([RUNNING], "job lost"),
        ([DONE, Sighting("missing")], "job lost"),
        ([DONE, replace(DONE, completed_at="later")], "two results"),
        ([DONE, RUNNING, DONE], "two results"),
        ([replace(DONE, answer=PART)], "wrong result"),
        ([Sighting("failed", error="timeout")], "job failed"),
        ([Sighting("failed", error="workers_vanished")], "job failed"),
    ],
)
def test_a_job_has_exactly_one_result_and_the_right_one(sightings, promise):
    assert breaches(jobs=[job(*sightings)]) == [promise]


def test_a_call_about_a_job_may_fail_only_with_503_while_the_database_is_away():
    away = kill("a") + fault("postgres")
    assert breaches(rebuffs=[Rebuff("r1", 101.0, 102.0, 503)], faults=away) == []
    assert breaches(rebuffs=[Rebuff("r1", 101.0, 102.0, 500)], faults=away) == ["job refused"]
    assert breaches(rebuffs=[Rebuff("r1", 101.0, 102.0, 503)]) == ["job refused"]


def test_whatever_remains_or_broke_down_is_a_breach():
    census = Census(at=1.0, pages={"a": 1}, tasks={"r1": 1}, processes={"a": 1}, jobs=["twin"])
    expected = ["breakdown", "page leak", "task leak", "process leak", "job doubled"]
    assert breaches(censuses=[census], breakdowns=["a exited"]) == expected


def test_half_the_faults_must_hit_running_work():
    faults = kill("a") + kill("b") + kill("a", start=103.0, end=103.5) + kill("a", start=110.0, end=111.0)
    assert hits(history(faults=faults)) == faults[:1]
    assert breaches(faults=faults) == breaches(faults=[]) == ["too gentle"]
    assert breaches(faults=faults[:2]) == []


def test_the_seed_fixes_the_schedule_and_each_bout_has_every_kind_of_fault():
    bouts = schedule(5, 8 * len(DECK), Cast())
    assert bouts == schedule(5, 8 * len(DECK), Cast()) != schedule(6, 8 * len(DECK), Cast())
    for rounds in bouts:
        assert Counter(blow[:2] for blows in rounds for blow in blows) >= Counter(DECK)
        assert all(len({blow.target for blow in blows}) == len(blows) for blows in rounds)
