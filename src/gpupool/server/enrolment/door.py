"""The WebSockets that machines dial: to join, to link, and to leave. Each checks its own credential."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

import msgspec
from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from gpupool.api.auth import credentials
from gpupool.api.errors import json_response
from gpupool.protocol.enrolment import JOIN_PATH, LEAVE_PATH, WORKER_ID, Enrolled, Join, Refusal
from gpupool.protocol.events import TaskError
from gpupool.protocol.frames import LINK_PATH
from gpupool.protocol.timing import Timing
from gpupool.server.bus import POOL, Bus, BusMessage, Presence
from gpupool.server.enrolment.roll import Enrolment
from gpupool.server.gateway import Gateway
from gpupool.transport.link import decode, encode, greet
from gpupool.transport.pieces import LinkError

log = logging.getLogger(__name__)

T = TypeVar("T")

_JOIN = msgspec.msgpack.Decoder(Join)


def door_routes(enrolment: Enrolment, bus: Bus, timing: Timing, stopping: Callable[[], bool]) -> APIRouter:
    router = APIRouter()

    @router.websocket(JOIN_PATH)
    async def join(websocket: WebSocket) -> None:
        invite = _credential(websocket)
        if refusal := await _or_refusal(enrolment.check_invite(invite)):
            return await _deny(websocket, refusal)
        await websocket.accept()
        socket = _ServerSocket(websocket)
        try:
            await greet(socket, "server", "worker", timing.silence)
            async with asyncio.timeout(timing.silence):
                request = decode(_JOIN, await socket.receive())
            await socket.send(encode(await _or_refusal(enrolment.join(invite, request))))
        except (LinkError, TimeoutError) as error:
            log.warning("A machine could not join: %s", str(error) or "it fell silent")

    @router.websocket(LEAVE_PATH)
    async def leave(websocket: WebSocket) -> None:
        worker = await _or_refusal(enrolment.authenticate(_credential(websocket)))
        if isinstance(worker, Enrolled):
            worker = await _or_refusal(enrolment.revoke(worker.id, "worker.leave"))
        if isinstance(worker, Refusal):
            return await _deny(websocket, worker)
        log.info("Worker %s (%r) left the pool", worker.id, worker.name)
        await websocket.accept()

    @router.websocket(LINK_PATH)
    async def link(websocket: WebSocket) -> None:
        worker = await _or_refusal(enrolment.authenticate(_credential(websocket)))
        if isinstance(worker, Refusal):
            return await _deny(websocket, worker)
        await websocket.accept()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(end_if_revoked(worker))
                group.create_task(keep_labels(worker))
                await Gateway(worker.id, worker.guest, _ServerSocket(websocket), bus, timing).run()
        except* LinkError as errors:
            level = logging.DEBUG if stopping() else logging.WARNING
            log.log(level, "The link to worker %s ended: %s", worker.id, errors.exceptions[0])

    async def end_if_revoked(worker: Enrolled) -> NoReturn:
        await enrolment.until_revoked(worker.id)
        raise LinkError("it is no longer in the pool")

    async def keep_labels(worker: Enrolled) -> None:
        """A worker's name and region last as long as its process, so one look for each link is enough."""
        heard: asyncio.Future[Presence] = asyncio.get_running_loop().create_future()

        def hear(news: BusMessage) -> None:
            if isinstance(news, Presence) and news.worker == worker.id and news.online and not heard.done():
                heard.set_result(news)

        async with bus.subscribe(POOL, hear):
            status = (await heard).status
        if WORKER_ID.fullmatch(worker.id):  # the server's own worker is no news
            log.info("Worker %s (%r) is linked", worker.id, status.name)
        if (status.name, status.region) != (worker.name, worker.region):
            with suppress(TaskError):  # the old labels will do until its next link
                await enrolment.rename(worker.id, status.name, status.region)

    return router


def _credential(websocket: WebSocket) -> str:
    return next(iter(credentials(websocket.headers)), "")


async def _or_refusal(work: Awaitable[T]) -> T | Refusal:
    try:
        return await work
    except TaskError as error:
        return Refusal("unavailable", str(error))


async def _deny(websocket: WebSocket, refusal: Refusal) -> None:
    status = 503 if refusal.code == "unavailable" else 403
    await websocket.send_denial_response(json_response(refusal, status))


class _ServerSocket:
    def __init__(self, websocket: WebSocket) -> None:
        self._websocket = websocket

    async def send(self, data: bytes) -> None:
        try:
            await self._websocket.send_bytes(data)
        except (WebSocketDisconnect, RuntimeError) as error:  # the latter, once uvicorn has closed it
            raise LinkError("the connection closed") from error

    async def receive(self) -> bytes:
        message = await self._websocket.receive()
        if message["type"] == "websocket.disconnect":
            raise LinkError("the connection closed")
        data: bytes | None = message.get("bytes")
        if data is None:
            raise LinkError("a message is text, not bytes")
        return data
