"""The folder where gpupool keeps its state on this machine."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from platformdirs import user_data_path

from gpupool.config.section import ConfigError


class DataDir:
    def __init__(self, path: Path | None = None) -> None:
        self.path = path.expanduser() if path else user_data_path("gpupool", appauthor=False)

    def admin_key(self) -> str:
        """The admin key, which is made and kept if there is none yet."""
        return self.known_admin_key() or self.write("admin-key", f"gp-{secrets.token_urlsafe(32)}")

    def known_admin_key(self) -> str | None:
        """GPUPOOL_ADMIN_KEY, else the stored key."""
        if key := given_admin_key():
            return checked_key(key, "GPUPOOL_ADMIN_KEY")
        key = self.read("admin-key")
        return checked_key(key, str(self.path / "admin-key")) if key else None

    def remember_url(self, url: str, pin: str | None = None) -> None:
        self.write("pin", pin or "")
        self.write("url", url)

    def url(self) -> str | None:
        """Where the server of this folder last listened."""
        return self.read("url") or None

    def pin(self) -> str | None:
        """The pin of that server's certificate, if it has one."""
        return self.read("pin") or None

    @property
    def kv_cache(self) -> Path:
        """Holds the KV cache's disk tier, in a folder for each cap."""
        return self.path / "kv-cache"

    def kv_cache_bytes(self) -> int:
        total = 0
        for file in self.kv_cache.glob("*/*.page"):
            with suppress(FileNotFoundError):  # an engine has just made room
                total += file.stat().st_size
        return total

    def clear_kv_cache(self) -> int:
        """Returns the bytes freed."""
        freed = self.kv_cache_bytes()
        try:
            if self.kv_cache.exists():
                shutil.rmtree(self.kv_cache)
        except OSError as error:
            raise ConfigError(f"Cannot delete {self.kv_cache} ({error}). Delete it yourself") from None
        return freed

    @contextmanager
    def claim(self, role: Literal["server", "worker"], wait: float = 0) -> Iterator[None]:
        """Be this folder's only server or worker. The claim ends with the process, however that ends."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.path / f"{role}.lock", timeout=wait, mode=0o600)
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise ConfigError(
                f"A {role} is already running on the data folder {self.path}. "
                "Stop it, or give this one a folder of its own with --data-dir"
            ) from None
        except OSError as error:
            raise self._unusable(error) from None
        try:
            yield
        finally:
            lock.release()

    def read(self, name: str) -> str:
        """A file's text, or nothing if there is no such file."""
        try:
            return (self.path / name).read_text(encoding="utf-8-sig", errors="replace").strip()
        except FileNotFoundError:
            return ""
        except OSError as error:
            raise self._unusable(error) from None

    def write(self, name: str, text: str) -> str:
        """Replace a file, all at once, with one that only this user can read."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            # A temporary file has mode 0600 from its first moment, and no reader sees it half written.
            with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=self.path, delete=False) as file:
                file.write(text + "\n")
                file.flush()
                os.fsync(file.fileno())
            Path(file.name).replace(self.path / name)
        except OSError as error:
            raise self._unusable(error) from None
        return text

    def remove(self, name: str) -> None:
        try:
            (self.path / name).unlink(missing_ok=True)
        except OSError as error:
            raise self._unusable(error) from None

    def _unusable(self, error: OSError) -> ConfigError:
        return ConfigError(
            f"Cannot use the data folder {self.path}: {error.strerror}. Choose another with --data-dir"
        )


def given_admin_key() -> str:
    """GPUPOOL_ADMIN_KEY, which is neither stored nor logged. Empty if it is not set."""
    return os.environ.get("GPUPOOL_ADMIN_KEY", "").strip()


def checked_key(key: str, source: str) -> str:
    """`key`, if an HTTP header can carry it."""
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"The key in {source} cannot be sent in a header: use only printable ASCII")
    return key
