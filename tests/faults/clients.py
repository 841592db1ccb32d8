"""The clients of a fault run. They use only the public routes, and write down what they see."""

import asyncio
import json
import random
import string
import time
import uuid

import httpx2
from msgspec.structs import replace

from tests.faults.history import Answer, Job, Rebuff, Sighting, Stream

QUESTIONS = 24
_STREAMERS, _SUBMITTERS = 5, 2  # for each model
_LEAVING = 0.1  # the share of streams whose client hangs up
_PAUSE = 0.25  # seconds after a failure


def question(seed, number):
    """Even ones are chats, and odd ones completions. Most are sampled, and some end in a true `stop`."""
    chance = random.Random(f"{seed} {number}")
    text = "".join(chance.choices(string.ascii_letters, k=chance.randint(10, 80)))
    body = {"prompt": text} if number % 2 else {"messages": [{"role": "user", "content": text}]}
    body |= {
        "max_tokens": chance.randint(40, 100),
        "seed": chance.getrandbits(32),
        "top_p": 0.95,
        "top_k": 100,
    }
    body |= {"temperature": chance.choice((0, 0.8, 1.0, 1.2)), "frequency_penalty": chance.choice((0.2, 1.0))}
    return body | (
        {"stop": chance.sample(string.ascii_letters, 5)} if number % 3 == 0 else {"ignore_eos": True}
    )


class Clients:
    def __init__(self, http, urls, history, patience):
        """`urls` are by replica. A stream or a job that takes more than `patience` seconds is given up."""
        self.http, self.urls, self.history, self.patience = http, urls, history, patience
        self.chance, self.resting, self._started = random.Random(history.seed), False, time.monotonic()

    def now(self):
        return time.monotonic() - self._started

    async def learn_answers(self):
        streams = await asyncio.gather(*(self.stream("whole", number) for number in range(QUESTIONS)))
        assert all(each.ending == "done" and not each.recoveries for each in streams), streams
        self.history.expected = [each.answer for each in streams]

    async def keep_busy(self):
        """Until `resting` is set, and all that they have begun has ended."""
        self.resting = False
        async with asyncio.TaskGroup() as group:
            for model in self.history.models:
                for loop in [self._keep_streaming] * _STREAMERS + [self._keep_submitting] * _SUBMITTERS:
                    group.create_task(loop(model))

    async def stream(self, model, number, leave_at=None):
        replica, now = self.chance.choice(list(self.urls)), self.now()
        seen = Stream(
            question=number,
            model=model,
            replica=replica,
            began=now,
            heard=now,
            ended=now,
            ending="broken",
            answer=Answer(),
        )
        path, scores = ("completions", 0) if number % 2 else ("chat/completions", True)
        body = question(self.history.seed, number) | {"model": model, "logprobs": scores, "stream": True}
        body["stream_options"] = {"include_usage": True}
        try:
            async with (
                asyncio.timeout(self.patience),
                self.http.stream("POST", f"{self.urls[replica]}/v1/{path}", json=body) as reply,
            ):
                await self._read(reply, seen, leave_at)
        except TimeoutError:
            seen.ending = "hung"
        except httpx2.TransportError as error:
            seen.message = repr(error)
        seen.ended = self.now()
        return seen

    async def review_jobs(self):
        """See every job again on every replica. Gives the ids of those that no client was told of."""
        strangers = set()
        for url in self.urls.values():
            listed, page = {}, {"has_more": True}
            while page["has_more"]:
                query = {"limit": 100} | ({"after": list(listed)[-1]} if listed else {})
                page = (await self.http.get(f"{url}/api/v1/jobs", params=query)).raise_for_status().json()
                listed |= {each["job_id"]: each for each in page["data"]}
            for job in self.history.jobs:
                self._note(job, listed.pop(job.id, None))
            strangers |= listed.keys()
        return sorted(strangers)

    async def _keep_streaming(self, model):
        while not self.resting:
            leave_at = self.chance.randint(1, 30) if self.chance.random() < _LEAVING else None
            self.history.streams.append(
                seen := await self.stream(model, self.chance.randrange(QUESTIONS), leave_at)
            )
            await asyncio.sleep(_PAUSE * (seen.ending not in ("done", "left")))

    async def _read(self, reply, seen, leave_at):
        if reply.is_error:
            seen.ending, seen.status, seen.message = (
                "refused",
                reply.status_code,
                (await reply.aread()).decode(),
            )
            return
        seen.route = reply.headers["X-Gpupool-Route"].split(",")
        async for line in reply.aiter_lines():
            if line == "data: [DONE]" and seen.ending != "error":
                seen.ending = "done"
            elif line.startswith("data: {"):
                self._take(json.loads(line.removeprefix("data: ")), seen)
            if leave_at and len(seen.answer.tokens) >= leave_at:
                seen.ending = "left"
                return

    def _take(self, chunk, seen):
        answer = seen.answer
        if "error" in chunk:
            seen.ending, seen.message = "error", chunk["error"]["message"]
        if chunk.get("usage"):
            answer.counted, seen.recoveries = (
                chunk["usage"]["completion_tokens"],
                chunk["gpupool"]["recoveries"],
            )
        for choice in chunk.get("choices", ()):
            scores = choice["logprobs"] or {}
            answer.tokens += scores.get("tokens") or [each["token"] for each in scores.get("content", ())]
            answer.text += choice["delta"].get("content", "") if "delta" in choice else choice["text"]
            answer.finish = choice["finish_reason"] or answer.finish
            seen.heard = self.now()

    async def _keep_submitting(self, model):
        while not self.resting:
            number = self.chance.randrange(0, QUESTIONS, 2)
            body = {"type": "llm", "params": question(self.history.seed, number) | {"model": model}}
            once, began = {"Idempotency-Key": uuid.uuid4().hex}, self.now()
            while (reply := await self._call("POST", "", json=body, headers=once)) is None or reply.is_error:
                if self.now() > began + self.patience:
                    self.history.breakdowns.append(f"No replica took a job from {began:.1f} s on")
                    return
            self.history.jobs.append(
                job := Job(question=number, id=reply.json()["job_id"], accepted=self.now())
            )
            self._note(job, reply.json())
            while job.ended is None and self.now() < job.accepted + self.patience:
                if (reply := await self._call("GET", f"/{job.id}", params={"wait": 2})) is not None:
                    self._note(job, None if reply.is_error else reply.json())

    async def _call(self, method, path, **options):
        """The reply of some replica, if it is a success or a 404."""
        replica, began = self.chance.choice(list(self.urls)), self.now()
        try:
            reply = await self.http.request(method, f"{self.urls[replica]}/api/v1/jobs{path}", **options)
        except httpx2.TransportError:
            reply = None
        if reply is not None and reply.is_error:
            self.history.rebuffs.append(Rebuff(replica, began, self.now(), reply.status_code))
        if reply is None or reply.is_error:
            await asyncio.sleep(_PAUSE)
        return reply if reply is not None and reply.status_code in (200, 404) else None

    def _note(self, job, view):
        seen = Sighting(view["status"] if view else "missing")
        if seen.final:
            job.ended = job.ended or self.now()
            error = view["error"] and view["error"]["code"]
            seen = replace(seen, error=error, completed_at=view["completed_at"], worker=view["worker_id"])
            if result := view["result"]:
                counted = result["usage"]["completion_tokens"]
                seen.answer = Answer([], result["response"], result["finish_reason"], counted)
        if job.sightings[-1:] != [seen]:
            job.sightings.append(seen)
