"""The jobs API as a client calls it, on the rig's server and scripted engines."""

import asyncio
import json

from gpupool.worker.control import request as ask_worker

JOBS = "/api/v1/jobs"
STALL = {"tokens": 9, "fault": "stall", "at": 2}


def counted(tokens):
    return "".join(f"{token} " for token in range(tokens))


def request(script=None, params=None, **fields):
    messages = [{"role": "user", "content": json.dumps(script or {"tokens": 3})}]
    return {"type": "llm", "params": {"messages": messages} | (params or {})} | fields


async def submit(rig, script=None, params=None, *, headers=None, **fields):
    reply = await rig.http.post(JOBS, json=request(script, params, **fields), headers=headers)
    assert reply.status_code == 200, reply.text
    return reply.json()


async def show(rig, job, headers=None, **query):
    return (await rig.http.get(f"{JOBS}/{job['job_id']}", params=query, headers=headers)).json()


async def ended(rig, job, headers=None):
    return await show(rig, job, headers, wait=50)


async def eventually(fetch, condition):
    """What `fetch` gives, once that meets the condition."""
    async with asyncio.timeout(50):
        while not condition(found := await fetch()):  # noqa: ASYNC110 (it is seen only through the API)
            await asyncio.sleep(0.01)
    return found


async def begun(rig, job, headers=None):
    return await eventually(lambda: show(rig, job, headers), lambda seen: seen["worker_id"])


async def new_key(rig, **limits):
    """Its id, and the headers that present it."""
    made = (await rig.http.post("/api/v1/keys", json={"name": "other"} | limits)).raise_for_status().json()
    return made["id"], {"Authorization": f"Bearer {made['key']}"}


async def control(rig, command, name="one"):
    await asyncio.to_thread(ask_worker, rig.data(name), command)


def started(rig):
    """The ids of the jobs that engines were given, in order."""
    return [task_id.rpartition("-")[0] for task_id in rig.journal("submitted")]


def refusal(reply):
    return reply.status_code, reply.json()["error"]["code"]
