"""Which server a command talks to, and which key that server may see."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import httpx2

from gpupool.config import ConfigError
from gpupool.config.datadir import DataDir, checked_key
from gpupool.config.sources import load_dotenv

_THIS_MACHINE = ("localhost", "127.0.0.1", "0.0.0.0")


@dataclass(frozen=True)
class Address:
    url: httpx2.URL  # the folder of the OpenAI routes, such as http://host:8000/v1
    key: str | None = field(default=None, repr=False)

    @property
    def on_this_machine(self) -> bool:
        return self.url.host in (*_THIS_MACHINE, "::1")


def find_address(url: str | None = None, key: str | None = None, data_dir: Path | None = None) -> Address:
    """The server at `url`, else GPUPOOL_URL, else the local one. A key goes only to its own server."""
    load_dotenv()
    folder = DataDir(data_dir)
    usual = os.environ.get("GPUPOOL_URL", "").strip()
    local = folder.url()
    chosen = url if url is not None else usual or local
    if chosen is None:
        raise ConfigError("No server is known: start one with `gpupool up`, or set GPUPOOL_URL")
    target = api_url(chosen)

    if key:
        return Address(target, checked_key(key.strip(), "--api-key"))
    key = os.environ.get("GPUPOOL_API_KEY", "").strip()
    if key and (not usual or _same_server(target, api_url(usual))):
        return Address(target, checked_key(key, "GPUPOOL_API_KEY"))
    if local and _same_server(target, api_url(local)):
        return Address(target, folder.known_admin_key())
    return Address(target)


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
