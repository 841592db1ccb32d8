"""The lines that an invite gives to a machine, and the mirrors that they pass on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from gpupool.host.shell import pinning_flags, posix_line, powershell_line
from gpupool.protocol.enrolment import InviteToken, shareable_mirror

System = Literal["linux", "macos", "windows"]

INSTALLER_PATHS = {name: f"/api/v1/{name}" for name in ("install.sh", "install.ps1")}
PACKAGE_PATH = "/api/v1/package"

# Each variable that a line can set, and those that it is read from.
_MIRRORS = {
    "HF_ENDPOINT": ("HF_ENDPOINT",),
    "UV_DEFAULT_INDEX": ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"),
    "UV_PYTHON_INSTALL_MIRROR": ("UV_PYTHON_INSTALL_MIRROR",),
}


def shareable_mirrors(environment: Mapping[str, str]) -> dict[str, str]:
    """Of models, of packages and of Python itself."""
    return {
        name: url
        for name, sources in _MIRRORS.items()
        if (url := shareable_mirror(next(filter(None, map(environment.get, sources)), "")))
    }


@dataclass(frozen=True)
class JoinLines:
    url: str
    token: InviteToken
    model: str | None
    mirrors: Mapping[str, str]

    def installing(self, system: System) -> str:
        """Installs the server's own gpupool, and joins."""
        script = INSTALLER_PATHS["install.ps1" if system == "windows" else "install.sh"]
        fetch = ["-fsS", *pinning_flags(self.token.pin), "-H", f"X-API-Key: {self.token.secret}"]
        fetch.append(self.url + script)
        if system == "windows":  # where plain `curl` is another command
            installer = (
                f"& ([scriptblock]::Create(({powershell_line({}, ['curl.exe', *fetch])} | Out-String)))"
            )
            return powershell_line(self.mirrors, self._arguments, block=installer)
        run = posix_line(self.mirrors, ["sh", "-s", "--", *self._arguments])
        return f"{posix_line({}, ['curl', *fetch])} | {run}"

    def joining(self, system: System) -> str:
        """For a machine that has gpupool already."""
        mirror = {name: url for name, url in self.mirrors.items() if name == "HF_ENDPOINT"}
        return (powershell_line if system == "windows" else posix_line)(mirror, ["gpupool", *self._arguments])

    @property
    def _arguments(self) -> list[str]:
        words = ["worker", "--server", self.url, "--join", str(self.token)]
        return [*words, "--model", self.model] if self.model else words
