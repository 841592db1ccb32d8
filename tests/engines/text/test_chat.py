"""Whatever a template forbids or skips, every text of a conversation reaches the prompt."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupool.engines.text.chat import ChatTemplate
from gpupool.protocol.events import TaskError
from gpupool.protocol.tasks import Message, Picture, ToolCall
from tests.engines.text.replies import FAMILIES, WEATHER
from tests.engines.tiny import sentencepiece

TURN = "[{{ m.role }}]{{ m.content | trim }}"
CALLS = "{% for c in m.tool_calls %}<{{ c.function.name }} {{ c.function.arguments | tojson }}>{% endfor %}"
TURNS = {
    "plain": TURN,
    "tools": TURN + CALLS,
    "no system": "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + TURN,
    "one system": "{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}"
    + TURN,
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
        ("plain", "[system]A[user]B[system]C[user]D"),
        ("one system", "[system]A[user]B\n\nC\n\nD"),
        ("no system", "[user]A\n\nB\n\nC\n\nD"),
        ("skips other roles", "[user]A\n\nB\n\nC\n\nD"),
        ("alternates", "[user]A\n\nB\n\nC\n\nD"),
    ],
)
def test_a_conversation_is_changed_no_more_than_its_template_needs(name, prompt):
    messages = [Message("system", "A"), Message("user", "B"), Message("system", "C"), Message("user", "D")]
    assert TEMPLATES[name].render(messages) == prompt


@pytest.mark.parametrize("name", TURNS)
def test_a_late_system_message_leaves_the_earlier_prompt_as_it_was(name):
    earlier = [Message("system", "A"), *ROUND_TRIP, Message("assistant", "Wet")]
    prompt = TEMPLATES[name].render([*earlier, Message("user", "B"), Message("system", "C")], [WEATHER])
    assert prompt.startswith(TEMPLATES[name].render(earlier, [WEATHER]))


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


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"no tools"}))
def test_a_familys_own_template_describes_tools_and_writes_calls(family):
    prompt = ChatTemplate(sentencepiece(FAMILIES[family])).render(ROUND_TRIP, [WEATHER])
    assert prompt.startswith('[tools][{"type": "function", "function": {"name": "weather"')
    assert prompt.endswith("[tool]Rain[reply]")


@pytest.mark.parametrize("name", TURNS)
def test_where_a_template_ignores_tools_the_prompt_describes_them_and_shows_calls_as_asked_for(name):
    prompt = TEMPLATES[name].render([Message("system", "Be brief."), *ROUND_TRIP], [WEATHER])
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    for text in ("Be brief.", WEATHER.description, '"Zürich"', call, "weather returned: Rain"):
        assert prompt.count(text) == 1


def test_earlier_reasoning_reaches_the_template():
    messages = [Message("user", "A"), Message("assistant", "C", reasoning="B")]
    assert template("{{ m.reasoning_content }}{{ m.content }}").render(messages) == "ABC"


def test_pictures_keep_their_places_through_reshaping_for_a_template_that_takes_only_parts():
    parts = "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
    messages = [
        Message("system", "S"),
        Message("user", "ab", pictures=(Picture(b"1", 1), Picture(b"2", 2))),
        Message("tool", "c", pictures=(Picture(b"3", 0),)),
    ]
    only_users = template("{% if m.role == 'user' %}[user]" + parts + "{% endif %}")
    assert only_users.render(messages) == "[user]S\n\na<image>b<image>[user]Result of the tool: <image>c"
    assert only_users.render([Message("user", "a")]) == "[user]a"
