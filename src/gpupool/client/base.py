"""What every group of calls stands on: the server, and the connections to it and to its workers."""

import os
from pathlib import Path
from typing import ClassVar, TypedDict, TypeVar

from gpupool.client.address import certificate_pin, find_address
from gpupool.client.direct import DirectCalls
from gpupool.client.session import Session
from gpupool.client.wire import AsyncWire, Wire
from gpupool.config import ConfigError

T = TypeVar("T")
PathLike = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """The keywords of a client's constructor."""

    data_dir: PathLike | None
    pin: str | None
    certificate: PathLike | None
    timeout: float
    max_retries: int


class Base:
    _wire: ClassVar[type[Wire]] = AsyncWire

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        data_dir: PathLike | None = None,
        pin: str | None = None,
        certificate: PathLike | None = None,
        timeout: float = 60,
        max_retries: int = 3,
    ) -> None:
        """`url`, `api_key` and `pin` default to the environment's, then to those in `data_dir`.

        `certificate` is the file of the server's own, and may be given in place of `pin`.
        `timeout` is how many seconds the server may stay silent during one request.
        """
        if not 0 < timeout <= 10**7:
            raise ConfigError(f"timeout is {timeout}: give a number of seconds above 0")
        if certificate is not None:
            pin = certificate_pin(Path(certificate))
        address = find_address(url, api_key, None if data_dir is None else Path(data_dir), pin)
        self.url = address.root
        self._server = Session(address, self._wire(address), timeout, max_retries)
        self._direct = DirectCalls(self._server)

    async def request(self, method: str, path: str, reply: type[T], *, body: object = None) -> T:
        """Call a route that has no method here. Its JSON is read as `reply`, such as `dict` or a struct."""
        return await self._server.request(method.upper(), "/" + path.lstrip("/"), reply, body=body)

    async def close(self) -> None:
        await self._direct.close()
        await self._server.wire.close()
