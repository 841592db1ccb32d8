"""The snapshot of the pool, and its guess at what each engine has cached."""

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpupool.protocol.tasks import ChatPrompt, Message, TextPrompt
from gpupool.server.dispatch.choice import eligible, has_room, room
from gpupool.server.dispatch.demand import Needs
from gpupool.server.dispatch.machine import Machine
from gpupool.server.dispatch.pool import SHORTLIST, Pool
from gpupool.server.dispatch.prefixes import Prefixes, marks
from tests.server.dispatch.puppets import presence
from tests.server.dispatch.test_choice import NEEDS, OFFERS


def test_a_replaced_connection_cannot_speak_for_its_worker():
    pool, old = Pool(patience=3), presence()
    assert pool.hear(old)
    assert pool.hear(new := replace(old, link="new", since=2.0))
    assert not pool.hear(replace(old, online=False))
    assert pool.workers == [new]


def test_a_worker_expires_only_after_unbroken_silence():
    pool = Pool(patience=2)
    pool.hear(presence())
    assert [pool.beat(), pool.beat(), pool.hear(presence())] == [[], [], None]
    assert [pool.beat(), pool.beat(), pool.beat()] == [[], [], [presence(online=False)]]


@given(NEEDS, st.lists(st.tuples(st.sampled_from("abcdefghijklmnop"), OFFERS), max_size=30))
def test_the_shortlist_is_empty_only_if_no_worker_suits(needs, reports):
    pool = Pool(patience=2)
    for name, each in reports:
        pool.hear(replace(each.worker, worker=name))

    def suits(offer):
        return eligible(needs, offer) and has_room(offer, needs.lane)

    found, everyone = set(pool.shortlist(needs, suits)), set(filter(suits, pool.offers()))
    assert found <= everyone
    assert len(found) >= min(len(everyone), SHORTLIST)


def test_a_large_pool_is_not_searched_and_its_nearest_worker_is_still_found():
    pool, examined = Pool(patience=2), []
    for number in range(500):
        pool.hear(presence(f"far {number}", region="oceania", guest=number < 250))
    pool.hear(presence("near", region="europe-east"))
    found = pool.shortlist(Needs("m", region="europe-west"), lambda offer: not examined.append(offer))
    assert "near" in [offer.worker.worker for offer in found]
    assert len(examined) <= 2 * SHORTLIST


@given(NEEDS, st.lists(st.tuples(st.sampled_from("abcdef"), OFFERS, st.integers(0, 9)), max_size=20))
def test_a_sample_of_each_sort_answers_for_the_whole_pool(needs, reports):
    pool, needs = Pool(patience=2), needs._replace(fingerprint=None)
    for name, each, sequences in reports:
        pool.hear(replace(each.worker, worker=name))
        for offer in pool.machines[name].offers.values():
            offer.count("live", 1, sequences)
        pool.rerank(pool.machines[name])
    everyone = [offer for offer in pool.offers() if eligible(needs, offer)]
    assert pool.sorts.room(needs) == sum(room(offer, needs.lane) for offer in everyone)
    samples = [offer for offer in pool.sorts.samples() if eligible(needs, offer)]
    assert {(each.ready, each.context) for each in samples} == {
        (each.ready, each.context) for each in everyone
    }


def test_workers_that_are_alike_make_one_sort():
    pool = Pool(patience=2)
    for number in range(500):
        pool.hear(presence(f"worker {number}", online=number > 9))
    assert len(list(pool.sorts.samples())) == 2
    assert pool.sorts.room(Needs("m", lane="job")) == 490 * 8


def chat(*texts):
    return ChatPrompt(tuple(Message("user", text) for text in texts))


def test_a_prefix_is_found_under_its_own_key_while_its_engine_runs():
    prefixes, machine = Prefixes(), Machine(presence())
    offer, document = machine.offers["M"], "word " * 1024
    prefixes.remember(marks(chat(document + "Why?", "Go on."), "m", "key"), offer)
    for prompt, key, expected in (
        (chat(document + "Why?", "Go on.", "More."), "key", {offer: 1290}),
        (chat(document + "Who?"), "key", {offer: 1280}),
        (chat("!" + document), "key", {}),
        (chat(document + "Why?"), "another key", {}),
    ):
        assert prefixes.cached(marks(prompt, "m", key)) == expected
    machine.follow(presence(state="loading"))
    machine.follow(presence())
    assert prefixes.cached(marks(chat(document), "m", "key")) == {}


def test_the_memory_of_prefixes_is_bounded_and_keeps_the_newest():
    prefixes, offer = Prefixes(capacity=300), Machine(presence()).offers["M"]
    for number in range(5):
        prefixes.remember(latest := marks(TextPrompt(str(number) * 10**6), "m", "key"), offer)
    assert len(prefixes) == 300
    assert prefixes.cached(latest) == {offer: latest[-1].tokens}
