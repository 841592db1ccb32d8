"""The reconciler's decision among make-believe workers, which do as they are told a second later."""

import dataclasses

from msgspec.structs import replace

from gpupool.modelspec.footprint import Footprint
from gpupool.modelspec.outline import Outline
from gpupool.protocol.assignments import Capacity, Card
from gpupool.protocol.frames import Assign, Lending, Load, ModelStatus, Status
from gpupool.protocol.models import EngineInfo
from gpupool.protocol.rings import BlockRange, Part, RingReport
from gpupool.protocol.timing import Timing
from gpupool.server.bus import Presence
from gpupool.server.models.decision import decide, preview
from gpupool.server.models.entry import PoolModel
from gpupool.server.models.state import Memory, Snapshot, Use

GB = 2**30
LAYERS = 12  # of 1 GB each, and the head takes no more than its layers


def outline(layers=LAYERS, kind="llm", whole_only=None):
    def sized(each):
        return Footprint((each,) * layers, 0, 4096, 0, whole_only=whole_only, hidden=1024, layer_flops=each)

    return Outline(kind, "llama", "bfloat16", sized(GB), {"int8": sized(GB // 2)}, layers * GB, "commit")


class Machine:
    def __init__(self, name, gb, *, guest=False, pins=(), weights="same", types=("llm",), **capacity):
        cards = tuple(Card(n, "cuda", int(each * GB), 1e11, 1e13) for n, each in enumerate(_listed(gb)))
        self.name, self.guest, self.weights = name, guest, weights
        self.capacity = None if pins else Capacity(types, cards, **capacity)
        self.lending, self.links, self.loads, self.failure = Lending(), 0, 0, None
        self.assign, self.models = Assign(""), {}
        for layers in pins:
            self.load(ModelStatus("m", None, "idle", layers=BlockRange(*layers)))

    @property
    def presence(self):
        status = Status(self.name, "here", tuple(self.models.values()), self.lending, self.name)
        status = replace(status, assign=self.assign.id, capacity=self.capacity)
        return Presence(self.name, f"link.{self.name}.{self.links}", 1.0, status, guest=self.guest)

    def load(self, status):
        self.loads += 1
        part = status.layers and Part(status.layers, LAYERS, 4096, self.weights)
        info = EngineInfo(status.model, status.alias, "cuda", "tuned", 4096, 8, 0, "build", part)
        self.put(replace(status, state="ready", info=info, run=self.loads, ring=None))

    def put(self, status):
        self.models[status.model, status.layers] = status

    def obey(self, assign):
        self.assign, wanted = assign, {(each.model, each.layers): each for each in assign.models}
        self.models = {key: each for key, each in self.models.items() if key in wanted or not each.assigned}
        for key, each in wanted.items():
            known = self.models.get(key)
            if not known or known.assigned:
                known = known or ModelStatus(
                    each.model, each.alias, "idle", type=each.type, layers=each.layers
                )
                self.put(known := replace(known, assigned=replace(each, ring=None)))
                if self.failure:
                    self.put(
                        replace(known, state="failed", problem=self.failure, denied="gated" in self.failure)
                    )
                elif each.loaded and known.state != "ready":
                    self.load(known)
            report = self.models[key].ring
            if each.ring and (not report or report.epoch < each.ring.epoch):
                self.put(replace(self.models[key], ring=RingReport(each.ring.epoch, "closed")))

    def nudge(self, frame):
        for each in [each for each in self.models.values() if each.model == frame.model]:
            self.load(each) if isinstance(frame, Load) else self.put(replace(each, state="idle", ring=None))

    def complain(self, suspect, problem="it returned NaN"):
        for each in [each for each in self.models.values() if each.ring]:
            self.put(replace(each, ring=RingReport(each.ring.epoch, "broken", suspect, problem)))

    def holds(self, model="m", state="ready"):
        found = [each for each in self.models.values() if (each.model, each.state) == (model, state)]
        return [(each.layers.start, each.layers.end) if each.layers else "all" for each in found]


def _listed(value):
    return value if isinstance(value, tuple) else (value,)


class World:
    def __init__(self, **sizes):
        self.now, self.machines, self.models, self.uses, self.busy = 1e9, {}, {}, {}, {}
        self.restart()
        self.now += 100
        for name, gb in sizes.items():
            self.join(name, gb)

    def restart(self):
        self.memory, self.started_at, self.uses = Memory(), self.now, {}
        for machine in self.machines.values():
            machine.links += 1

    def join(self, name, gb=0, **traits):
        self.machines[name] = Machine(name, gb, **traits)
        return self.machines[name]

    def lose(self, name):
        return self.machines.pop(name)

    def add(self, name="m", *, shape=None, **options):
        self.models[name] = PoolModel(name, shape or outline(), self.now, **options)
        return self.run(4)

    def unload(self, name="m"):
        self.models[name] = dataclasses.replace(self.models[name], unloaded_at=self.now)

    @property
    def snapshot(self):
        workers = {name: machine.presence for name, machine in self.machines.items()}
        return Snapshot(
            (*self.models.values(),), workers, dict(self.uses), Timing(), self.started_at, b"seed"
        )

    def plan(self, shape=None, **options):
        model = PoolModel("m", shape or outline(), self.now, **options)
        return preview(model, self.snapshot, self.memory, self.now)

    def run(self, seconds=1, step=1):
        """`busy` holds the models that tasks want meanwhile, and whether those are live."""
        for _ in range(0, seconds, step):
            self.now += step
            for name, live in self.busy.items():
                self.uses[name] = Use(self.now, self.now if live else 0.0)
            self.memory, self.catalogue, nudges = decide(self.snapshot, self.memory, self.now)
            for machine in self.machines.values():
                link = machine.presence.link
                machine.obey(self.memory.sent[link])
                for frame in [frame for to, frame in nudges if to == link]:
                    machine.nudge(frame)
        return self

    def view(self, name="m"):
        return next(each for each in self.catalogue.models if each.model == name)

    def route(self, name="m"):
        """The workers of its closed ring."""
        return [member.worker for ring in self.view(name).rings if ring.closed for member in ring.members]

    @property
    def loads(self):
        return {name: machine.loads for name, machine in self.machines.items()}
