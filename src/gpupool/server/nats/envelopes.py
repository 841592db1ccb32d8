"""Seals bus messages for a broker that need not be trusted, in pieces that it can carry. No I/O.

A piece is a header and then ciphertext. The header has its sender, the number of its batch of messages, its
place in the batch, and how many pieces the batch has.
"""

import hmac
import secrets
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_HEADER = struct.Struct(">16sQII")
_NONCE = slice(16, 28)  # the number and the place, which no sender repeats
OVERHEAD = _HEADER.size + 16  # bytes that a piece has beside its share of the batch


@lru_cache(maxsize=256)
def _cipher(key: bytes, sender: bytes) -> AESGCM:
    return AESGCM(hmac.digest(key, b"sender " + sender, "sha256"))


class Sealer:
    def __init__(self, key: bytes) -> None:
        self._sender = secrets.token_bytes(16)
        self._cipher = _cipher(key, self._sender)
        self._number = 0

    def pieces(self, subject: str, batch: bytes, share: int) -> Iterator[bytes]:
        """`share` is the most bytes of the batch in one piece."""
        self._number += 1
        number, starts = self._number, range(0, len(batch), share)
        for place, start in enumerate(starts):
            header = _HEADER.pack(self._sender, number, place, len(starts))
            plain = memoryview(batch)[start : start + share]
            yield header + self._cipher.encrypt(header[_NONCE], plain, header + subject.encode())


@dataclass
class _Sender:
    number: int = 0  # of its latest batch
    parts: list[bytes] = field(default_factory=list)  # of that batch, until it is whole
    grew: bool = True  # since the last sweep


class Opener:
    """For one subject. A batch that lacks a piece is dropped, and so is one that is late or repeated."""

    def __init__(self, key: bytes, subject: str) -> None:
        self._key = key
        self._subject = subject.encode()
        self._senders: dict[bytes, _Sender] = {}

    def feed(self, piece: bytes) -> bytes | None:
        """The batch that this piece completes, if it does."""
        if len(piece) < OVERHEAD:
            return None
        header, sealed = piece[: _HEADER.size], memoryview(piece)[_HEADER.size :]
        name, number, place, total = _HEADER.unpack(header)
        try:
            plain = _cipher(self._key, name).decrypt(header[_NONCE], sealed, header + self._subject)
        except InvalidTag:
            return None
        sender = self._senders.get(name)
        if place == 0 and number > (sender.number if sender else 0):
            sender = self._senders[name] = _Sender(number)
        elif not (sender and place and (number, place) == (sender.number, len(sender.parts))):
            return None
        sender.parts.append(plain)
        sender.grew = True
        if len(sender.parts) < total:
            return None
        parts, sender.parts = sender.parts, []
        return b"".join(parts)

    def sweep(self) -> None:
        """Forgets the pieces of a batch that has not grown since the last sweep."""
        for sender in self._senders.values():
            if not sender.grew:
                sender.parts.clear()
            sender.grew = False
