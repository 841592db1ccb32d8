"""Tasks that must run alone, and telling a stuck engine from one that has set batch lines aside."""

from hypothesis import given
from hypothesis import strategies as st

from gpupool.protocol.events import Accepted, Event, Output
from gpupool.protocol.frames import Submit
from gpupool.protocol.tasks import GenerateTask, Sampling
from gpupool.protocol.timing import Timing
from gpupool.worker.workload import Workload

TIMING = Timing(beat=1, load_wait=12, stuck=5, stuck_per_token=0)  # a turn is three beats


class Engine:
    def __init__(self):
        self.inside, self.ends = {}, {}
        self.work = Workload(self.obey, self.deliver, TIMING)

    def obey(self, command):
        if isinstance(command, Submit):
            self.inside[command.task.id] = command.task
            assert len(self.inside) == 1 or not any(task.alone for task in self.inside.values())
        else:
            del self.inside[command.task]

    def deliver(self, events):
        for event in events:
            if event.final:
                assert event.task not in self.ends
                self.ends[event.task] = getattr(event.body, "code", "done")

    def add(self, name, lane="live", alone=False):
        self.work.add(GenerateTask(name, "model", (), lane=lane, alone=alone))

    def answer(self, name, last=False):
        if last:
            del self.inside[name]
        self.work.hear([Event(name, 0, 0, Accepted((), Sampling(), "")), Event(name, 0, 1, Output((), last))])


def test_a_lone_task_waits_for_those_before_it_and_later_ones_wait_for_it():
    engine = Engine()
    for name in ("first", "lone", "later", "latest"):
        engine.add(name, alone=name == "lone")
    for inside in (["first"], ["lone"], ["later", "latest"]):
        assert list(engine.inside) == inside
        engine.answer(inside[0], last=True)


def test_batch_lines_make_way_for_a_lone_task_at_once_and_a_chat_passes_between_lone_lines():
    engine = Engine()
    engine.add("line", "batch")
    engine.add("one", "batch", alone=True)
    assert engine.ends == {"line": "interrupted"}
    engine.add("two", "batch", alone=True)
    engine.add("chat")
    for name in ("one", "chat", "two"):
        assert list(engine.inside) == [name]
        engine.answer(name, last=True)


def test_an_endless_answer_holds_others_up_for_one_turn_once_it_has_begun():
    for alone in (False, True):
        engine = Engine()
        engine.add("endless", alone=alone)
        engine.add("next", alone=not alone)
        for _ in range(4):
            engine.work.beat()
        assert not engine.ends
        engine.answer("endless")
        engine.work.beat()
        assert (engine.ends, list(engine.inside)) == ({"endless": "interrupted"}, ["next"])


def test_a_crash_is_blamed_only_on_those_that_were_inside():
    engine = Engine()
    engine.add("inside")
    engine.add("waiting", alone=True)
    engine.work.crashed()
    assert engine.ends == {"inside": "engine_crashed", "waiting": "interrupted"}


def test_a_line_that_is_set_aside_is_not_a_stuck_engine():
    engine = Engine()
    engine.add("line", "batch")
    for name in "abcd":  # each is given up in its prefill, so that the engine says nothing for long
        engine.add(name)
        assert not any(engine.work.beat() for _ in range(4))
        engine.work.cancel(name)
    assert [engine.work.beat() for _ in range(6)] == [False] * 5 + [True]


@given(
    st.lists(st.tuples(st.sampled_from(["live", "job", "batch", "finish", "cancel", "beat"]), st.booleans()))
)
def test_whatever_happens_a_lone_task_is_alone_and_every_task_ends_once(steps):
    engine, names = Engine(), []
    for number, (step, flag) in enumerate(steps):
        if step == "beat":
            engine.work.beat()
        elif step == "cancel" and names:
            engine.work.cancel(name := names.pop(-flag))
            engine.ends.pop(name, None)
        elif step == "finish" and engine.inside:
            engine.answer(next(iter(engine.inside)), last=flag)
        elif step in ("live", "job", "batch"):
            names.append(str(number))
            engine.add(str(number), step, alone=flag)
    while engine.inside:
        engine.answer(next(iter(engine.inside)), last=True)
    assert (set(engine.ends), engine.work.lanes.total()) == (set(names), 0)
