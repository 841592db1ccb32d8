"""Who may call the server, and which workers may link to it."""

import hashlib
import hmac
import secrets

from gpupool.api.service import Caller

_ADMIN = Caller("admin")


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="surrogatepass")).digest()


class Credentials:
    """Only digests are kept and compared, so the time that a check takes says nothing of a secret."""

    def __init__(self, admin_key: str) -> None:
        self._admin = _digest(admin_key)
        self._workers: dict[bytes, str] = {}

    async def caller(self, key: str) -> Caller | None:
        return _ADMIN if hmac.compare_digest(_digest(key), self._admin) else None

    async def worker(self, token: str) -> str | None:
        """The id of the worker that holds this token."""
        return self._workers.get(_digest(token))

    def enrol(self, worker_id: str) -> str:
        """A new token that opens that worker's link, and nothing else."""
        token = secrets.token_urlsafe(32)
        self._workers[_digest(token)] = worker_id
        return token
