"""Showing text from models, servers and users without letting it drive the terminal."""

import re
import sys

# Control characters but tab and newline, and the marks that reorder the text around them.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    """`text` with each control character spelt out, and no carriage return."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r", ""))


def tell(message: str) -> None:
    """One line on stderr."""
    print(inert(" ".join(message.splitlines())), file=sys.stderr, flush=True)
