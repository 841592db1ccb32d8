"""What the engine must know of each kind of server."""

from pathlib import Path
from typing import ClassVar

from gpupool.config import ConfigError, LLMConfig
from gpupool.engines.servers.dialect import Dialect
from gpupool.engines.servers.launch import Berth, Launch, Weights, fetch_weights
from gpupool.engines.servers.machine import card_bytes, find_program, releases
from gpupool.errors import ModelError
from gpupool.transport.url import server_url


class Backend:
    """As it stands, any OpenAI-compatible server, which can only be attached to."""

    name: ClassVar[str] = "openai"  # as in the settings
    title: ClassVar[str] = "The model's server"  # as in messages
    program: ClassVar[str | None] = None
    dialect: ClassVar[type[Dialect]] = Dialect

    def __init__(self, keys: LLMConfig) -> None:
        self.keys = keys
        self.seats = 16  # requests that it gets at once
        self.port: int | None = None  # to launch it on. None: any
        self.caches_prefixes = False
        self.batches = False

    @property
    def device(self) -> str:
        return f"cuda:{self.keys.device_id}" if card_bytes(self.keys.device_id) else "cpu"

    def why_not(self) -> str | None:
        """Why it could not be launched on this machine."""
        if self.program is None:
            return None
        if (program := find_program(self.program, self.keys.executable)) is None:
            return self._missing()
        installed = releases(program)
        if installed and not any("cpu" in each for each in installed) and not card_bytes(self.keys.device_id):
            return f"This {self.title} is built for a graphics card, and the machine has none."
        return None

    def find(self) -> Path:
        """The program to launch. Keys that it could not honour are refused first."""
        if self.program is None:
            raise ConfigError("The openai backend needs server_url: the address of a running server.")
        self.check()
        if (program := find_program(self.program, self.keys.executable)) is None:
            raise ModelError(self._missing())
        return program

    def check(self) -> None:
        self.refuse("layers", "Only the native backend splits a model")
        self.refuse("draft_model_id", "Name the draft model in the backend's own terms, under extra_args")
        for tier in ("kv_ram_gb", "kv_disk_gb"):
            if getattr(self.keys, tier):
                self.refuse(tier, "Only the native backend has the KV cache's tiers")
        # The server's own parser refuses any other that it does not know.
        if self.keys.quantization in ("int4", "squeezellm"):
            raise ConfigError(
                f"The {self.name} backend has no {self.keys.quantization} quantization. "
                "Use a 4-bit awq or gptq checkpoint, or int8 or fp8."
            )

    def refuse(self, key: str, advice: str) -> None:
        if getattr(self.keys, key) != LLMConfig.model_fields[key].default:
            raise ConfigError(f"The {self.name} backend cannot use {key}. {advice}.")

    def fetch(self, model_id: str) -> Weights:
        return fetch_weights(self.keys, model_id)

    def launch(self, weights: Weights, berth: Berth) -> Launch:
        raise NotImplementedError

    def _missing(self) -> str:
        where = f"at {self.keys.executable}" if self.keys.executable else "on PATH"
        return (
            f"The {self.name} backend finds no `{self.program}` program {where}. Install {self.title}, "
            "give its path as `executable`, or attach to a running server with `server_url`."
        )


def attached_url(keys: LLMConfig, backend: str) -> str | None:
    """None if the server is to be launched."""
    written = keys.server_url
    if written is None and backend == "sglang" and keys.sglang.use_server_mode:
        written = keys.sglang.server_url
    try:
        return written and server_url(written)
    except ValueError as error:
        raise ConfigError(f"server_url is no server's address: {error}.") from None
