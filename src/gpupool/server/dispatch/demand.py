"""What a task asks of a worker: what rules one out, and how much work it is."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from gpupool.api.service import Caller
from gpupool.protocol.lanes import Lane
from gpupool.protocol.media import ModelType
from gpupool.protocol.task_types import needed_type
from gpupool.protocol.tasks import GenerateTask, Task
from gpupool.server.dispatch.prefixes import Mark, estimate_tokens, marks
from gpupool.server.terms import Terms

_USUAL_ANSWER = 256  # tokens, where the request sets no cap
_LONG_ANSWER = 1024  # a higher cap is seldom reached


class Needs(NamedTuple):
    """Tasks with equal needs can be served by the same workers."""

    model: str  # casefolded, as are the next three
    allowed: frozenset[str] | None = None  # the models that the key may use
    region: str | None = None
    cross_region: bool = True
    guests: bool = False
    lane: Lane = "live"
    fingerprint: str | None = None
    window: int = 0  # tokens of context
    type: ModelType = "llm"
    worker: str | None = None  # the id of the only one that will do

    @classmethod
    def of(cls, model: str, caller: Caller, terms: Terms, type: ModelType = "llm") -> Self:
        region = caller.region.casefold() if caller.region else None
        cross_region = terms.cross_region or region is None
        where = region, cross_region, caller.allow_guests
        return cls(model.casefold(), caller.models, *where, terms.lane, type=type, worker=terms.worker)


@dataclass(frozen=True)
class Demand:
    needs: Needs
    key: str = ""
    user: str | None = None
    priority: int = 0
    sequences: int = 1
    prompt_tokens: int = 0  # an estimate, as is the next
    answer_tokens: int = _USUAL_ANSWER
    marks: tuple[Mark, ...] = ()
    alone: bool = False
    full_window: int = 0  # with less context than this, its answer may have to move once more

    @classmethod
    def of(cls, task: Task, caller: Caller, terms: Terms) -> Self:
        needs = Needs.of(task.model, caller, terms, needed_type(task))
        if not isinstance(task, GenerateTask):
            return cls(needs, caller.key_id, caller.user, terms.priority, alone=task.alone)
        asked = task.sampling.max_tokens
        cap = task.default_max_tokens if asked is None else asked
        return cls(
            needs,
            caller.key_id,
            caller.user,
            terms.priority,
            sequences=max(len(task.prompts) * task.n, 1),
            prompt_tokens=sum(map(estimate_tokens, task.prompts)),
            answer_tokens=_USUAL_ANSWER if cap is None else min(cap, _LONG_ANSWER),
            marks=marks(task.prompts[0], needs.model, caller.key_id) if task.prompts else (),
            alone=task.alone,
        )
