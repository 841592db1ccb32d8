"""Which queued jobs start next."""

from gpupool.server.jobs.ledger import Queue
from gpupool.server.jobs.turns import BATCH_TURN, Turns


def queue(name, key=None, lane="job", model="m"):
    return Queue(name, key or name, lane, model)


class Desk:
    """Queues of the given priorities, or else of endless jobs."""

    def __init__(self, *queues, **priorities):
        seqs = iter(range(10**6))
        self.waiting = {
            each: [(-p, next(seqs)) for p in priorities.get(each.id, [0] * 99)] for each in queues
        }
        self.turns, self.peeked = Turns(), []
        self.turns.keep(queues)

    def peek(self, queue, count):
        self.peeked.append(queue.id)
        return self.waiting[queue][:count]

    def start(self, room=0, **rooms):
        rooms = {each: free for each in self.waiting if (free := rooms.get(each.id, room))}
        chosen = self.turns.choose(rooms, self.peek).values()
        for each in chosen:
            del self.waiting[each][0]
        return "".join(each.id for each in chosen)


def test_keys_take_turns_across_rounds_whatever_their_priorities():
    desk = Desk(queue("a"), queue("b"), queue("c"), a=[9] * 9, c=[0])
    assert [desk.start(room) for room in (1, 1, 3, 1)] == ["a", "b", "cab", "a"]


def test_a_key_has_one_turn_for_all_its_queues_and_spends_it_by_priority():
    desk = Desk(queue("a", "k"), queue("A", "k"), queue("b"), a=[3, 1], A=[2])
    assert desk.start(6) == "abAbab"


def test_each_model_has_its_own_room_and_only_the_key_in_turn_is_read():
    desk = Desk(queue("a"), queue("b"), queue("c", model="other"))
    assert (desk.start(1), desk.peeked) == ("ac", ["a", "c"])


def test_turns_in_one_region_cost_none_in_another():
    desk = Desk(queue("e", "k"), queue("w", "k"), queue("b"))
    west = []
    for _ in range(4):
        assert desk.start(e=1) == "e"
        west += desk.start(w=1, b=1)
    assert west == ["w", "b", "w", "b"]


def test_jobs_go_before_batch_lines_but_do_not_starve_them():
    desk = Desk(queue("b", lane="batch"), queue("j"))
    assert "".join(desk.start(1) for _ in range(2 * BATCH_TURN)) == ("j" * (BATCH_TURN - 1) + "b") * 2
