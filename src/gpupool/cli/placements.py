"""How commands show the pool's models, and where they are or would be placed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpupool.cli.display import cell, print_fields, print_table

if TYPE_CHECKING:
    from gpupool.protocol.assignments import Download
    from gpupool.protocol.pool_models import Alternative, ModelView, PartView, PassedOver, PlanView
    from gpupool.protocol.rings import BlockRange


def size(count: int) -> str:
    from gpupool.hub.selection import spell_bytes

    return spell_bytes(count)


def downloading(download: "Download") -> str:
    total = download.total_bytes  # 0 until the worker has the list of files
    return f"downloading, {download.percent}% of {size(total)}" if total else "downloading"


def print_plan(plan: "PlanView", asked: dict[str, object]) -> None:
    """`asked` holds the flags that were given, for the command that would fit."""
    text = plan.type in ("llm", "vision")
    hops = f", with {plan.relayed_hops} of its hops relayed by the server" if plan.relayed_hops else ""
    wait = plan.prompt_seconds
    print_fields(
        {
            "Model": f"{plan.model} ({plan.alias})" if plan.alias else plan.model,
            "Type": f"{plan.type}, {plan.quantization}" if plan.quantization else plan.type,
            "Download": size(plan.download_bytes),
            "Context": f"{plan.context:,} tokens" if text else None,
            "Memory": size(plan.memory_bytes) + (", for its weights and one full context" if text else ""),
            "Speed": plan.tokens_per_second and f"about {plan.tokens_per_second:.1f} tokens/s{hops}",
            "Wait": wait and f"about {wait:.1f} s for a prompt of {plan.prompt_tokens:,} tokens",
            "Missing": f"{size(plan.missing_bytes)} of memory" if plan.missing_bytes else None,
        }
    )
    if plan.parts:
        print()
        print_table(
            {"worker": part.worker, "layers": _held(part), "memory": part.bytes and size(part.bytes)}
            for part in plan.parts
        )
    _print_passed_over(plan.passed_over)
    if not plan.fits:
        print(f"\n{cell(f'It does not fit now. {plan.problem}')}")
        if plan.alternatives:
            print("This would fit:" if len(plan.alternatives) == 1 else "Each of these would fit:")
        for each in plan.alternatives:
            print(f"  {cell(_command(plan.model, asked, each))}")


def print_models(models: Sequence["ModelView"]) -> None:
    print_table(
        {
            "model": model.model,
            "alias": model.alias,
            "type": f"{model.type}, {model.quantization}" if model.quantization else model.type,
            "context": model.context or None if model.type in ("llm", "vision") else None,
            "download": model.download_bytes and size(model.download_bytes),
            "state": _state(model),
            "workers": list(dict.fromkeys(part.worker for part in model.parts if not part.stand_in)),
        }
        for model in models
    )
    for model in models:
        if model.problem:
            print(cell(f"{model.names[0]}: {model.problem}"))


def print_placement(model: "ModelView") -> None:
    """Its parts, rings and gaps, and the workers that do not hold it."""
    print(cell(f"{model.names[0]} is {_state(model)}. {model.problem or ''}"))
    if model.draft:
        print(cell(f"Draft model: {model.draft}"))
    for ring in model.rings:
        hops = (f"{each.worker} {_range(each.layers)}{' (relayed)' * each.relayed}" for each in ring.members)
        print(cell(f"Ring {ring.epoch}, {'closed' if ring.closed else 'joining'}: {' > '.join(hops)}"))
    if model.gaps:
        print(f"Missing layers: {', '.join(map(_range, model.gaps))}")
    print_table(
        {
            "worker": part.worker,
            "layers": _held(part),
            "memory": part.bytes and size(part.bytes),
            "state": _progress(part),
        }
        for part in model.parts
    )
    for each in model.passed_over:
        print(cell(f"Passed over {each.worker}: {each.reason}"))


def _print_passed_over(workers: Sequence["PassedOver"]) -> None:
    if workers:
        print()
        print_table({"passed over": each.worker, "why": each.reason} for each in workers)


def _state(model: "ModelView") -> str:
    state = "not loaded" if model.state == "idle" else model.state
    return state + (", kept loaded" if model.keep_loaded else "" if model.added_at else ", pinned by hand")


def _progress(part: "PartView") -> str:
    if part.download:
        return downloading(part.download)
    return {"idle": "not loaded", "ready": "loaded"}.get(part.state, part.state)


def _held(part: "PartView") -> str:
    if not part.layers:
        return "all"
    return _range(part.layers) + ", pinned" * (part.bytes is None) + ", stand-in" * part.stand_in


def _range(layers: "BlockRange") -> str:
    return f"{layers.start}:{layers.end}"


def _command(model: str, asked: dict[str, object], alternative: "Alternative") -> str:
    from gpupool.host.shell import command_line

    words = ["gpupool", "model", "add", model]
    changed = {"quantization": alternative.quantization, "context": alternative.context}
    for name, value in (asked | changed).items():
        if value:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return command_line(words)
