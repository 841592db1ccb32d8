"""Which server a client talks to, how it knows that server, and which key the server may see."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import httpx2
from cryptography import x509

from gpupool.config import ConfigError
from gpupool.config.datadir import DataDir, checked_key
from gpupool.config.sources import load_dotenv
from gpupool.transport.tls import pin_of, pinned

_THIS_MACHINE = ("localhost", "127.0.0.1", "0.0.0.0")
_Http = TypeVar("_Http", httpx2.Client, httpx2.AsyncClient)


@dataclass(frozen=True)
class Address:
    url: httpx2.URL  # the folder of the OpenAI routes, such as http://host:8000/v1
    key: str | None = field(default=None, repr=False)
    pin: str | None = None  # of the one certificate to trust. None: the system's authorities

    @property
    def on_this_machine(self) -> bool:
        return self.url.host in (*_THIS_MACHINE, "::1")

    @property
    def root(self) -> str:
        """The URL that `/v1` and `/api` follow."""
        return str(self.url).removesuffix("/v1")

    def http(self, kind: type[_Http], **options: Any) -> _Http:
        """An HTTP client of this server. Raises `ConfigError` if the environment's variables spoil it."""
        trust_env = not self.on_this_machine  # A proxy would see the key, and reach its own loopback.
        verify = pinned(self.pin) if self.pin else True
        try:
            return kind(trust_env=trust_env, verify=verify, **options)
        except OSError as error:
            raise ConfigError(f"Cannot use SSL_CERT_FILE: {error.strerror}. Correct or unset it") from None
        except (ValueError, httpx2.InvalidURL, ImportError):  # Their text may hold the proxy's password.
            raise ConfigError(
                "A proxy variable, such as HTTPS_PROXY or ALL_PROXY, cannot be used: write it like "
                "http://HOST:PORT, or install socksio for a socks5:// one"
            ) from None


def find_address(
    url: str | None = None, key: str | None = None, data_dir: Path | None = None, pin: str | None = None
) -> Address:
    """The server at `url`, else GPUPOOL_URL, else the local one. A key goes only to its own server."""
    load_dotenv()
    folder = DataDir(data_dir)
    usual = _variable("GPUPOOL_URL")
    local = folder.url()
    chosen = url if url is not None else usual or local
    if chosen is None:
        raise ConfigError(
            f"No server has run on the data folder {folder.path}: start one with `gpupool up`, "
            "name its folder with --data-dir, or set GPUPOOL_URL"
        )
    target = api_url(chosen)

    key = checked_key(key.strip(), "--api-key") if key else None
    if not usual or _same_server(target, api_url(usual)):
        key = key or checked_key(_variable("GPUPOOL_API_KEY"), "GPUPOOL_API_KEY")
        pin = pin or _variable("GPUPOOL_PIN")
    if pin and target.scheme != "https":
        raise ConfigError(f"A certificate is pinned, but {chosen} has no TLS: write https://, or give no pin")
    if pin and not re.fullmatch(r"[\w-]{43}", pin, re.ASCII):
        raise ConfigError("The pin is not whole: copy all 43 characters that the server prints at its start")
    if local and _same_server(target, api_url(local)):
        key, pin = key or folder.known_admin_key(), pin or folder.pin()
    return Address(target, key or None, pin or None)


def certificate_pin(file: Path) -> str:
    try:
        return pin_of(x509.load_pem_x509_certificate(file.expanduser().read_bytes()))
    except OSError as error:
        raise ConfigError(f"Cannot read the certificate {file}: {error.strerror}") from None
    except ValueError:
        raise ConfigError(f"{file} holds no certificate: give the server's own, in PEM form") from None


def api_url(text: str) -> httpx2.URL:
    """The folder of the OpenAI routes, from a URL with or without its scheme, `/v1` and a route."""
    text = text.strip()
    wrong = ConfigError(f"{text!r} is not a server's URL: write it like http://127.0.0.1:8000")
    try:
        url = httpx2.URL(text if "://" in text else f"http://{text}")
        host = url.host
    except (httpx2.InvalidURL, UnicodeError):
        raise wrong from None
    if url.scheme not in ("http", "https") or not host or "%" in host or not 0 <= (url.port or 0) < 2**16:
        raise wrong
    if url.userinfo:
        raise ConfigError("The server's URL holds a password: give the key in GPUPOOL_API_KEY instead")
    path = re.sub(
        r"/(chat/completions|completions|models)$", "", url.raw_path.decode().split("?")[0].rstrip("/")
    )
    versioned = re.search(r"/v\d+[a-z]*(/|$)", path)
    return url.copy_with(raw_path=(path if versioned else f"{path}/v1").encode(), fragment=None)


def _same_server(a: httpx2.URL, b: httpx2.URL) -> bool:
    return a == b or (a.host in _THIS_MACHINE and b.host in _THIS_MACHINE and a.copy_with(host=b.host) == b)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()
