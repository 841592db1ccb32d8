"""Where a server listens, and the URLs by which this machine and others reach it."""

import errno
import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import httpx2
import psutil

from gpupool.config import ConfigError
from gpupool.config.datadir import DataDir
from gpupool.host.sockets import listen
from gpupool.server.certificate import Certificate, load_certificate, own_certificate
from gpupool.transport.url import server_url

TlsChoice = tuple[Path, Path] | Literal["auto"] | None  # the pair is a certificate's file and its key's


@dataclass(frozen=True)
class Site:
    listener: socket.socket
    url: str  # from this machine
    public_url: str  # from others
    certificate: Certificate | None = None

    @property
    def pin(self) -> str | None:
        """For this machine, whose URL the certificate may not name."""
        return self.certificate.pin if self.certificate else None

    @property
    def public_pin(self) -> str | None:
        """For invites. An authority's certificate is not pinned, since renewing it can change its key."""
        self_signed = self.certificate and self.certificate.self_signed
        return self.pin if self_signed and self.public_url.startswith("https:") else None


@contextmanager
def open_site(
    data: DataDir,
    host: str = "127.0.0.1",
    port: int = 0,
    public_url: str | None = None,
    tls: TlsChoice = None,
) -> Iterator[Site]:
    scheme = "https" if tls else "http"
    with _listen(host, port) as listener:
        bound, port = listener.getsockname()[:2]
        address = ipaddress.ip_address(bound)
        inside = outside = bound
        if address.is_unspecified:
            inside = "127.0.0.1" if address.version == 4 else "::1"
            outside = _network_address(listener.family) or inside
        url, public = (str(httpx2.URL(scheme=scheme, host=each, port=port)) for each in (inside, outside))
        if public_url is not None:
            public = _checked(public_url if "://" in public_url else f"{scheme}://{public_url}")
        certificate = load_certificate(*tls) if isinstance(tls, tuple) else None
        if tls == "auto":
            hosts = {"localhost", inside, outside, httpx2.URL(public).raw_host.decode()}
            certificate = own_certificate(data, hosts)
        yield Site(listener, url, public, certificate)


def public_host(public_url: str) -> str:
    return httpx2.URL(
        _checked(public_url if "://" in public_url else f"https://{public_url}")
    ).raw_host.decode()


def _checked(public_url: str) -> str:
    try:
        return server_url(public_url)
    except ValueError as error:
        raise ConfigError(
            f"--public-url cannot be used: {error}. Write it like https://pool.example.com"
        ) from None


def _listen(host: str, port: int) -> socket.socket:
    try:
        return listen(host, port)
    except (OSError, UnicodeError) as error:
        number, cause = (error.errno, error.strerror) if isinstance(error, OSError) else (None, "not a host")
        if number == errno.EADDRINUSE:
            fix = "Stop the program that uses it, or choose another with --port"
        elif number == errno.EACCES:
            fix = "Choose another --port, above 1023"
        else:
            fix = "Give --host one of this machine's addresses"
        raise ConfigError(f"Cannot listen on {host} port {port}: {cause}. {fix}.") from None


def _network_address(family: socket.AddressFamily) -> str | None:
    """The first address of this machine that a neighbour could use."""
    running = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if name in running and entry.family == family:
                address = ipaddress.ip_address(entry.address)
                if not (address.is_loopback or address.is_link_local):
                    return entry.address
    return None
