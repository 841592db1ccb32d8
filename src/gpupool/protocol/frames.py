"""What a server and a worker say to each other over their link.

Any frame about a task may be lost on the way, so each is safe to repeat, and something repeats it:

- `Submit`, when the worker answers a `Credit` with "unknown";
- `Credit`, whenever the task is quiet;
- a final event, until `Release`;
- `Release`, until the worker answers "ended" or `Timing.silence` passes, and at each later event;
- `Load`, while a task waits for the model;
- `Assign`, until a `Status` carries its id.

Other events are sent once. Their indexes show a gap.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpupool.protocol.assignments import Assignment, Capacity, Download, Label, ModelName
from gpupool.protocol.events import Event
from gpupool.protocol.lanes import Lane
from gpupool.protocol.media import ModelType
from gpupool.protocol.models import EngineInfo
from gpupool.protocol.rings import BlockRange, Hop, Peer, Ping, Pong, Reaches, Ring, RingReport
from gpupool.protocol.tasks import Task

PROTOCOL_VERSION = 3
LINK_PATH = "/api/v1/link"
WINDOW = 256  # events that a worker may send beyond those that the client has taken

AttemptId = tuple[str, int]  # a task's id, and the attempt's number


class Hello(Struct, frozen=True, tag="hello"):
    """Each side's first message. Its shape is the same in every version."""

    version: int


class Submit(Struct, frozen=True, tag="submit"):
    """Start a task, with a credit of `WINDOW` events."""

    task: Task
    epoch: int | None = None  # of the ring that was chosen for it. A head in another ring declines

    @property
    def attempt(self) -> AttemptId:
        return self.task.id, self.task.attempt


class Credit(Struct, frozen=True, tag="credit"):
    """Allow events with an index below `limit`. Answered by `Standing`."""

    attempt: AttemptId
    limit: int


class Release(Struct, frozen=True, tag="release"):
    """Cancel an attempt, or acknowledge its final event. Answered by `Standing`."""

    attempt: AttemptId


class Standing(Struct, frozen=True, tag="standing"):
    """What the worker knows of an attempt."""

    attempt: AttemptId
    state: Literal["unknown", "held", "ended"]


class Events(Struct, frozen=True, tag="events"):
    events: list[Event]


class ModelStatus(Struct, frozen=True):
    model: ModelName
    alias: ModelName | None
    state: Literal["idle", "loading", "ready", "failed"]  # idle: not loaded, and a `Load` would load it
    info: EngineInfo | None = None  # from the latest load that worked
    problem: str | None = None  # why it failed
    type: ModelType = "llm"
    layers: BlockRange | None = None  # those that it holds or is to hold. None: the whole model
    assigned: Assignment | None = None  # less its ring. None: it is the worker's own
    run: int = 0  # rises each time its engine starts, and so has lost its place in any ring
    ring: RingReport | None = None  # of the latest ring that this run was given
    download: Download | None = None  # while its files arrive
    denied: bool = False  # it failed since the hub will not give it to this machine's HF_TOKEN
    expected_context: Annotated[int, Meta(ge=0, le=2**31)] | None = None  # tokens, going by its files

    @property
    def context(self) -> int | None:
        """None until it has been loaded, or its files have been read."""
        return self.info.context if self.info else self.expected_context

    @property
    def takes_tasks(self) -> bool:
        """Whether it is a whole model or a head."""
        return self.layers is None or self.layers.start == 0

    @property
    def names(self) -> tuple[str, ...]:
        """What a request may call it. The first is its name in a `Submit`."""
        return (self.alias, self.model) if self.alias else (self.model,)


class Load(Struct, frozen=True, tag="load"):
    """Ask for an idle model. Only a live request may put out a model that is in live use."""

    model: str
    lane: Lane


class Unload(Struct, frozen=True, tag="unload"):
    """Put out a pool model that was loaded on demand. Its live requests get a while to finish."""

    model: str


class Assign(Struct, frozen=True, tag="assign"):
    """All that the server wants a worker to hold. It replaces the last, and outlasts the link."""

    id: Label  # differs whenever the rest does
    models: Annotated[tuple[Assignment, ...], Meta(max_length=1024)] = ()
    empty_pool: bool = False  # the admin has added no model, so a worker may offer one of its own choice

    @property
    def rings(self) -> tuple[Ring, ...]:
        return tuple(each.ring for each in self.models if each.ring)


class Hardware(Struct, frozen=True):
    system: str
    processor: str
    cores: int
    ram_bytes: int
    cards: tuple[tuple[str, int], ...] = ()  # each one's name, and its memory in bytes


class Lending(Struct, frozen=True):
    """Whether the owner lends the machine now. Only the worker decides; this lets dispatch plan."""

    state: Literal["online", "paused", "draining"] = "online"
    reason: str | None = None  # why not, in words
    ends_in: float | None = None  # seconds from this report to the end of the owner's hours
    seats: int | None = None  # tasks at once, if the owner set a limit


class Direct(Struct, frozen=True):
    url: str
    secret: bytes  # signs the tickets that this worker honours


class Status(Struct, frozen=True, tag="status"):
    """All that a worker says of itself. It is sent on connecting, and at each change."""

    name: Label
    region: Label
    models: Annotated[tuple[ModelStatus, ...], Meta(max_length=1024)]
    lending: Lending = Lending()
    boot: Label = ""  # new each time the worker starts, which tells a lost link from a lost worker
    hardware: Hardware | None = None
    country: str | None = None
    city: str | None = None
    direct: Direct | None = None
    assign: Label = ""  # the id of the `Assign` that `models` reflects
    capacity: Capacity | None = None  # None: it names its own models, or has not yet measured itself
    peer: Peer | None = None  # None: it holds no layers, or takes hops only by relay
    reaches: Reaches = Reaches()


ToWorker = Submit | Credit | Release | Load | Unload | Assign | Hop | Ping | Pong
ToServer = Events | Standing | Status | Hop | Ping | Pong
