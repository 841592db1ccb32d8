"""The order in which the sources of a worker's settings count."""

import logging
import os
from pathlib import Path
from typing import Protocol

from gpupool.config.section import KeyPath
from gpupool.config.sources import Draft, read_yaml
from gpupool.config.worker import WorkerConfig

log = logging.getLogger(__name__)

DEFAULT_FILE = Path("config.yaml")
_URL = ("server", "url")
_ENROLMENT = "enrolment"
_GUEST_DEFAULTS: dict[KeyPath, str] = {("peer", "enabled"): "false", ("storage", "max_gb"): "50"}


class Enrolled(Protocol):
    """What joining a pool adds to a machine's settings."""

    @property
    def url(self) -> str: ...

    @property
    def worker_id(self) -> str: ...

    @property
    def token(self) -> str: ...

    @property
    def guest(self) -> bool: ...


def load_config(
    path: str | os.PathLike[str] | None = None,
    *,
    model: str | None = None,
    server: str | None = None,
    enrolled: Enrolled | None = None,
) -> WorkerConfig:
    """The settings in force. Key by key: a flag (`model`, `server`), the environment, `.env`, the file.

    Enrolment gives defaults, but its URL outranks the file's. The rest of `.env`, such as `HF_TOKEN`,
    is added to this process's environment.
    """
    draft = gather(path, model=model, server=server, enrolled=enrolled)
    return WorkerConfig.parse(draft.keys, draft.sources)


def gather(
    path: str | os.PathLike[str] | None,
    *,
    model: str | None = None,
    server: str | None = None,
    enrolled: Enrolled | None = None,
) -> Draft:
    """What `load_config` validates, with the source of each key."""
    if path is not None:
        draft = read_yaml(Path(path).expanduser())
    else:
        draft = read_yaml(DEFAULT_FILE) if DEFAULT_FILE.exists() else Draft()
    section = draft.keys.get("server")
    written, place = section.get("url") if isinstance(section, dict) else None, draft.source(_URL)
    if enrolled:
        _apply_enrolment(draft, enrolled)
    draft.apply_environment(dict(WorkerConfig.variables()))
    if model is not None:
        draft.override(("engines", "llm", "model_id"), model, "--model")
    if server is not None:
        draft.override(_URL, server, "--server")
    outranked = written and draft.source(_URL) == _ENROLMENT
    if enrolled and outranked and str(written).rstrip("/") != enrolled.url.rstrip("/"):
        log.warning(
            "server.url (%s) is passed over for %s, where this machine enrolled. "
            "If the server has moved, give --server or GPU_SERVER_URL",
            place,
            enrolled.url,
        )
    return draft


def _apply_enrolment(draft: Draft, enrolled: Enrolled) -> None:
    draft.override(_URL, enrolled.url, _ENROLMENT)
    defaults: dict[KeyPath, str] = {("worker_id",): enrolled.worker_id, ("token",): enrolled.token}
    for path, value in (defaults | (_GUEST_DEFAULTS if enrolled.guest else {})).items():
        if draft.source(path) is None:
            draft.override(path, value, _ENROLMENT)
