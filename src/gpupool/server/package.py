"""This very gpupool as a wheel, whether it was installed from one, from git, or runs from a checkout."""

import base64
import hashlib
import io
import zipfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from gpupool.errors import GpupoolError
from gpupool.host.installation import PACKAGE, SHIPPED, SHIPPED_FOLDER, shipped

_METADATA = ("METADATA", "WHEEL", "entry_points.txt", "licenses/LICENSE")


@dataclass(frozen=True)
class Wheel:
    name: str
    content: bytes

    @property
    def version(self) -> str:
        """With a digest of the code and its pins, since every commit between two releases has one number."""
        files = self._files()
        ours = [name for name in sorted(files) if name.startswith("gpupool/") or SHIPPED_FOLDER in name]
        listing = "".join(_record(name, files[name].replace(b"\r\n", b"\n")) for name in ours)
        return f"{self.name.split('-')[1]} ({hashlib.sha256(listing.encode()).hexdigest()[:8]})"

    def read_metadata(self, name: str) -> str:
        return self._files()[f"{_metadata_folder(self.name.split('-')[1])}/{name}"].decode()

    def _files(self) -> dict[str, bytes]:
        with zipfile.ZipFile(io.BytesIO(self.content)) as archive:
            return {name: archive.read(name) for name in archive.namelist()}


def own_wheel() -> Wheel:
    """Packed from the files that run, so it needs no build tool and no network."""
    distribution = metadata.distribution("gpupool")
    folder = _metadata_folder(distribution.version)
    try:
        files = {f"gpupool/{path.relative_to(PACKAGE).as_posix()}": path.read_bytes() for path in _sources()}
        texts = {name: distribution.read_text(name) for name in _METADATA}
    except OSError as error:
        raise GpupoolError(f"Cannot read {error.filename}: {error.strerror}. Install gpupool again") from None
    texts |= {f"{SHIPPED_FOLDER}/{name}": shipped(name) for name in SHIPPED}
    files |= {f"{folder}/{name}": text.encode() for name, text in texts.items() if text is not None}
    records = [*(_record(name, content) for name, content in files.items()), f"{folder}/RECORD,,\n"]
    files[f"{folder}/RECORD"] = "".join(records).encode()

    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            with archive.open(name, "w") as entry:
                entry.write(content)
    return Wheel(f"gpupool-{distribution.version}-py3-none-any.whl", packed.getvalue())


def _sources() -> list[Path]:
    """Bytecode is left out, and so is what an editor or the owner hid there, such as a `.env`."""
    return [
        path
        for path in sorted(PACKAGE.rglob("*"))
        if not any(part.startswith((".", "__pycache__")) for part in path.relative_to(PACKAGE).parts)
        if path.is_file()
    ]


def _metadata_folder(version: str) -> str:
    return f"gpupool-{version}.dist-info"


def _record(name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
    return f"{name},sha256={digest},{len(content)}\n"
