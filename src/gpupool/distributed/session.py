"""A session: hidden states in and out of a model that the pool runs, a step at a time."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self, TypeVar
from uuid import uuid4

import numpy as np
import torch

from gpupool.distributed.tensors import deserialize_tensor, serialize_tensor
from gpupool.protocol.rings import BlockRange
from gpupool.protocol.routes import Channel, Route, SessionError, StepRequest, WorkerInfo

States = TypeVar("States", torch.Tensor, np.ndarray[Any, Any])

_REQUEST_BYTES = 2**23  # of states. In base64 they are well within the server's limit on a body
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 60.0  # seconds before another try
_CLOSE_SECONDS = 5.0  # past which the head is left to expire the session


class SessionState(StrEnum):
    INITIALIZING = "initializing"
    READY = "ready"
    ACTIVE = "active"  # in a step
    ERROR = "error"  # it has lost its place, and cannot find it again
    CLOSED = "closed"


@dataclass(frozen=True)
class SessionConfig:
    model_name: str = ""  # "": the route's
    max_length: int = 4096  # rows
    max_retries: int = 3  # further tries of each call
    connect_timeout: float = 120.0  # seconds to find a route, which may wait for a load. A step has no limit
    keep_history: bool = True  # keep the inputs, to replay them on a new route

    def __post_init__(self) -> None:
        if not (0 < self.max_length < 2**31 and self.max_retries >= 0 and self.connect_timeout > 0):
            raise ValueError(f"Give a max_length and connect_timeout above 0, and max_retries from 0: {self}")


class DistributedInferenceSession:
    """Runs all of a model's layers. The embedding, final norm and output layer are the caller's."""

    def __init__(self, config: SessionConfig, route: Route) -> None:
        self.config = config
        self.route = route
        self.session_id = uuid4().hex
        self.state = SessionState.INITIALIZING
        self.last_used = time.monotonic()
        self._layers: BlockRange | None = None
        self._view = route.view  # our own: other sessions may share the route, and refresh it
        self._name = uuid4().hex  # at the head. New with each head, so that no stale rows pass for ours
        self._channel: Channel | None = None
        self._history: list[torch.Tensor] = []
        self._position = 0
        self._held = 0  # rows that the head is known to hold
        self._lock = asyncio.Lock()
        self._tokens = self._steps = self._retries = 0
        self._seconds = 0.0

    async def __aenter__(self) -> Self:
        await self.setup()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def position(self) -> int:
        """The rows so far. Setting it cuts the session back."""
        return self._position

    @position.setter
    def position(self, position: int) -> None:
        if self.state == SessionState.ACTIVE:
            raise SessionError("The session is in a step. Await that before setting its position.")
        if not 0 <= position <= self._position:
            raise ValueError(f"A session can only go back: give a position from 0 to {self._position}.")
        excess = self._position - position
        while excess and self._history:
            last = self._history.pop()
            if len(last) > excess:
                self._history.append(last[:-excess].clone())
            excess = max(excess - len(last), 0)
        self._position, self._held = position, min(self._held, position)

    async def setup(self) -> None:
        """Connect, and take the route that the model has now. Raises `SessionError`."""
        async with self._lock:
            if self.state == SessionState.INITIALIZING:
                self._channel = self.route.open_channel()
                try:
                    await self._persist(self._channel, None)
                except BaseException:
                    await self._channel.close()
                    self._channel = None
                    raise
                self.state = SessionState.READY
            self._ready_channel()

    async def step(self, inputs: States) -> States:
        """The last layer's states for `inputs`, which are [rows, hidden size] or [1, rows, hidden size].

        The result has the same shape and kind, in float32. A refused step changes nothing.
        """
        rows = _rows_of(inputs)
        async with self._lock:
            channel, end = self._ready_channel(), self._position + len(rows)
            if end > self.config.max_length:
                message = f"The step ends at position {end}, but max_length is {self.config.max_length}."
                raise SessionError(f"{message} Send fewer rows.", "context_length_exceeded")
            self.state, started = SessionState.ACTIVE, time.monotonic()
            try:
                outputs = await self._persist(channel, rows)
            finally:
                self.last_used, self._held = time.monotonic(), min(self._held, self._position)
                if self.state == SessionState.ACTIVE:
                    self.state = SessionState.READY
            if self.config.keep_history:
                self._history.append(rows)
            self._position = self._held = end
            self._tokens, self._steps = self._tokens + len(rows), self._steps + 1
            self._seconds += self.last_used - started
        result = torch.cat(outputs).reshape(inputs.shape)
        return result.to(inputs.device) if isinstance(inputs, torch.Tensor) else result.numpy()

    def get_stats(self) -> dict[str, float]:
        return {
            "total_tokens": self._tokens,
            "total_steps": self._steps,
            "total_latency_ms": 1000 * self._seconds,
            "retries": self._retries,
            "avg_latency_ms": 1000 * self._seconds / (self._steps or 1),
            "tokens_per_second": self._tokens / self._seconds if self._seconds else 0.0,
        }

    async def close(self) -> None:
        """Free the session's pages, once any step in hand has ended. It raises nothing."""
        async with self._lock:
            channel, self._channel, self.state = self._channel, None, SessionState.CLOSED
            self._history.clear()
        if channel:
            try:
                with suppress(SessionError, TimeoutError):
                    async with asyncio.timeout(_CLOSE_SECONDS):
                        await channel.step(self._request(None))
            finally:
                await channel.close()

    def _ready_channel(self) -> Channel:
        if self.state != SessionState.READY or self._channel is None:
            advice = "Call setup() first" if self.state == SessionState.INITIALIZING else "Start a new one"
            raise SessionError(f"The session's state is {self.state}. {advice}.")
        return self._channel

    async def _persist(self, channel: Channel, rows: torch.Tensor | None) -> list[torch.Tensor]:
        """Run `rows`, or with none only find the route. Each further try begins by finding it again."""
        failures = 0
        while True:
            try:
                if failures or rows is None:
                    await self._find(channel)
                return [] if rows is None else await self._advance(channel, rows, replay=failures > 0)
            except SessionError as error:
                if not (error.passing or _is_lost(error)) or failures == self.config.max_retries:
                    raise
                if not _is_lost(error):
                    asked = error.retry_after if error.code in ("rate_limited", "overloaded") else None
                    await asyncio.sleep(min(asked or _FIRST_PAUSE * 4 ** min(failures, 8), _LONGEST_PAUSE))
                failures, self._retries = failures + 1, self._retries + 1

    async def _find(self, channel: Channel) -> None:
        model, seconds = self.config.model_name or self._view.model, self.config.connect_timeout
        try:
            async with asyncio.timeout(seconds):
                view = await channel.find(model)
        except TimeoutError:
            message = f"No route to {model} came within {seconds:g} s. See `gpupool status`, or wait longer."
            raise SessionError(message, "timeout", passing=True) from None
        if self.state != SessionState.INITIALIZING:
            self._check_build(view.fingerprint)
        if view.workers[0].worker_id != self._view.workers[0].worker_id:
            self._name, self._held = uuid4().hex, 0
        self._view = self.route.view = view

    async def _advance(self, channel: Channel, rows: torch.Tensor, *, replay: bool) -> list[torch.Tensor]:
        """First send what the head lacks of the history. With `replay`, also if that is found out now."""
        if self._held < self._position:
            if not self.config.keep_history:
                self.state = SessionState.ERROR
                raise SessionError(
                    "The model's workers no longer hold this session, and it has no history to replay. "
                    "Start a new one, with keep_history if it should outlive them."
                )
            await self._send(channel, torch.cat(self._history)[self._held :])
        try:
            return await self._send(channel, rows)
        except SessionError as error:
            if replay and _is_lost(error):
                return await self._advance(channel, rows, replay=False)
            raise
        finally:
            self._held = min(self._held, self._position)

    async def _send(self, channel: Channel, rows: torch.Tensor) -> list[torch.Tensor]:
        outputs = []
        for piece in rows.split(max(_REQUEST_BYTES // rows[0].nbytes, 1)):
            try:
                reply = await channel.step(self._request(serialize_tensor(piece)))
            except SessionError as error:
                if _is_lost(error):
                    self._held = 0
                raise
            self._check_build(reply.fingerprint)
            outputs.append(deserialize_tensor(reply.states))
            if outputs[-1].shape != piece.shape:
                raise SessionError(f"{self._view.workers[0].name} answered with states of another shape.")
            self._held += len(piece)
        return outputs

    def _check_build(self, fingerprint: str) -> None:
        if fingerprint != self._view.fingerprint:
            self.state = SessionState.ERROR
            raise SessionError(f"The pool now runs another build of {self._view.model}. Start a new session.")

    def _request(self, states: bytes | None) -> StepRequest:
        model, head = self._view.model, self._view.workers[0].worker_id
        return StepRequest(model, head, self._name, self._held, self.config.max_length, states, self._layers)


class WorkerSession(DistributedInferenceSession):
    """Runs only the layers that one worker of a route holds."""

    def __init__(self, config: SessionConfig, route: Route, worker: WorkerInfo) -> None:
        super().__init__(config, route)
        self.worker = worker
        self._layers = worker.blocks

    async def connect(self) -> None:
        await self.setup()

    async def forward(self, inputs: States, position: int | None = None) -> States:
        """`step`, after cutting back to `position` if that is given."""
        if position is not None:
            self.position = position
        return await self.step(inputs)


def _is_lost(error: SessionError) -> bool:
    """The head holds less of the session than it should: it expired there, or the ring changed."""
    return error.code == "not_found"


def _rows_of(inputs: States) -> torch.Tensor:
    """A float32 copy in RAM, [rows, hidden size]."""
    tensor = inputs.detach() if isinstance(inputs, torch.Tensor) else torch.from_numpy(np.array(inputs))
    rows = tensor[0] if tensor.dim() == 3 and len(tensor) == 1 else tensor
    if rows.dim() != 2 or not rows.numel() or not rows.is_floating_point():
        raise SessionError(
            f"The states are {tensor.dtype} {list(tensor.shape)}. Give floating-point ones of one sequence: "
            "[rows, hidden size] or [1, rows, hidden size], with at least one row.",
            "invalid_request",
        )
    return rows.to("cpu", torch.float32, copy=True)
