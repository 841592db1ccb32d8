"""The server's TLS certificate: the admin's own files, or a self-signed one in the data folder."""

import ipaddress
import ssl
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NoReturn

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gpupool.config import ConfigError
from gpupool.config.datadir import DataDir
from gpupool.transport.certificate import key_pem, new_key, self_signed
from gpupool.transport.tls import pin_of

CERTIFICATE_FILE, KEY_FILE = "tls-cert.pem", "tls-key.pem"
_RENEWAL = timedelta(days=200)


@dataclass(frozen=True)
class Certificate:
    file: Path
    context: ssl.SSLContext
    pin: str
    self_signed: bool  # no authority vouches for it, so invites pin it


def load_certificate(file: Path, key: Path) -> Certificate:
    def no_password() -> NoReturn:
        raise ConfigError(f"{key} is encrypted. Give --tls-key a copy that has no password")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        key.read_bytes()  # OpenSSL would not say which file it cannot open
        leaf = x509.load_pem_x509_certificates(file.read_bytes())[0]
        context.load_cert_chain(file, key, no_password)
    except ssl.SSLError:
        raise ConfigError(
            f"{key} is not the private key of {file}, or is too weak. Give --tls-key its key, in PEM"
        ) from None
    except OSError as error:
        raise ConfigError(
            f"Cannot read {error.filename}: {error.strerror}. Check --tls-cert and --tls-key"
        ) from None
    except ValueError:
        raise ConfigError(f"{file} holds no certificate. Give --tls-cert a PEM file") from None
    return Certificate(file, context, pin_of(leaf), leaf.issuer == leaf.subject)


def own_certificate(data: DataDir, hosts: Collection[str]) -> Certificate:
    """It is issued again when it lacks one of `hosts` or grows old. The key, and so the pin, stays."""
    key = _own_key(data)
    names = {_name(host) for host in hosts}
    now = datetime.now(UTC)
    if not _still_serves(data.read(CERTIFICATE_FILE), key, names, now):
        issued = self_signed(key, names)
        data.write(CERTIFICATE_FILE, issued.public_bytes(serialization.Encoding.PEM).decode())
    return load_certificate(data.path / CERTIFICATE_FILE, data.path / KEY_FILE)


def _own_key(data: DataDir) -> ec.EllipticCurvePrivateKey:
    text = data.read(KEY_FILE)
    if not text:
        text = data.write(KEY_FILE, key_pem(new_key()).decode())
    try:
        key = serialization.load_pem_private_key(text.encode(), password=None)
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ConfigError(
            f"{data.path / KEY_FILE} is damaged. Restore it, or delete it and invite every worker again"
        )
    return key


def _still_serves(
    text: str, key: ec.EllipticCurvePrivateKey, names: set[x509.GeneralName], now: datetime
) -> bool:
    try:
        held = x509.load_pem_x509_certificate(text.encode())
        covered = held.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (ValueError, x509.ExtensionNotFound):
        return False
    fresh = held.not_valid_after_utc > now + _RENEWAL
    return fresh and names <= set(covered) and held.public_key() == key.public_key()


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
