"""The models that a worker starts with: those that its owner named, or else the best that suit it."""

import logging

from gpupool.cli.lifetime import first_of, say
from gpupool.cli.terminal import inert
from gpupool.config import WorkerConfig
from gpupool.errors import ModelError
from gpupool.host.logs import announce
from gpupool.protocol.assignments import Card
from gpupool.worker.catalog import shortlist
from gpupool.worker.model import Model
from gpupool.worker.named import Named, named_models, open_choices
from gpupool.worker.worker import Worker


def chooses_model(config: WorkerConfig) -> bool:
    return bool(open_choices(config, chat=True))


async def load_first_models(worker: Worker, config: WorkerConfig, chat: bool = True) -> list[Model]:
    """One that fails stops no other. Raises `ModelError` if all do.

    With `chat`, a worker that names no model chooses a chat model, besides taking the pool's.
    """
    choices = open_choices(config, chat)
    if not named_models(config):
        worker.serve_pool()
    elif choices:
        worker.survey()
    first = [(model, list[str]()) for model in worker.add_named()]
    if choices:
        if worker.status().lending.reason:
            say("A model will be chosen once this machine is lending.")
        await worker.until_lending()
        say("Measuring this machine to choose a model (--model names one) ...")
        card = await _best_card(worker)
        say(f"{card.device}: {card.memory_bytes / 2**30:.1f} GB free, {card.bandwidth / 1e9:.0f} GB/s")
        for kind, keys in choices:
            untried = shortlist(card, kind, from_default=kind in (config.supported_types or ()))
            first.append((worker.add(keys | {"model_id": untried.pop(0)}, kind), untried))
    usable: list[Model] = []
    for model, untried in first:
        try:
            usable.append(await _load(worker, model, untried))
        except ModelError as error:
            if not usable and model is first[-1][0]:
                raise
            _warn(f"Going on without {model.name}: {error}")
    return usable


async def fill_empty_pool(worker: Worker, config: WorkerConfig) -> None:
    """Until the admin adds a model, offer a chat model that suits. Only a request starts its download."""
    offered: list[Model] = []

    async def offer(choice: Named) -> None:
        candidates = shortlist(await _best_card(worker))
        await worker.pool.pool_was_empty.wait()
        if found := await worker.find_model(choice.keys, candidates):
            offered.append(model := worker.add(choice.keys | {"model_id": found.model_id}, on_demand=True))
            model.update(expected_context=found.context)
            say(f"The pool has no model yet, so this worker offers {model.name}. A request downloads it.")
        await worker.pool.pool_has_models.wait()

    for choice in open_choices(config, chat=True):
        if choice not in open_choices(config, chat=False):
            await first_of(offer(choice), worker.pool.pool_has_models.wait())
    for model in offered:
        worker.discard(model)


def model_rows(models: list[Model]) -> list[str]:
    return [f"Model:   {model.title} ({_description(model)})" for model in models]


def waiting_rows(worker: Worker) -> list[str]:
    reason = worker.status().lending.reason
    return [f"Waiting: this machine is not lending now, since {reason}"] if reason else []


def _description(model: Model) -> str:
    if (info := model.status.info) is None:
        return "not loaded yet"
    if model.status.type not in ("llm", "vision"):
        return f"{info.device}, for {model.status.type} tasks"
    return f"{info.device}, {info.kernels} kernels, {info.context:,} tokens of context"


async def _best_card(worker: Worker) -> Card:
    return max((await worker.measured()).cards, key=lambda card: card.memory_bytes)


async def _load(worker: Worker, model: Model, untried: list[str]) -> Model:
    """The model, or the first to load of those that may stand in for it."""
    while True:
        try:
            if model.status.state == "loading":
                say(f"Loading {model.status.model} ...")
            if await model.loaded() or not worker.status().lending.reason or not untried:
                return model
            await worker.until_lending()
        except ModelError as error:
            if not untried:
                raise
            _warn(f"Passing over {model.status.model}: {error}")
            worker.discard(model)
            model = worker.add({**model.keys, "model_id": untried.pop(0)}, model.kind)


def _warn(message: str) -> None:
    announce(inert(" ".join(message.splitlines())), logging.WARNING)
