"""The models that a worker starts with: those that its owner named, or else the best that suits it."""

from gpupool.cli.lifetime import say
from gpupool.cli.terminal import tell
from gpupool.config import LLMConfig, WorkerConfig
from gpupool.errors import ModelError
from gpupool.worker.catalog import shortlist
from gpupool.worker.model import Model
from gpupool.worker.survey import survey_machine
from gpupool.worker.worker import Worker


def chooses_model(config: WorkerConfig) -> bool:
    return config.serves("llm") and not any(llm.model_id for llm in config.engines.llm)


async def load_first_models(worker: Worker, config: WorkerConfig) -> list[Model]:
    """One that fails stops no other. Raises `ModelError` if all do."""
    chooses = chooses_model(config)
    named = worker.add_named()
    usable: list[Model] = []
    for model in named:
        try:
            await _load(model)
        except ModelError as error:
            if not (usable or chooses) and model is named[-1]:
                raise
            tell(f"Going on without {model.name}: {error}")
        else:
            usable.append(model)
    if chooses:
        usable.append(await _load_best(worker, config))
    return usable


def model_rows(models: list[Model]) -> list[str]:
    return [
        f"Model:   {model.name} ({info.device}, {info.kernels} kernels, {info.context:,} tokens of context)"
        if (info := model.status.info)
        else f"Model:   {model.name} (not loaded yet)"
        for model in models
    ]


def waiting_rows(worker: Worker) -> list[str]:
    reason = worker.status().lending.reason
    return [f"Waiting: this machine is not lending now, since {reason}"] if reason else []


async def _load(model: Model) -> bool:
    """False at once if the owner's rules, or another model, make it wait."""
    if model.status.state == "loading":
        say(f"Loading {model.status.model} ...")
    return await model.loaded() is not None


async def _load_best(worker: Worker, config: WorkerConfig) -> Model:
    if worker.status().lending.reason:
        say("A model will be chosen once this machine is lending.")
    await worker.until_lending()
    say("Measuring this machine to choose a model (--model names one) ...")
    machine = await worker.while_lending(lambda: survey_machine(config.gpu.card, config.gpu.max_memory_gb))
    say(f"{machine.device}: {machine.memory_bytes / 2**30:.1f} GB free, {machine.bandwidth / 1e9:.0f} GB/s")
    keys = config.engine_keys(config.engines.llm[0] if config.engines.llm else LLMConfig())
    untried = shortlist(machine, from_default="llm" in (config.supported_types or ()))
    while True:
        model = worker.add(keys | {"model_id": untried.pop(0)})
        try:
            while not await _load(model):
                await worker.until_lending()
        except ModelError as error:
            if not untried:
                raise
            tell(f"Passing over {model.status.model}: {error}")
            worker.discard(model)
        else:
            return model
