"""A server's URL, as its workers use it."""

import ipaddress
from typing import Literal

import httpx2

_PRIVATE_SUFFIXES = (".local", ".lan", ".internal", ".home.arpa", ".ts.net")


def server_url(text: str) -> str:
    """In ASCII, with a scheme, and with no `/v1` or slash at its end. Raises `ValueError`."""
    text = text.strip()
    try:
        url = httpx2.URL(text if "://" in text else f"http://{text}")
        host = url.raw_host.decode("idna")
        host.encode("idna")  # as the resolver will
    except (httpx2.InvalidURL, UnicodeError):
        raise ValueError("its host or port is not valid") from None
    if url.scheme not in ("http", "https"):
        raise ValueError("it must start with http:// or https://")
    if not host or "%" in host or not 0 < (80 if url.port is None else url.port) < 2**16:
        raise ValueError("its host or port is not valid")
    if url.userinfo or url.query or url.fragment:
        raise ValueError("it may hold no password, `?` or `#`")
    path = url.raw_path.decode().rstrip("/?").removesuffix("/v1").rstrip("/")
    return f"{url.scheme}://{url.netloc.decode()}{path}"


def reach(url: str) -> Literal["loopback", "private", "public"]:
    """From where a URL can be reached, as far as its host's spelling tells."""
    host = httpx2.URL(url).raw_host.decode()
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        if f".{host}".endswith(".localhost"):
            return "loopback"
        return "private" if "." not in host or host.endswith(_PRIVATE_SUFFIXES) else "public"
    if address.is_loopback or address.is_unspecified:
        return "loopback"
    return "public" if address.is_global else "private"
