"""A session's step, between the protocol's task and the runtime's."""

import itertools
from collections.abc import Hashable

import torch

from gpupool.distributed.tensors import TensorError, deserialize_tensor, serialize_tensor
from gpupool.protocol.events import Output, TaskError
from gpupool.protocol.media import HiddenStates, HiddenTask
from gpupool.runtime.paged_runner import PagedRunner
from gpupool.runtime.runner import Runner, RunnerInfo
from gpupool.runtime.sessions import SessionError, SessionStep

_step_ids = itertools.count(-1, -1)  # choices count up from 0


def admit_step(task: HiddenTask, info: RunnerInfo) -> SessionStep | None:
    """None closes the session. Raises `TaskError` for whatever the runtime must never see."""
    if task.states is None:
        return None
    try:
        hidden = deserialize_tensor(task.states)
    except TensorError as error:
        raise TaskError("invalid_request", str(error), "states") from None
    if not info.paged:
        message = f"{task.model} runs whole, through transformers, so it takes no hidden states."
        raise TaskError("invalid_request", message, "model")
    if not hidden.is_floating_point() or hidden.shape[1:] != (info.hidden_size,) or not len(hidden):
        message = (
            f"The states are {hidden.dtype} {list(hidden.shape)}. "
            f"Send floating-point ones of the shape [rows, {info.hidden_size}], with at least one row."
        )
        raise TaskError("invalid_request", message, "states")
    layers = range(task.layers.start, task.layers.end) if task.layers else None
    if layers is not None and not (layers and {layers.start, layers.stop} <= set(info.bounds)):
        held = ", ".join(f"{start}:{end}" for start, end in itertools.pairwise(info.bounds))
        message = f"No machines hold just layers {layers.start}:{layers.stop}, but {held}. Refresh the route."
        raise TaskError("invalid_request", message, "layers")
    if task.position < 0:
        raise TaskError("invalid_request", "The position is negative. Count rows from 0.", "position")
    end = task.position + len(hidden)
    for limit, name in ((task.max_length, "the session's max_length"), (info.context, "the model's context")):
        if end > limit:
            message = f"The step ends at position {end}, but {name} is {limit}. Send fewer rows."
            raise TaskError("context_length_exceeded", message, "max_length")
    hidden = hidden.float()
    if not hidden.isfinite().all():
        raise TaskError("invalid_request", "The states hold NaN or infinity. Send finite ones.", "states")
    return SessionStep(next(_step_ids), _name(task), task.position, hidden, layers, task.request_id)


def start_step(runner: Runner, task: HiddenTask, step: SessionStep | None) -> None:
    """On the runner's thread. Raises `TaskError`."""
    if not isinstance(runner, PagedRunner):  # it has no session to close
        return
    try:
        if step is None:
            runner.close_session(_name(task))
        else:
            runner.add_step(step)
    except SessionError as error:
        raise TaskError(error.code, str(error), "position" if error.code == "not_found" else None) from None


def step_output(states: torch.Tensor | None, info: RunnerInfo) -> Output:
    data = b"" if states is None else serialize_tensor(states)
    return Output((), last=True, result=HiddenStates(data, layers=info.bounds[-1]))


def _name(task: HiddenTask) -> Hashable:
    """The salt is the key's, so no key can reach another's session. Pages are good only for their layers."""
    return task.cache_salt, task.session, task.layers
