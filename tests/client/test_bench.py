"""What `bench` asks of a server, and the figures that it draws from the replies."""

import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from gpupool.client import bench
from gpupool.client.address import Address, api_url
from gpupool.client.endpoint import Endpoint, EndpointError, Piece, Usage
from tests.client.mock_openai import TEMPLATE_TOKENS, MockOpenAI, chunk


@pytest.fixture
def server():
    with MockOpenAI() as server:
        yield server


def run(server, rounds=1):
    with Endpoint(Address(api_url(server.url))) as endpoint:
        return bench.run_workloads(endpoint, "first", rounds=rounds)


@pytest.mark.parametrize("per_word", [1, 5])
def test_the_requests_are_the_stated_workloads(server, per_word):
    together = threading.Barrier(16, timeout=60)

    def script(request):
        if request["max_tokens"] in (64, 32):
            together.wait()
        return server.obey(request, per_word=per_word)

    server.script = script
    assert run(server, rounds=3).notes == []
    asked = Counter(request["max_tokens"] for request in server.requests)
    assert (asked[128], asked[64], asked[32]) == (3, 48, 48)
    assert all(r["stream"] and r["ignore_eos"] and r["temperature"] == 0 for r in server.requests)
    prompts = [request["messages"][-1]["content"] for request in server.requests]
    assert len(set(prompts)) == len(prompts)
    sized = [r["messages"][0]["content"] for r in server.requests if r["max_tokens"] in (128, 64)]
    assert {TEMPLATE_TOKENS + len(prompt.split()) * per_word for prompt in sized} == {125}
    shared = Counter(r["messages"][0]["content"] for r in server.requests if len(r["messages"]) == 2)
    assert [(len(system.split()), count) for system, count in shared.items()] == [(500, 17)] * 3


def test_the_figures_on_a_scripted_clock(monkeypatch):
    """Every request starts at 0, sends its first token at 0.5 s, and then two tokens every 0.02 s."""
    clock = threading.local()
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=lambda: getattr(clock, "now", 0)))

    def chat(model, messages, max_tokens, **options):
        yield Piece()
        for token in range(0, max_tokens, 2):
            clock.now = 0.5 + token / 100
            yield Piece("two tokens")
        clock.now = 0.5 + (max_tokens - 1) / 100
        yield Piece(finish_reason="length", usage=Usage(125, max_tokens))
        clock.now = 0

    report = bench.run_workloads(SimpleNamespace(url="", chat=chat), "model")
    figures = {name: figure.median for name, figure in report.figures.items()}
    assert figures == pytest.approx(
        {"single": 100, "first_token": 500, "batch": 1024 / 1.13, "prefix": 16 / 0.81}
    )


def test_a_server_that_refuses_ignore_eos_is_measured_and_said_to_stop_early(server):
    def script(request):
        if "ignore_eos" in request:
            return {"error": {"message": "Unknown parameter: ignore_eos"}}, 400
        return server.obey(request, tokens=min(request["max_tokens"], 40))

    server.script = script
    assert run(server).notes == [
        f"{name}: the server does not honour ignore_eos, so answers averaged 40.0 tokens instead of {asked}"
        for name, asked in [("single", 128), ("batch", 64)]
    ]


def test_a_prompt_of_the_wrong_length_is_noted(server):
    server.script = lambda request: server.obey(request, per_word=200)
    assert run(server).notes == ["single and batch: prompts averaged 230 tokens instead of 125"]


def test_an_answer_in_one_piece_gives_no_speed(server):
    server.script = lambda request: [chunk("all of it", "length"), server.obey(request)[-1]]
    report = run(server)
    assert report.figures["single"].median is None
    assert "several pieces" in report.notes[0]


def test_tokens_are_never_guessed(server):
    server.script = lambda request: server.obey(request)[:-1]
    with pytest.raises(EndpointError, match="sent no `usage`"):
        run(server)


def test_a_round_with_a_broken_answer_never_counts(server):
    def script(request):
        first = next((r for r in server.requests if r["max_tokens"] == 64), None)
        return [chunk("w")] if request is first else server.obey(request)

    server.script = script
    assert "batch: the server broke off 1 round(s), which were run anew" in run(server).notes
    server.script = lambda request: [chunk("w")] if request["max_tokens"] == 64 else server.obey(request)
    with pytest.raises(EndpointError, match="broke off"):
        run(server)
