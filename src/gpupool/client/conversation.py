"""A chat that remembers its turns."""

from collections.abc import Generator
from contextlib import closing

from gpupool.client.endpoint import Endpoint, Message, Piece


class Conversation:
    def __init__(self, endpoint: Endpoint, model: str, system: str | None = None) -> None:
        self.model = model
        self._endpoint = endpoint
        self._system = [Message(role="system", content=system)] if system else []
        self._turns: list[Message] = []

    def ask(self, prompt: str) -> Generator[Piece, None, None]:
        """Stream the answer. The history keeps as much of it as arrived, and no turn that got no answer."""
        question = Message(role="user", content=prompt)
        answer = ""
        try:
            with closing(self._endpoint.chat(self.model, [*self._system, *self._turns, question])) as pieces:
                for piece in pieces:
                    answer += piece.text
                    yield piece
        finally:
            if answer:
                self._turns += [question, Message(role="assistant", content=answer)]

    def clear(self) -> None:
        self._turns.clear()
