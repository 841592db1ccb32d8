"""All that a fault run saw from outside the pool. Times are seconds from its start."""

from typing import Literal

from msgspec import Struct

Part = Literal[
    "worker", "stage", "engine", "replica", "nats", "postgres", "worker link", "nats link", "postgres link"
]
Action = Literal["kill", "freeze", "cut", "swallow"]


class Fault(Struct):
    part: Part
    action: Action
    target: str  # a worker's name or a replica's, or the service's
    start: float
    end: float  # when it had been undone: a killed program is ready again
    away: list[str] = []  # the workers that it cut off


class Model(Struct):
    workers: list[str]
    needed: int  # any so many of them can serve it


class Answer(Struct):
    tokens: list[str] = []
    text: str = ""
    finish: str | None = None
    counted: int | None = None  # completion tokens, by its `usage`


class Stream(Struct, kw_only=True):
    question: int
    model: str
    replica: str
    began: float
    heard: float  # its latest token, or else its beginning
    ended: float
    # "left": the client hung up. "broken": the connection ended with neither an error nor `[DONE]`.
    ending: Literal["done", "left", "refused", "error", "broken", "hung"]
    answer: Answer
    message: str = ""  # of an error or a refusal
    status: int = 200
    route: list[str] = []  # that began it
    recoveries: int = 0


class Sighting(Struct):
    """A job, as some replica showed it."""

    status: str  # or "missing"
    answer: Answer | None = None
    error: str | None = None  # its code
    completed_at: str | None = None
    worker: str | None = None

    @property
    def final(self):
        return self.status in ("completed", "failed", "cancelled")


class Job(Struct, kw_only=True):
    question: int
    id: str
    accepted: float
    ended: float | None = None  # when its end was first seen
    sightings: list[Sighting] = []  # in order, less those that equal the one before


class Rebuff(Struct):
    """A call about a job that got an error's status."""

    replica: str
    began: float
    ended: float
    status: int


class Census(Struct, kw_only=True):
    """What remained while no client asked for anything."""

    at: float
    pages: dict[str, int] = {}  # in use, by the engine's worker
    tasks: dict[str, int] = {}  # running or waiting, by replica
    processes: dict[str, int] = {}  # beyond a program and its loaded engines, by the program's name
    jobs: list[str] = []  # that are listed, though no client was told of them


class History(Struct, kw_only=True):
    seed: int
    deadline: float  # for which a stream waits while no worker could go on with it
    grace: float  # after a fault is undone, in which the pool may still feel it
    models: dict[str, Model]
    expected: list[Answer] = []  # to each question, from the undisturbed pool
    faults: list[Fault] = []
    streams: list[Stream] = []
    jobs: list[Job] = []
    rebuffs: list[Rebuff] = []
    censuses: list[Census] = []
    breakdowns: list[str] = []  # a program that exited or logged a traceback; a pool that did not mend
