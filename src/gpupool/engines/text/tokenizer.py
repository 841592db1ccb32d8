"""A model's tokenizer: text to ids, and each id to its exact bytes."""

import hashlib
import re
from pathlib import Path
from typing import Self

from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from gpupool.engines.text.chat import ChatTemplate
from gpupool.engines.text.dialects import MARKERS
from gpupool.engines.text.matchers import Matchers
from gpupool.errors import ModelError, one_line
from gpupool.modelspec.files import check_configs, read_object

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}
_REMEDY = "Check that the model's tokenizer files are there and whole."
_CHARACTERS_PER_TOKEN = 4  # a first guess, which only sets how much of a long text is tried first


class Tokenizer:
    def __init__(self, inner: PreTrainedTokenizerBase) -> None:
        self._inner = inner
        vocabulary = sorted((token, piece) for piece, token in inner.get_vocab().items())
        self._size = vocabulary[-1][0] + 1 if vocabulary else 0
        added = {token for token, entry in inner.added_tokens_decoder.items() if entry.special}
        self.special = frozenset(added | set(inner.all_special_ids))
        self.markers = frozenset(token for token, piece in vocabulary if piece in MARKERS)
        self.eos: int | None = inner.eos_token_id
        self.template = ChatTemplate(inner) if inner.chat_template else None
        identity = ascii((vocabulary, sorted(self.special), inner.chat_template))
        self.digest = hashlib.sha256(identity.encode()).hexdigest()

        # A token is spelled by decoding it after these, since a decoder trims the start of a text.
        self._anchor = self.encode("a")
        self._anchor_text = self._decode(self._anchor)
        self._spellings: dict[tuple[int, bool], bytes] = {}
        adds_bos = self._encode("a", True)[:1] == [inner.bos_token_id]
        self.added_bos: int | None = inner.bos_token_id if adds_bos else None
        spellings = [self._spell(token, opening=False) for token in range(self._size)]
        self.matchers = Matchers(spellings, self.special - self.markers, self.encode)

    @classmethod
    def load(cls, folder: Path, *, trust_remote_code: bool = False) -> Self:
        inner = _read(folder, trust_remote_code)
        if isinstance(inner.chat_template, str):  # an editor's byte order mark would open every prompt
            inner.chat_template = inner.chat_template.removeprefix("\ufeff")
        tokenizer = cls(inner)
        if tokenizer.special.issuperset(range(tokenizer._size)):  # what transformers makes of missing files
            raise ModelError(f"The tokenizer in {folder} has no vocabulary. {_REMEDY}")
        return tokenizer

    def difference(self, folder: Path) -> str | None:
        """The first id that another model's tokenizer spells otherwise. It may lack added tokens."""
        ours, theirs = (
            {token: piece for piece, token in inner.get_vocab().items()}
            for inner in (self._inner, _read(folder, trust_remote_code=False))
        )
        for token in sorted(
            (ours.keys() & theirs.keys()) | (ours.keys() - self._inner.added_tokens_decoder.keys())
        ):
            if ours[token] != theirs.get(token):
                return f"its token {token} is {theirs.get(token)!r:.40}, not {ours[token]!r:.40}"
        return None

    def encode(self, text: str) -> list[int]:
        """Exactly the text. A rendered chat holds its own BOS."""
        return self._encode(text, False)

    def encode_document(self, text: str) -> list[int]:
        """The text, opened as the model expects: with one BOS, even if the text brings its own."""
        ids = self._encode(text, True)
        return ids[1:] if ids[:2] == [self.added_bos] * 2 else ids

    def far_exceeds(self, text: str, tokens: int) -> bool:
        """Whether the start of a long text alone passes `tokens`, so that the rest need not be read."""
        size = 2 * _CHARACTERS_PER_TOKEN * tokens
        while size < len(text):
            if len(self.encode(text[:size])) > tokens:
                return True
            size *= 2
        return False

    def spell(self, token: int, opening: bool = False) -> bytes:
        """A token's bytes, which may end inside a character. An id that only the model has gives none.

        SentencePiece drops the space before a token that is `opening` a text.
        """
        key = (token, opening)
        if (spelling := self._spellings.get(key)) is None:
            spelling = self._spellings[key] = self._spell(token, opening)
        return spelling

    def _spell(self, token: int, opening: bool) -> bytes:
        if token >= self._size:
            return b""
        if opening:
            text = self._decode([token])
        else:
            text = self._decode([*self._anchor, token]).removeprefix(self._anchor_text)
        if "\ufffd" not in text:
            return text.encode()
        # Decoding lost part of a character, so read the bytes from the vocabulary's own notation.
        piece = self._inner.convert_ids_to_tokens([token])[0]
        if fallback := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        if set(piece) <= _BYTE_OF_LETTER.keys():
            return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        return text.encode()

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._inner.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _decode(self, ids: list[int]) -> str:
        return str(self._inner.decode(ids, clean_up_tokenization_spaces=False))


def _read(folder: Path, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    check_configs(folder)
    try:
        inner: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # the tokenizers library raises plain Exception
        if "trust_remote_code" in str(error):
            raise ModelError(
                f"The tokenizer in {folder} needs the model's own code. "
                "Set trust_remote_code if you trust its author."
            ) from error
        cause = one_line(error)
        raise ModelError(f"The tokenizer in {folder} cannot be read ({cause}). {_REMEDY}") from error
    return inner


def stop_tokens(folder: Path, tokenizer: Tokenizer) -> frozenset[int]:
    """Every id that any of the model's files calls the end of a text: they often disagree."""
    found = [tokenizer.eos]
    for name in ("generation_config.json", "config.json"):
        config = read_object(folder / name)
        for section in (config, config.get("text_config") or {}):
            eos = section.get("eos_token_id")
            found += eos if isinstance(eos, list) else [eos]
    return frozenset(token for token in found if token is not None)
