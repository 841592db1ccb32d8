"""Which worker the server sends a direct call to, and what its ticket allows."""

import base64
import time

import msgspec
import pytest

from gpupool.api.service import Caller
from gpupool.protocol.frames import Direct, ModelStatus, Status
from gpupool.protocol.tickets import NEAREST_PATH, TICKET_PREFIX, TICKET_SECONDS, Ticket
from gpupool.server.bus import Presence
from gpupool.server.direct import _offers
from tests.end_to_end.pool import MODEL, pool
from tests.worker.direct.rig import QUICK, add_direct_worker, bearer, chat, infer

TWO_MODELS = {"engines": {"llm": [{"model_id": MODEL}, {"model_id": "Org/Small", "alias": "small"}]}}
SPEECH = {"engines": {"llm": {"model_id": MODEL}, "whisper": {"model_id": "Org/Ears"}}}


@pytest.fixture(scope="module")
def it(tmp_path_factory):
    with pool(tmp_path_factory.mktemp("pool"), **QUICK) as it:
        it.oslo = add_direct_worker(it, "oslo", settings=TWO_MODELS, GPU_REGION="europe-west")
        it.tokyo = add_direct_worker(it, "tokyo", settings=SPEECH, GPU_REGION="asia-east")
        it.lima = add_direct_worker(it, "lima", guest=True, GPU_REGION="america-south")
        it.add_worker("not direct", env={"GPU_REGION": "europe-east"})
        yield it


def new_key(it, **limits):
    return it.server.admin.post("/api/v1/keys", json=limits).raise_for_status().json()


def nearest(it, key=None, headers=None, **query):
    headers = bearer(key["key"] if key else it.server.key) | (headers or {})
    return it.server.http.get(NEAREST_PATH, params={"job_type": "llm"} | query, headers=headers)


def claims(ticket):
    packed = ticket.removeprefix(TICKET_PREFIX).split(".")[0]
    return msgspec.msgpack.decode(base64.urlsafe_b64decode(packed), type=Ticket)


def test_a_ticket_works_on_its_worker_alone(it):
    key = new_key(it)
    found = nearest(it, key, region="asia-east").json()
    assert (found["worker_id"], found["direct_url"]) == (it.tokyo.id, it.tokyo.url)
    assert (claims(found["ticket"]).key_id, round(found["expires_in"])) == (key["id"], TICKET_SECONDS)
    assert infer(it.tokyo, chat(None, tokens=2), found["ticket"]).json()["result"]["response"] == "0 1 "
    elsewhere = infer(it.oslo, chat(), found["ticket"])
    assert elsewhere.status_code == 401
    assert "another worker" in elsewhere.json()["error"]["message"]
    assert nearest(it, {"key": found["ticket"]}).status_code == 401
    assert infer(it.tokyo, chat(), key["key"]).status_code == 401


def test_the_nearest_that_listens_serves_the_model_and_is_trusted(it):
    assert nearest(it, headers={"X-Gpupool-Region": "europe-east"}).json()["worker_id"] == it.oslo.id
    assert nearest(it, region="asia-east", model="SMALL").json()["worker_id"] == it.oslo.id
    assert nearest(it, region="america-south").json()["worker_id"] != it.lima.id
    assert (
        nearest(it, new_key(it, allow_guests=True), region="america-south").json()["worker_id"] == it.lima.id
    )


def test_whisper_1_stands_for_a_speech_model_here_too(it):
    assert nearest(it, job_type="whisper", model="whisper-1").json()["models"] == ["Org/Ears"]
    assert nearest(it, model="whisper-1").status_code == 404


def test_a_worker_that_does_not_lend_is_passed_over(it):
    assert it.tokyo.command("pause").returncode == 0
    it.tokyo.wait_for(lambda: it.tokyo.view["status"] == "paused")
    assert nearest(it, region="asia-east").json()["worker_id"] == it.oslo.id
    assert it.tokyo.command("resume").returncode == 0
    it.tokyo.wait_for(lambda: it.tokyo.view["status"] == "online")


def test_a_client_elsewhere_is_never_sent_to_its_own_loopback(it):
    reply = nearest(it, headers={"X-Forwarded-For": "unknown"})
    assert (reply.status_code, "Retry-After" in reply.headers) == (503, True)
    assert "direct.public_url" in reply.json()["error"]["message"]


def test_a_ticket_keeps_to_its_keys_models(it):
    key = new_key(it, models=["org/small"])
    assert nearest(it, key, model=MODEL).status_code == 403
    found = nearest(it, key, region="asia-east").json()
    assert (found["worker_id"], found["models"]) == (it.oslo.id, ["small"])
    ticket = found["ticket"]
    assert [infer(it.oslo, chat(name), ticket).status_code for name in (None, "Small", MODEL)] == [
        200,
        200,
        403,
    ]
    assert it.oslo.http.post("/v1/chat/completions", json=chat(), headers=bearer(ticket)).status_code == 403
    listed = it.oslo.http.get("/v1/models", headers=bearer(ticket)).json()["data"]
    assert [card["id"] for card in listed] == ["small", "Org/Small"]
    assert "Name a `model`" in infer(it.oslo, chat(None)).json()["error"]["message"]


@pytest.mark.parametrize("limit", ["requests_per_minute", "max_concurrent", "token_budget"])
def test_a_key_with_a_limit_that_no_worker_can_enforce_gets_no_ticket(it, limit):
    reply = nearest(it, new_key(it, **{limit: 1000}))
    assert reply.status_code == 403
    assert limit in reply.json()["error"]["message"]


def test_a_ticket_ends_with_its_key(it):
    end = time.time() + 100
    assert claims(nearest(it, new_key(it, expires_at=end)).json()["ticket"]).expires_at == end


@pytest.mark.parametrize(
    ("query", "status", "words"),
    [({"job_type": "poetry"}, 400, "They are: llm"), ({"model": "absent"}, 404, "absent")],
)
def test_a_wrong_question_is_refused(it, query, status, words):
    reply = nearest(it, **query)
    assert reply.status_code == status
    assert words in reply.json()["error"]["message"]


def test_a_worker_whose_url_is_unfit_is_passed_over():
    def worker(url):
        status = Status("w", "here", (ModelStatus(MODEL, None, "idle"),), direct=Direct(url, b"secret"))
        return Presence(url, "link", 0, status)

    workers = [worker(url) for url in ("javascript:void(0)", "http://a.test/\r\nX: y", "https://a.test")]
    assert [each.worker for each, *_ in _offers(workers, Caller("key"), None, "llm", True)] == [
        "https://a.test"
    ]


def test_a_direct_answer_equals_the_servers_and_shares_only_its_keys_cache(tmp_path, smol):
    with pool(tmp_path) as it:
        worker = add_direct_worker(it, model=smol)
        question = [{"role": "user", "content": "Which is larger, the sun or the moon? " * 8}]
        params = {"model": str(smol), "messages": question, "max_tokens": 8, "temperature": 0}
        mine, other = new_key(it), new_key(it)
        relayed = it.server.http.post("/v1/chat/completions", json=params, headers=bearer(mine["key"])).json()
        tickets = (nearest(it, key).json()["ticket"] for key in (other, mine))
        cold, warm = (infer(worker, params, ticket).json()["result"] for ticket in tickets)
        assert cold["response"] == warm["response"] == relayed["choices"][0]["message"]["content"]
        assert cold["usage"]["cached_tokens"] == 0 < warm["usage"]["cached_tokens"]

        overlong = infer(worker, params | {"messages": question * 200})
        assert (overlong.status_code, overlong.json()["error_code"]) == (200, "context_length_exceeded")
