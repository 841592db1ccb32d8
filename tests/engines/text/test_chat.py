"""Whatever a template forbids or skips, every text of a conversation reaches the prompt."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupool.engines.text.chat import ChatTemplate
from gpupool.protocol.events import TaskError
from gpupool.protocol.tasks import Message, ToolCall
from tests.engines.tiny import sentencepiece

TURN = "[{{ m.role }}]{{ m.content | trim }}"
CALLS = "{% for c in m.tool_calls %}<{{ c.function.name }} {{ c.function.arguments | tojson }}>{% endfor %}"
TURNS = {
    "plain": TURN,
    "tools": TURN + CALLS,
    "no system": "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + TURN,
    "skips other roles": "{% if m.role in ('user', 'assistant') %}" + TURN + "{% endif %}",
    "alternates": "{% if m.role != ('user', 'assistant')[loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}" + TURN,
    "calls hide content": "{% if m.tool_calls %}" + CALLS + "{% else %}" + TURN + "{% endif %}",
    "first call only": TURN + CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]"),
    "adds arguments to a string": TURN
    + "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}",
}


def template(turn):
    return ChatTemplate(sentencepiece("{% for m in messages %}" + turn + "{% endfor %}"))


TEMPLATES = {name: template(turn) for name, turn in TURNS.items()}
ROUND_TRIP = [
    Message("user", "Weather?"),
    Message("assistant", "", tool_calls=(ToolCall("c1", "weather", '{"city": "Oslo"}'),)),
    Message("tool", "Rain", tool_call_id="c1"),
]


@pytest.mark.parametrize("name", TURNS)
@given(st.lists(st.sampled_from(["system", "user", "assistant", "tool", "calls"]), min_size=1, max_size=7))
def test_no_text_is_dropped_or_doubled(name, roles):
    messages, texts = [], []
    for at, role in enumerate(roles):
        calls = ()
        if role == "calls":
            role = "assistant"
            calls = (ToolCall("a", f"f{at}_", f'{{"k": "v{at}_"}}'), ToolCall("b", f"g{at}_", f"broken{at}_"))
            texts += [f"f{at}_", f"v{at}_", f"g{at}_", f"broken{at}_"]
        messages.append(Message(role, f"text{at}_", tool_calls=calls))
        texts.append(f"text{at}_")
    prompt = TEMPLATES[name].render(messages)
    assert [text for text in texts if prompt.count(text) != 1] == []


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("plain", "[system]A\n\nC[user]B[user]D"),
        ("no system", "[user]A\n\nC\n\nB[user]D"),
        ("skips other roles", "[user]A\n\nC\n\nB[user]D"),
        ("alternates", "[user]A\n\nC\n\nB\n\nD"),
    ],
)
def test_a_conversation_is_changed_no_more_than_its_template_needs(name, prompt):
    messages = [Message("system", "A"), Message("user", "B"), Message("system", "C"), Message("user", "D")]
    assert TEMPLATES[name].render(messages) == prompt


def test_a_template_that_knows_tools_gets_them_in_its_own_form():
    assert (
        TEMPLATES["tools"].render(ROUND_TRIP)
        == '[user]Weather?[assistant]<weather {"city": "Oslo"}>[tool]Rain'
    )


def test_a_template_that_knows_no_tools_gets_them_as_text():
    assert TEMPLATES["plain"].render(ROUND_TRIP) == (
        '[user]Weather?[assistant]Tool call: weather({"city": "Oslo"})[user]Result of weather: Rain'
    )


def test_a_template_may_rewrite_a_text():
    thoughts = template("[{{ m.role }}]{{ m.content.split('</think>')[-1] }}")
    assert (
        thoughts.render([Message("user", "A"), Message("assistant", "hm</think>B")]) == "[user]A[assistant]B"
    )


def test_a_message_is_never_read_as_a_template():
    assert TEMPLATES["plain"].render([Message("user", "{{ 7 * 7 }}")]) == "[user]{{ 7 * 7 }}"


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        ("{{ raise_exception('never') }}", "refused these messages: never"),
        ("{% if m.content == 'A' %}{{ raise_exception('not A') }}{% endif %}" + TURN, "not A"),
        ("{{ m.content.__class__.__mro__ }}", "unsafe"),
        ("{{ m.role }}", "would leave out part"),
    ],
)
def test_a_templates_refusal_is_an_invalid_request(turn, cause):
    with pytest.raises(TaskError, match=cause) as caught:
        template(turn).render([Message("user", "A")])
    assert (caught.value.failure.code, caught.value.failure.param) == ("invalid_request", "messages")
