"""Compiles grammars over one tokenizer's tokens."""

import functools
import re
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

_LONGEST_TOKEN = 255  # bytes
_SMALL_GRAMMAR = 2**14  # characters. A larger one can compile to hundreds of megabytes, so few are kept
_STACK_BYTES = 2**27  # the compiler takes about 6 KiB for each level of a schema, through its `$ref`s too
_stack_size_lock = threading.Lock()
_QUIET = LLParserLimits(verbose_errors=False)  # else an error would quote the answer so far
_PLACE_IN_GRAMMAR = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| .*", re.DOTALL)


class GrammarError(Exception):
    def __init__(self, matcher: LLMatcher) -> None:
        cause = _PLACE_IN_GRAMMAR.sub("", matcher.get_error()).partition("<non-verbose>")[0]
        super().__init__(" ".join(cause.split())[:400].rstrip("."))


class _Tokens:
    """A tokenizer as llguidance reads one. It ends a text with a token of its own, after the real ones."""

    bos_token_id = None

    def __init__(
        self, spellings: Sequence[bytes], hidden: Collection[int], encode: Callable[[str], list[int]]
    ) -> None:
        self.tokens = [
            spelling if token not in hidden and len(spelling) <= _LONGEST_TOKEN else b""
            for token, spelling in enumerate([*spellings, b""])
        ]
        self.eos_token_id = len(spellings)
        self.special_token_ids = [self.eos_token_id]
        self._of_byte = {
            spelling[0]: token for token, spelling in enumerate(self.tokens) if len(spelling) == 1
        }
        self._encode = encode

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell exactly `data`, in the middle of a text."""
        tokens = self._encode("\x02" + data.decode())  # SentencePiece would add a space before the first
        spelled = b""
        for start in reversed(range(len(tokens))):
            if not (spelling := self.tokens[tokens[start]]):
                break
            if (spelled := spelling + spelled) == data:
                return tokens[start:]
        # The tokenizer has normalised the text, or found the name of a special token in it.
        return [self._of_byte[byte] for byte in data if byte in self._of_byte]


class Matchers:
    """Building this holds the interpreter's lock for a while, so do it at load. Compiling does not."""

    def __init__(
        self, spellings: Sequence[bytes], hidden: Collection[int], encode: Callable[[str], list[int]]
    ) -> None:
        tokens = _Tokens(spellings, hidden, encode)
        self.spellings = tokens.tokens
        self._end = tokens.eos_token_id
        self._tokenizer = LLTokenizer(TokenizerWrapper(tokens))
        self._small = functools.lru_cache(128)(self._compile)
        self._large = functools.lru_cache(2)(self._compile)
        self._copying = threading.Lock()

    def start(self, grammar: str) -> LLMatcher:
        """A matcher of one's own. Raises `GrammarError`."""
        compiled = self._small(grammar) if len(grammar) <= _SMALL_GRAMMAR else self._large(grammar)
        with self._copying:
            return compiled.deep_copy()

    def allowed(self, matcher: LLMatcher, size: int) -> NDArray[np.bool_]:
        """[size]: the tokens that may come next, other than those that end a text."""
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=size, bitorder="little").view(np.bool_)
        allowed[self._end :] = False
        return allowed

    def feed(self, matcher: LLMatcher, data: bytes) -> bool:
        """Whether the matcher took all of `data`."""
        tokens = self._tokenizer.tokenize_bytes(data) if data else []
        return matcher.try_consume_tokens(tokens) == len(tokens)

    def _compile(self, grammar: str) -> LLMatcher:
        with ThreadPoolExecutor(1, "compile") as thread, _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)  # it holds for every thread that starts meanwhile
            try:
                compiling = thread.submit(LLMatcher, self._tokenizer, grammar, log_level=0, limits=_QUIET)
            finally:
                threading.stack_size(usual)
        matcher = compiling.result()
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise GrammarError(matcher)
        return matcher
