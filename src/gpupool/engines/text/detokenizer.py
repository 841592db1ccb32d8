"""Turns tokens into text one at a time, holding back the bytes of an unfinished character."""

import codecs
from collections.abc import Sequence

from gpupool.engines.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_LONGEST_PARTIAL = 3  # bytes of an unfinished character, and so tokens


class Detokenizer:
    """The text goes on from the tokens in `after`, or else opens anew."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        after: Sequence[int] = (),
        *,
        show_special: bool = False,
        show_markers: bool = False,
    ) -> None:
        self._shown = (
            tokenizer.special if show_special else tokenizer.markers if show_markers else frozenset()
        )
        self._tokenizer = tokenizer
        self._utf8 = _Utf8Decoder(errors="replace")
        self._opening = tokenizer.special.issuperset(after)
        self._utf8.decode(b"".join(map(tokenizer.spell, after[-_LONGEST_PARTIAL:])))

    def spell(self, token: int) -> bytes:
        """The bytes that `token` would stand for if it came next. A special token stands for its name."""
        return self._tokenizer.spell(token, self._opening)

    def push(self, token: int) -> str:
        spelling = self.spell(token)
        if token in self._tokenizer.special:
            if token not in self._shown:
                return ""
            self._opening &= token not in self._tokenizer.markers
            return self._utf8.decode(spelling)
        if self._tokenizer.spell(token):  # an id that only the model has opens nothing
            self._opening = False
        return self._utf8.decode(spelling)

    def flush(self) -> str:
        """A replacement character, if the text ends inside a character."""
        return self._utf8.decode(b"", final=True)
