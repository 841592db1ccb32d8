"""Calling the nearest worker itself, with a ticket from the server."""

import logging
import time
from dataclasses import dataclass, replace
from typing import Any

from gpupool.client.address import Address, api_url
from gpupool.client.errors import JobFailedError, RefusedError, RequestError, WaitTimeoutError
from gpupool.client.session import Session
from gpupool.client.waiting import Deadline
from gpupool.client.wire import Wire
from gpupool.protocol.job_kinds import JOB_KINDS
from gpupool.protocol.jobs import JobRequest
from gpupool.protocol.tickets import NEAREST_PATH, InferenceReply, InferenceRequest, Nearest, url_reach

log = logging.getLogger(__name__)

_REST_SECONDS = 30  # after a worker could not be called, so that each call does not wait to learn it again
_GRACE_SECONDS = 10  # for a worker to report that the run's time is up
_FINAL = ("invalid_request", "context_length_exceeded", "engine_error", "timeout")  # on any worker

_Need = tuple[str, str | None, str | None]  # a job's type, model and region


@dataclass(frozen=True)
class _Lead:
    worker: Nearest | None  # None: go through the server
    good_until: float


class DirectCalls:
    def __init__(self, server: Session) -> None:
        self._server = server
        self._leads: dict[_Need, _Lead] = {}
        self._wires: dict[str, Wire] = {}  # by the worker's URL

    async def nearest(self, job_type: str, model: str | None, region: str | None) -> Nearest:
        return await self._server.request(
            "GET",
            NEAREST_PATH,
            Nearest,
            query={"job_type": job_type, "model": model, "region": region},
            retry=False,
        )

    async def run(self, job: JobRequest, deadline: Deadline) -> dict[str, Any] | None:
        """The job's result, or None if the server should be asked instead."""
        model = job.params.get("model")
        need = job.type, None if model is None else str(model), job.region
        try:
            worker = await self._worker(need)
            if worker is None or (job.allow_cross_region is False and job.region != worker.region):
                return None
            reply = await self._call(worker, job, deadline)
        except RequestError as error:
            if not deadline.left:
                message = f"The direct call has not ended within {deadline.seconds:g} s, and is dropped."
                raise WaitTimeoutError(message) from error
            log.info("A direct call goes through the server instead: %s", error)
            if isinstance(error, RefusedError):
                self._leads.pop(need, None)
            else:
                self._leads[need] = _Lead(None, time.monotonic() + _REST_SECONDS)
            return None
        if reply.error_code in _FINAL:
            raise JobFailedError(f"The direct call failed: {reply.error}", reply.error_code)
        if not reply.success:
            log.info("A direct call goes through the server instead: %s", reply.error)
            self._leads.pop(need, None)
        return reply.result

    async def close(self) -> None:
        for wire in self._wires.values():
            await wire.close()

    async def _worker(self, need: _Need) -> Nearest | None:
        lead = self._leads.get(need)
        if lead is None or time.monotonic() >= lead.good_until:
            worker = await self.nearest(*need)
            # Only beside the server does a loopback address mean the worker's machine.
            reachable = ("network", "machine") if self._server.address.on_this_machine else ("network",)
            if url_reach(worker.direct_url) not in reachable:
                raise RequestError(f"{worker.direct_url!r:.200} is not a URL that this machine can call")
            lead = self._leads[need] = _Lead(worker, time.monotonic() + worker.expires_in / 2)
        return lead.worker

    async def _call(self, worker: Nearest, job: JobRequest, deadline: Deadline) -> InferenceReply:
        address = Address(api_url(f"{worker.direct_url}/v1"))
        if worker.direct_url not in self._wires:
            self._wires[worker.direct_url] = type(self._server.wire)(address)
        seconds = deadline.allow((job.timeout_seconds or _longest_default(job)) + _GRACE_SECONDS)
        session = Session(replace(address, key=worker.ticket), self._wires[worker.direct_url], seconds, 0)
        body = InferenceRequest(job.type, job.params, job.timeout_seconds)
        return await session.request("POST", "/inference", InferenceReply, body=body)


def _longest_default(job: JobRequest) -> float:
    """No less than the timeout that a worker gives a job which names none."""
    size = sum(len(value) for value in job.params.values() if isinstance(value, str))
    return max(kind.default_timeout(size) for kind in JOB_KINDS.values())
