"""The yardstick of `scale.py`: a FastAPI route that streams chat chunks of gpupool's shape, and no more."""

import asyncio
import json
import socket
import sys
from collections.abc import AsyncIterator

import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from scale_workers import TOKEN

from gpupool.host.crowds import prepare_for_crowds

app = FastAPI()
_HEAD = {
    "id": "chatcmpl-" + "0" * 32,
    "object": "chat.completion.chunk",
    "created": 1_800_000_000,
    "model": "model",
    "system_fingerprint": "scripted",
}


async def _chunks() -> AsyncIterator[str]:
    while True:
        choice = {"index": 0, "delta": {"content": TOKEN}, "logprobs": None, "finish_reason": None}
        yield f"data: {json.dumps(_HEAD | {'choices': [choice]}, separators=(',', ':'))}\n\n"
        await asyncio.sleep(0)  # else one stream would shut out all the others


@app.post("/v1/chat/completions")
async def chat() -> StreamingResponse:
    return StreamingResponse(_chunks(), media_type="text/event-stream")


if __name__ == "__main__":
    prepare_for_crowds()  # as gpupool does
    config = uvicorn.Config(app, access_log=False, log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
