"""From exact tokens to text, finish reasons, echoes and resumed answers."""

import pytest

from gpupool.protocol.events import Delta, Logprob
from gpupool.protocol.tasks import TokenPrompt
from tests.engines.scripted import CONTEXT, VOCABULARY, chat, resume, run
from tests.engines.tiny import BOS, EOS, byte_ids, ids, write_model

EMOJI = byte_ids("🫠".encode())


def test_a_stop_string_over_three_tokens_ends_the_answer_and_its_request(engine, runner):
    runner.script = ids("a<", "EN", "D>b")
    answer = run(engine, stop=("<END>",))
    assert (answer.texts, answer.tokens, answer.finish) == (["a", "", ""], runner.script, "stop")
    assert runner.live == {}


@pytest.mark.parametrize(("cap", "finish"), [(2, "length"), (3, "stop")])
def test_held_text_travels_with_the_last_token(engine, runner, cap, finish):
    runner.script = (*ids("a<", "EN"), EOS)
    answer = run(engine, stop=("<END>",), max_tokens=cap)
    assert answer.last.deltas == (Delta(0, (runner.script[cap - 1],), "<EN", finish=finish, cached=1),)


def test_a_stop_string_in_the_last_allowed_token_is_a_stop(engine, runner):
    runner.script = ids("a<", "EN", "D>b")
    assert run(engine, stop=("<END>",), max_tokens=3).finish == "stop"


def test_tokens_past_a_stop_string_in_the_same_step_are_dropped(engine, runner):
    runner.script, runner.tokens_per_step = ids("a", "b", "c", "d"), 4
    answer = run(engine, stop=("b",), logprobs=0)
    assert (answer.text, answer.tokens, len(answer.logprobs)) == ("a", ids("a", "b"), 2)


def test_a_stop_token_counts_but_gives_no_text_even_if_it_is_not_special(start, runner, tmp_path):
    runner.script = ids("a", "b")
    answer = run(start(write_model(tmp_path, generation={"eos_token_id": runner.script[1]})))
    assert (answer.text, answer.tokens, answer.finish) == ("a", runner.script, "stop")


def test_ignore_eos_runs_to_the_cap(engine, runner):
    runner.script = (EOS,)
    answer = run(engine, ignore_eos=True, max_tokens=3)
    assert (answer.text, answer.finish) == ("xx", "length")


def test_an_id_that_the_tokenizer_lacks_gives_no_text(engine, runner):
    runner.script = (VOCABULARY - 1,)
    answer = run(engine, (VOCABULARY - 1,), max_tokens=2, logprobs=1, echo=True)
    assert (answer.text, [entry.token for entry in answer.logprobs]) == ("x", [b"", b"", b"x"])


def test_partial_characters_are_held_back_but_scored_as_bytes(engine, runner):
    runner.script = EMOJI
    answer = run(engine, max_tokens=4, logprobs=1)
    assert answer.texts == ["", "", "", "🫠"]
    assert answer.logprobs[0] == Logprob(b"\xf0", -0.5, ((b"\xf0", -0.5),))


@pytest.mark.parametrize(("prompt", "text"), [("Hello", " world"), (chat("Hello"), "world")])
def test_a_completion_keeps_its_leading_space_and_a_reply_has_none(engine, runner, prompt, text):
    runner.script = ids("▁world")
    answer = run(engine, prompt, max_tokens=1, logprobs=0)
    assert (answer.text, answer.logprobs[0].token) == (text, text.encode())


def test_choices_are_numbered_by_prompt_and_draw_by_their_place_in_it(engine, runner):
    answer = run(engine, (5,), (6,), n=2, max_tokens=1)
    assert [(request.prompt, request.choice) for request in runner.requests] == [
        *(((5,), 0), ((5,), 1)),
        *(((6,), 0), ((6,), 1)),
    ]
    assert [(delta.choice, delta.finish) for delta in answer.deltas] == [(i, "length") for i in range(4)]


@pytest.mark.parametrize("prompt", ["Hello world", (BOS, *ids("▁Hello", "▁world"))])
@pytest.mark.parametrize("cap", [0, 2])
@pytest.mark.parametrize("logprobs", [None, 0])
def test_echo(engine, prompt, cap, logprobs):
    answer = run(engine, prompt, echo=True, max_tokens=cap, logprobs=logprobs)
    scored = () if logprobs is None else (Logprob(b"", None), Logprob(b"Hello", -1), Logprob(b" world", -2))
    assert answer.deltas[0] == Delta(0, text="Hello world", logprobs=scored)
    assert (answer.text, len(answer.tokens), answer.finish) == ("Hello world" + "x" * cap, cap, "length")


def test_echo_shows_the_special_tokens_that_a_prompt_holds(engine):
    answer = run(engine, "<s>a</s>", echo=True, max_tokens=0, logprobs=0)
    assert b"".join(entry.token for entry in answer.logprobs).decode() == answer.text == "<s>a</s>"


@pytest.mark.parametrize("prompt", ["Hello", chat("Hello")])
@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("ending", [ids("D>b"), (EOS,), EMOJI[:2]], ids=["string", "token", "cap"])
def test_an_answer_resumed_at_any_token_equals_the_undisturbed_one(engine, runner, prompt, echo, ending):
    runner.script = (*ids("▁Hello", "▁world"), *EMOJI, *ids("a<", "EN"), *ending)
    whole = run(engine, prompt, stop=("<END>", "Hello!"), max_tokens=10, logprobs=1, echo=echo)
    for cut in range(len(whole.tokens)):
        delivered = cut + echo if cut else 0
        rest = resume(engine, whole, cut, chat=not isinstance(prompt, str), logprobs=1, echo=echo)
        assert rest.deltas == whole.deltas[delivered:]

    asked = len(runner.requests)
    assert resume(engine, whole, len(whole.tokens), echo=echo).deltas == [Delta(0, finish=whole.finish)]
    assert len(runner.requests) == asked


def test_a_resumed_prompt_is_echoed_as_it_was_written(engine):
    prompt = TokenPrompt((BOS, *ids("▁Hello")), text=" Hello")
    assert run(engine, prompt, echo=True, max_tokens=0).text == " Hello"


def test_only_unfinished_choices_go_on(engine, runner):
    answer = run(engine, n=3, max_tokens=2, attempt=1, generated={0: (EOS,), 1: ids("a")})
    assert [(request.choice, request.generated) for request in runner.requests] == [(1, ids("a")), (2, ())]
    assert [(d.choice, d.finish) for d in answer.deltas if d.finish] == [
        (0, "stop"),
        (1, "length"),
        (2, "length"),
    ]


def test_an_answer_too_long_for_this_worker_is_refused_rather_than_cut(engine):
    answer = run(engine, (5, 6), attempt=1, generated={0: ids("a") * CONTEXT})
    assert answer.last.code == "context_length_exceeded"
