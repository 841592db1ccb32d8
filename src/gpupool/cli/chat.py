"""`gpupool chat`."""

import sys
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from gpupool.cli.options import ApiKey, DataFolder, Model
from gpupool.cli.terminal import inert, tell
from gpupool.errors import GpupoolError

if TYPE_CHECKING:
    from gpupool.client.conversation import Conversation


def chat(
    prompt: Annotated[
        list[str] | None, typer.Argument(help="Answer this and exit. Piped input does the same.")
    ] = None,
    model: Model = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    api_key: ApiKey = None,
    data_dir: DataFolder = None,
) -> None:
    """Talk to a model, on the local server or at GPUPOOL_URL."""
    from gpupool.client.address import find_address
    from gpupool.client.conversation import Conversation
    from gpupool.client.endpoint import Endpoint

    with Endpoint(find_address(key=api_key, data_dir=data_dir)) as endpoint:
        conversation = Conversation(endpoint, model or endpoint.first_model(), system)
        if not prompt and sys.stdin.isatty():
            _converse(conversation)
            return
        question = " ".join(prompt) if prompt else _piped_text()
        if not question.strip():
            raise GpupoolError('The prompt is empty: try gpupool chat "Hello"')
        _answer(conversation, question)


def _piped_text() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise GpupoolError("The piped prompt is not UTF-8 text: convert it first") from None


def _converse(conversation: "Conversation") -> None:
    with suppress(ImportError):  # Windows has none, and edits lines without it.
        import readline  # noqa: F401

    tell(f"Talking to {conversation.model}. Ctrl-C stops an answer, /clear starts afresh, /exit leaves.")
    while True:
        try:
            line = input("> ")
        except (EOFError, KeyboardInterrupt):
            print()
            return
        match line.strip():
            case "":
                pass
            case "/exit":
                return
            case "/clear":
                conversation.clear()
                tell("[history cleared]")
            case _:
                try:
                    _answer(conversation, line)
                except KeyboardInterrupt:
                    tell("[stopped]")
                except GpupoolError as error:
                    tell(f"error: {error}")


def _answer(conversation: "Conversation", prompt: str) -> None:
    last = "\n"
    cut_short = False
    try:
        with closing(conversation.ask(prompt)) as pieces:
            for piece in pieces:
                last = piece.text or last
                cut_short = cut_short or piece.finish_reason == "length"
                print(inert(piece.text), end="", flush=True)
    finally:
        if not last.endswith("\n"):
            print(flush=True)
    if cut_short:
        tell("[the answer reached the length limit]")
