"""A request while it runs."""

from array import array
from typing import Literal

from gpupool.runtime.pages import PageTable
from gpupool.runtime.request import Progress, Request, TokenScore


class Sequence:
    """`computed` tokens are in pages, or in a step that will put them there.

    `logits_from` is the first position whose logits no step has been asked for. It equals the number of
    tokens exactly while the next token is on its way.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = array("i", [*request.prompt, *request.generated])
        self.table = PageTable(self.tokens, request.cache_salt)
        self.computed = 0
        self.logits_from = 0 if request.score_prompt else len(self.tokens) - 1
        self.cached: int | None = None  # set on its first admission
        self.stepped = False
        self.prompt_scores: list[TokenScore] = []

    @property
    def generated(self) -> "array[int]":
        return self.tokens[len(self.request.prompt) :]

    @property
    def room(self) -> int:
        """How many more tokens the answer may have."""
        return self.request.max_tokens - (len(self.tokens) - len(self.request.prompt))

    @property
    def in_flight(self) -> bool:
        return self.logits_from == len(self.tokens)

    def accept(self, token: int | None, score: TokenScore | None) -> Progress:
        """Take the sampler's choice, which is None where the logits left it none."""
        request, room = self.request, self.room
        prompt_scores, self.prompt_scores = tuple(self.prompt_scores[: len(request.prompt) - 1]), []
        cached = self.cached or 0
        if token is None:
            return Progress(
                request.id,
                error="No token could be chosen: the scores are not finite. "
                "If ordinary sampling settings do this too, load the model as bfloat16 or float32.",
            )
        if room <= 0:
            return Progress(request.id, prompt_scores=prompt_scores, cached=cached, finish="length")
        self.tokens.append(token)
        finish: Literal["stop", "length"] | None = None
        if token in request.stop_tokens:
            finish = "stop"
        elif room == 1:
            finish = "length"
        return Progress(request.id, (token,), (score,) if score else (), prompt_scores, cached, finish)
