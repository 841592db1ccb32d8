"""Whisper's tokens: those that open a transcript, those that tell the time, and those never to be written."""

from pathlib import Path

from transformers import WhisperConfig, WhisperTokenizer
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from gpupool.errors import ModelError
from gpupool.modelspec.files import read_object
from gpupool.protocol.events import TaskError

_ENGLISH_ONLY_TOKENS = 51_864  # the vocabulary of the `.en` models, whose unused language tokens exist too
_OTHER_CODES = {"jv": "jw", "nb": "no", "iw": "he", "fil": "tl"}
_CHARACTERS_PER_TOKEN = 32  # at most


class Vocabulary:
    def __init__(self, folder: Path, config: WhisperConfig) -> None:
        self._tokenizer = WhisperTokenizer.from_pretrained(folder)
        self._ids = ids = self._tokenizer.get_vocab()
        if "<|notimestamps|>" not in ids:
            raise ModelError(f"The tokenizer in {folder} is not Whisper's. Download its files again.")
        self.end: int = ids["<|endoftext|>"]  # all text is below it
        self.start: int = ids["<|startoftranscript|>"]
        self.first_time: int = ids["<|notimestamps|>"] + 1  # it and all above it are times
        self.no_speech = self.first_time - 2
        spoken = ["en"] if config.vocab_size == _ENGLISH_ONLY_TOKENS else LANGUAGES
        self.languages: dict[str, int] = {code: ids[f"<|{code}|>"] for code in spoken if f"<|{code}|>" in ids}
        symbols = read_object(folder / "generation_config.json").get("suppress_tokens") or []
        self.suppressed = [
            *(token for token in symbols if token < self.end),
            *range(self.end + 1, self.first_time),
        ]
        self._max_hint = config.max_target_positions // 2 - 5  # leaves half of the window for the answer

    def language(self, written: str | None) -> str | None:
        """The code for a code, a locale or an English name. None if the language must be told by ear."""
        if not (name := (written or "").strip().lower()) or name == "auto":
            return "en" if len(self.languages) == 1 else None
        code: str = TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0]
        if (code := _OTHER_CODES.get(code, code)) not in self.languages:
            known = ", ".join(sorted(self.languages))
            message = f"This model knows no language {name[:40]!r}. Leave it out, or use one of: {known}."
            raise TaskError("invalid_request", message, "language")
        return code

    def opening(self, language: str, translate: bool, hint: str | None) -> list[int]:
        """The tokens before a transcript. The end of `hint` stands as the text that came before."""
        tokens = [self.start]
        if len(self.languages) > 1:
            tokens += [
                self.languages[language],
                self._ids["<|translate|>" if translate else "<|transcribe|>"],
            ]
        if not (hint := (hint or "").strip()[-_CHARACTERS_PER_TOKEN * self._max_hint :]):
            return tokens
        ids = self._tokenizer.encode(
            f" {hint}", add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        words = [token for token in ids if token < self.end]
        return [self._ids["<|startofprev|>"], *words[-self._max_hint :], *tokens]

    def text(self, tokens: list[int]) -> str:
        words = [token for token in tokens if token < self.end]
        return str(self._tokenizer.backend_tokenizer.decode(words))


def language_name(code: str) -> str:
    return str(LANGUAGES[code])
