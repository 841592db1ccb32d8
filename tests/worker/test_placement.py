"""Dividing memory among models, and choosing which make way."""

from hypothesis import given
from hypothesis import strategies as st

from gpupool.worker.placement import Claim, Share, Space, Tenant, make_way, place


def space(*cards, overhead=0, cap=None, greedy=True):
    return Space(dict(enumerate(cards)), overhead, cap, 0, greedy)


def place_all(needs, room):
    held = {}
    for number, need in enumerate(needs):
        others = [each for other, each in enumerate(needs) if other != number and other not in held]
        if share := place(Claim(need), list(map(Claim, others)), list(held.values()), room):
            held[number] = share
    return held


def test_what_the_weights_leave_is_divided_evenly():
    assert place_all([10, 30], space(102, overhead=2)) == {0: Share(0, 40), 1: Share(0, 60)}


def test_no_room_is_kept_for_a_model_that_would_not_fit_anyway():
    assert place_all([50, 60, 10], space(100)) == {0: Share(0, 70), 2: Share(0, 30)}


def test_models_spread_over_cards_and_share_one_cap():
    assert place_all([10, 10], space(50, 80)) == {0: Share(1, 80), 1: Share(0, 50)}
    assert place_all([10, 10], space(50, 80, cap=60)) == {0: Share(1, 30), 1: Share(0, 30)}


def test_a_model_that_fits_nowhere_gets_the_whole_of_an_empty_card():
    assert place_all([500, 1], space(100)) == {0: Share(0, 100)}
    assert place_all([1, 500], space(100)) == {0: Share(0, 100)}


def test_an_engine_that_leaves_ram_spare_books_only_its_need():
    assert place_all([10], space(100, greedy=False)) == {0: Share(0, 10)}


@given(
    st.lists(st.integers(1, 120), min_size=1, max_size=6),
    st.lists(st.integers(1, 100), min_size=1, max_size=3),
    st.integers(0, 5),
    st.none() | st.integers(1, 200),
)
def test_no_card_and_no_cap_is_ever_overfilled(needs, cards, overhead, cap):
    held = place_all(needs, space(*cards, overhead=overhead, cap=cap))
    assert 0 in held
    assert sum(share.bytes for share in held.values()) <= (cap or sum(cards))
    for card, free in enumerate(cards):
        assert sum(share.bytes + overhead for share in held.values() if share.card == card) <= free + overhead
    for number, share in held.items():
        assert share.bytes >= min(needs[number], max(cards), cap or 200)


def test_the_least_recently_used_go_and_no_more_than_must():
    tenants = {"new": Tenant(Share(0, 40), used=1), "old": Tenant(Share(0, 50), used=5)}
    tenants["oldest"] = Tenant(Share(0, 10), used=9)
    assert make_way(Claim(10), "live", tenants, space(100)) == ["oldest"]
    assert make_way(Claim(50), "live", tenants, space(100)) == ["old"]
    assert make_way(Claim(60), "live", tenants, space(100)) == ["oldest", "old"]


def test_queued_work_waits_for_live_use_and_for_other_queued_work_to_have_its_turn():
    def goes(lane, **tenant):
        return make_way(Claim(60), lane, {"it": Tenant(Share(0, 100), **tenant)}, space(100)) == ["it"]

    assert [goes(lane, used_live=5) for lane in ("live", "job", "batch")] == [True, False, False]
    assert [goes("job", busy=True, loaded=loaded) for loaded in (5, 500)] == [False, True]
    assert goes("job", loaded=5)
    assert not goes("live", arriving=True)


def test_a_model_goes_on_the_card_that_it_was_given_or_nowhere():
    assert place(Claim(10, card=0), (), (), space(50, 80)) == Share(0, 50)
    assert place(Claim(10, card=0), (), [Share(0, 45)], space(50, 80)) is None
    assert place(Claim(10, card=2), (), (), space(50, 80)) is None


def test_a_kept_model_gives_up_only_its_spare_pages_and_does_so_last():
    tenants = {"kept": Tenant(Share(0, 70), used=9, keeps=40), "other": Tenant(Share(0, 30), used=1)}
    assert make_way(Claim(30), "live", tenants, space(100)) == ["other"]
    assert make_way(Claim(60), "live", tenants, space(100)) == ["other", "kept"]
    assert make_way(Claim(61), "live", tenants, space(100)) is None
