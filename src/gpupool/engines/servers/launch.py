"""What the launches of all the servers share: the model, the context, the cards and the flags' spelling."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gpupool.config import ConfigError, LLMConfig
from gpupool.config.section import Section
from gpupool.engines.servers.machine import card_bytes, ram_bytes, visible_cards
from gpupool.host.sizes import GB
from gpupool.hub import fetch_model, weights_id
from gpupool.hub.outlines import outline_folder
from gpupool.hub.storage import Storage

LOOPBACK = "127.0.0.1"
QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}

_OUR_FLAGS = ("--host", "--port", "--uds", "--api-key", "--api-key-file")


class Berth(NamedTuple):
    """Where a server is to run."""

    name: str  # of its model
    port: int
    key: str
    folder: Path  # private, and deleted once the server has started


class Weights(NamedTuple):
    path: Path
    digest: str
    context: int  # the model's own


@dataclass(frozen=True)
class Launch:
    arguments: list[str]
    env: dict[str, str] = field(default_factory=dict)


def arguments(flags: Mapping[str, Any], extra: Sequence[str], berth: Berth) -> list[str]:
    """True stands for a flag with no value, and None or False for none. A later flag outranks an earlier."""
    for word in extra:
        if (flag := word.partition("=")[0].replace("_", "-")) in _OUR_FLAGS:
            raise ConfigError(
                f"extra_args may not hold {flag}: a launched server is for this worker alone. "
                "Remove it, or start the server yourself and set server_url."
            )
    words: list[str] = []
    for name, value in flags.items():
        if value is not None and value is not False:
            words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return [*words, *extra, "--host", LOOPBACK, "--port", str(berth.port)]


def fetch_weights(keys: LLMConfig, model_id: str) -> Weights:
    folder = fetch_model(
        model_id,
        revision=keys.revision,
        cache_dir=keys.models_dir,
        allow_pickle=not keys.pool_model,
        allow_code=keys.trust_remote_code,
        storage=Storage.of(keys.storage_ledger, keys.max_storage_gb),
        kind="vision",  # these servers load a model's image processor too, if it has one
    )
    return Weights(folder, weights_id(folder), outline_folder(folder, "llm").context)


def context(keys: LLMConfig, section: Section, name: str, weights: Weights) -> int:
    """The backend's own key is passed on as the owner wrote it. Any other value is clamped to the model's."""
    own: int = getattr(section, name)
    if name in section.model_fields_set:
        return own
    return min(keys.context if "context" in keys.model_fields_set else own, weights.context)


def memory_share(keys: LLMConfig, share: float, cards: int) -> float:
    """The share of each card to take, held to the owner's cap."""
    if keys.max_memory_gb is None:
        return share
    whole = cards * (card_bytes(keys.device_id) or ram_bytes())
    return min(share, int(keys.max_memory_gb * GB / whole * 1e4) / 1e4)


def torch_environment(keys: LLMConfig, cards: int) -> dict[str, str]:
    """Its processes find each other over loopback, as far as torch lets them."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    env = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    threads = {"OMP_NUM_THREADS": str(keys.threads)} if keys.threads else {}
    return env | threads | visible_cards(keys.device_id, cards)
