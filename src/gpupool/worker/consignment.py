"""The pool's models on this worker: the shelf holds what the server assigns, as far as the owner allows."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from gpupool.config import WorkerConfig
from gpupool.errors import ModelError
from gpupool.host.sizes import gigabytes
from gpupool.protocol.assignments import Assignment, Capacity, Download
from gpupool.protocol.frames import Assign
from gpupool.protocol.media import ModelType
from gpupool.worker.model import Model
from gpupool.worker.pipe import ServerFolder
from gpupool.worker.shelf import Shelf
from gpupool.worker.uplink import Uplink

log = logging.getLogger(__name__)

IDLE_SECONDS = 900  # after which a pool model is unloaded, unless the owner sets another time
# Of an entry under `engines` that names no model, the keys that hold for the pool's models of its type.
_OWNERS_KEYS = (
    *("threads", "idle_unload_seconds", "enable_cpu_offload", "max_new_tokens", "temperature"),
    *("draft_tokens", "kv_ram_gb", "kv_disk_gb"),
    *("default_steps", "default_width", "default_height"),
)


class Consignment:
    def __init__(
        self,
        config: WorkerConfig,
        shelf: Shelf,
        uplink: Uplink,
        make_model: Callable[[ModelType, dict[str, Any]], Model],
    ) -> None:
        self.open = False  # the worker names no model, and so takes the pool's
        self.assign = Assign("")  # the latest
        self.capacity: Capacity | None = None  # it outlasts a pause
        self.pool_was_empty = asyncio.Event()
        self.pool_has_models = asyncio.Event()  # or has had
        self._config = config
        self._shelf = shelf
        self._uplink = uplink
        self._make_model = make_model

    def take_measure(self) -> None:
        config, space = self._config, self._shelf.stock.space
        if self.open and space:
            self.capacity = Capacity(
                types=tuple(kind for kind in space.types if config.serves(kind)),
                cards=space.cards,
                overhead_bytes=space.overhead,
                cap_bytes=space.cap,
                spill_bytes=space.ram if config.gpu.enable_cpu_offload else 0,
                storage_bytes=gigabytes(config.storage.max_gb),
                listens=config.peer.enabled,
                stages=not config.load_control.counts_tasks,
            )
            for model in self._assigned():
                self._check(model)

    def apply(self, assign: Assign) -> None:
        self.assign = assign
        (self.pool_was_empty if assign.empty_pool else self.pool_has_models).set()
        wanted = list(assign.models)
        for model in self._shelf.models:
            if model.status.layers and not model.status.assigned:
                self._follow_pin(model, wanted)
        if not self.open:
            return
        gone = self._assigned()
        for same_alias in (True, False):  # a model may be in the pool twice, under two aliases
            for assignment in list(wanted):
                if kept := next((each for each in gone if _serves(each, assignment, same_alias)), None):
                    gone.remove(kept)
                    wanted.remove(assignment)
                    self._follow(kept, assignment)
        for model in gone:
            self._shelf.remove(model)
        for assignment in wanted:
            self._add(assignment)

    def unload(self, name: str) -> None:
        for model in self._assigned():
            if not model.kept and name.casefold() in map(str.casefold, model.status.names):
                self._shelf.unload(model, "at the admin's request")

    def _assigned(self) -> list[Model]:
        return [model for model in self._shelf.models if model.status.assigned]

    def _follow_pin(self, model: Model, wanted: list[Assignment]) -> None:
        held = model.status.model.casefold(), model.status.layers
        rings = (each.ring for each in wanted if (each.model.casefold(), each.layers) == held)
        model.set_ring(next(rings, None))

    def _follow(self, model: Model, assignment: Assignment) -> None:
        was_kept = model.kept
        model.update(alias=assignment.alias, assigned=replace(assignment, ring=None))
        model.set_ring(assignment.ring)
        if was_kept and not model.kept and (model.status.layers or model.status.state == "loading"):
            self._shelf.unload(model, "until it is needed again")
        elif model.kept and not was_kept and model.status.state != "failed":
            self._shelf.offer(model)

    def _add(self, assignment: Assignment) -> None:
        model = self._make_model(assignment.type, self._keys(assignment))
        model.on_demand = model.announced = True
        model.ring = assignment.ring  # made for an engine that is gone
        model.status = replace(model.status, assigned=replace(assignment, ring=None), download=Download(0, 0))
        if assignment.served:
            model.source = ServerFolder(self._uplink.remote, assignment.served, self._uplink.token)
        if assignment.draft and (served := assignment.draft.served):
            model.draft_source = ServerFolder(self._uplink.remote, served, self._uplink.token)
        names = set(map(str.casefold, model.status.names))
        for own in [each for each in self._shelf.models if not each.status.assigned]:
            if names & set(map(str.casefold, own.status.names)):
                self._shelf.remove(own)  # the worker chose it, and the admin has now said how to serve it
        log.info("The pool has assigned %s to this machine", model.title)
        self._shelf.add(model)
        self._check(model)

    def _check(self, model: Model) -> None:
        if (
            self.capacity
            and model.status.assigned
            and (why := _refusal(model.status.assigned, self.capacity))
        ):
            self._shelf.refuse(model, ModelError(f"This machine cannot hold {model.title}: {why}."))

    def _keys(self, assignment: Assignment) -> dict[str, Any]:
        """Only what is listed here comes from the server, so it can name no program and allow no code."""
        entries = getattr(self._config.engines, assignment.type)
        owners = entries[0].model_dump(mode="json", exclude_unset=True) if entries else {}
        keys = {"idle_unload_seconds": IDLE_SECONDS} | self._config.machine_keys()
        keys |= {key: owners[key] for key in _OWNERS_KEYS if key in owners}
        layers = assignment.layers
        theirs = {
            "model_id": assignment.model,
            "alias": assignment.alias,
            "revision": assignment.revision,
            "quantization": assignment.quantization,
            "context": assignment.context if assignment.type in ("llm", "vision") else None,
            "layers": layers and f"{layers.start}:{layers.end}",
            "draft_model_id": assignment.draft and assignment.draft.model,
            "draft_revision": assignment.draft and assignment.draft.revision,
        }
        return (
            keys | {key: value for key, value in theirs.items() if value is not None} | {"pool_model": True}
        )


def _serves(model: Model, assignment: Assignment, same_alias: bool) -> bool:
    """Whether the model's engine is the one that the assignment asks for."""
    held = model.status.assigned
    if held is None or (same_alias and held.alias != assignment.alias):
        return False
    return held == replace(assignment, alias=held.alias, loaded=held.loaded, bytes=held.bytes, ring=None)


def _refusal(assignment: Assignment, capacity: Capacity) -> str | None:
    if assignment.type not in capacity.types:
        return f"it offers no {assignment.type} engine"
    if assignment.card is not None and all(card.number != assignment.card for card in capacity.cards):
        return f"card {assignment.card} is not lent"
    if assignment.layers and assignment.layers.start and not capacity.stages:
        return "its owner limits how many tasks it takes, and a stage cannot count them"
    return None
