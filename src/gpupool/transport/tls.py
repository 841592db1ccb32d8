"""Whom a TLS client trusts: one pinned key, the system's authorities, or anyone."""

import base64
import hashlib
import ssl

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat


class PinMismatch(ssl.SSLCertVerificationError):
    def __str__(self) -> str:
        return "its certificate is not the pinned one"


def pin_of(certificate: x509.Certificate) -> str:
    """The SHA-256 of its public key, in URL-safe base64. A certificate that is issued again keeps its pin."""
    key = certificate.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return base64.urlsafe_b64encode(hashlib.sha256(key).digest()).decode().rstrip("=")


def unverified() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


def pinned(pin: str) -> ssl.SSLContext:
    """Trusts that key alone, under any name. Any other fails the handshake, so nothing is sent to it."""

    def check(certificate: bytes | None) -> None:
        try:
            if certificate and pin_of(x509.load_der_x509_certificate(certificate)) == pin:
                return
        except ValueError as error:
            raise PinMismatch from error
        raise PinMismatch

    class AsyncConnection(ssl.SSLObject):
        def do_handshake(self) -> None:
            super().do_handshake()
            check(self.getpeercert(binary_form=True))

    class BlockingConnection(ssl.SSLSocket):
        def do_handshake(self, block: bool = False) -> None:
            super().do_handshake(block)
            check(self.getpeercert(binary_form=True))

    context = unverified()
    context.sslobject_class = AsyncConnection
    context.sslsocket_class = BlockingConnection
    return context
