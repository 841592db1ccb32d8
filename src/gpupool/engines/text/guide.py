"""Follows one answer's tokens, and tells the sampler which may come next."""

import re
import threading
from collections.abc import Collection, Sequence

import msgspec
import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from gpupool.engines.text.calls import Call
from gpupool.engines.text.grammar import answer_rule, arguments_grammar, callable_tools, reply_grammar
from gpupool.engines.text.matchers import GrammarError, Matchers
from gpupool.engines.text.reply import ReplyForm
from gpupool.protocol.events import TaskError

# Where a call's arguments begin, in every dialect.
_CALL_HEAD = re.compile(
    rb'"name"\s*:\s*"([^"]+)"\s*,\s*"(?:arguments|parameters)"\s*:'
    rb"|<function=([^>]+)>"
    rb"|\[TOOL_CALLS\]([^\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\]"
)
_LONGEST_HEAD = 640  # bytes


class Rules:
    """A reply's grammars. Raises `TaskError` for a schema that cannot be enforced."""

    def __init__(self, form: ReplyForm, matchers: Matchers) -> None:
        self.matchers = matchers
        self.reply = reply_grammar(form) if form.bound else None
        self._strict: dict[str, LLMatcher] = {}  # by tool, where the reply is otherwise free
        if self.reply is None:
            for tool in callable_tools(form):
                if tool.strict:
                    self._strict[tool.name] = self._start(arguments_grammar(tool), tool.name)
            return
        try:
            matchers.start(self.reply)
        except GrammarError as error:
            self._blame(form)
            raise _unenforceable("the tools together", error, "tools") from error

    @property
    def bind(self) -> bool:
        return bool(self.reply or self._strict)

    def arguments(self, name: str, written: bytes) -> LLMatcher | None:
        """A matcher that has read the start of a strict tool's arguments, if they can start so."""
        if name not in self._strict:
            return None
        matcher = self._strict[name].deep_copy()
        return matcher if self.matchers.feed(matcher, written) else None

    def conforms(self, call: Call) -> bool:
        """A model may write a call in a form whose start no guide sees."""
        if call.name not in self._strict:
            return True
        matcher = self.arguments(call.name, msgspec.json.format(call.arguments.encode(), indent=0))
        return matcher is not None and matcher.is_accepting()

    def _blame(self, form: ReplyForm) -> None:
        if form.schema is not None and not form.must_call:
            self._start(f"start: {answer_rule(form.schema)}", None)
        for tool in callable_tools(form):
            self._start(arguments_grammar(tool), tool.name)

    def _start(self, grammar: str, tool: str | None) -> LLMatcher:
        try:
            return self.matchers.start(grammar)
        except GrammarError as error:
            owner, param = (f"the tool {tool!r}", "tools") if tool else ("the answer", "response_format")
            raise _unenforceable(owner, error, param) from error


class Guide:
    """A `LogitsMask`. Where only strict calls are bound, a matcher runs only through their arguments."""

    def __init__(self, rules: Rules, vocabulary: int, stop_tokens: Collection[int]) -> None:
        self._rules = rules
        self._matchers = rules.matchers
        self._matcher = rules.matchers.start(rules.reply) if rules.reply else None
        self._free = np.ones(vocabulary, np.bool_)
        self._stops = [token for token in stop_tokens if token < vocabulary]
        self._tail = b""  # of the free text
        self._followed = 0
        self._allowed: NDArray[np.bool_] | None = None
        self._lock = threading.Lock()  # a runner may sample on a thread of its own

    def allowed(self, generated: Sequence[int]) -> NDArray[np.bool_]:
        """It never raises, since the sampler serves a whole batch."""
        with self._lock:
            for token in generated[self._followed :]:
                self._follow(token)
                self._followed += 1
                self._allowed = None
            if self._allowed is None:
                self._allowed = self._compute()
            return self._allowed

    def prepare(self, generated: Sequence[int]) -> None:
        """Does the work of `allowed` ahead of the sampler, and raises where the answer cannot go on."""
        if len(generated) >= self._followed and not self.allowed(generated).any():
            with self._lock:
                matcher = self._matcher
                cause = GrammarError(matcher) if matcher and matcher.is_error() else "no token fits it"
            raise TaskError("engine_error", f"The schema could not be followed: {cause}. Simplify it.")

    def _follow(self, token: int) -> None:
        if (matcher := self._matcher) is None:
            self._watch(token)
        elif token not in self._stops:
            matcher.consume_token(token)
            if not self._rules.reply and matcher.is_accepting():
                self._matcher = None

    def _watch(self, token: int) -> None:
        self._tail = self._tail[-_LONGEST_HEAD:] + b"".join(self._matchers.spellings[token : token + 1])
        if head := _CALL_HEAD.search(self._tail):
            name = b"".join(head.groups(b"")).decode(errors="replace").strip()
            matcher = self._rules.arguments(name, self._tail[head.end() :])
            self._matcher = None if matcher is None or matcher.is_accepting() else matcher
            self._tail = b""

    def _compute(self) -> NDArray[np.bool_]:
        if (matcher := self._matcher) is None:
            return self._free
        allowed = self._matchers.allowed(matcher, len(self._free))
        allowed[self._stops] = matcher.is_accepting() and not matcher.is_error()
        return allowed


def _unenforceable(owner: str, cause: GrammarError, param: str) -> TaskError:
    return TaskError("invalid_request", f"The schema of {owner} cannot be enforced: {cause}.", param)
