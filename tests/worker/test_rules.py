"""When the owner's rules lend a machine."""

from datetime import UTC, datetime, time
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupool.config import LoadControlConfig
from gpupool.worker.rules import PAUSED, Hours, Observed, Pressure, find_rival, offer, why_not_lending

OSLO = ZoneInfo("Europe/Oslo")
NIGHTS = LoadControlConfig(working_hours_start=22, working_hours_end=7)
ZONES = st.sampled_from(["Europe/Oslo", "America/Santiago", "Australia/Lord_Howe", "Asia/Kathmandu"]).map(
    ZoneInfo
)
MINUTES = st.integers(0, 24 * 60 - 1).map(lambda minute: time(*divmod(minute, 60)))
CLOCK_CHANGES = [(3, 29), (10, 25), (4, 5), (9, 6), (10, 4)]
MOMENTS = st.builds(
    lambda day, offset: datetime(2026, *day, tzinfo=UTC).timestamp() + offset,
    st.sampled_from(CLOCK_CHANGES),
    st.integers(-86400, 86400),
)


def oslo(written):
    return datetime.fromisoformat(written).replace(tzinfo=OSLO).timestamp()


@pytest.mark.parametrize(
    ("clock", "lends"),
    [("21:59:59", False), ("22:00", True), ("00:00", True), ("06:59:59", True), ("07:00", False)],
)
def test_hours_wrap_midnight_in_the_owners_zone(clock, lends):
    assert (why_not_lending(NIGHTS, OSLO, oslo(f"2026-06-01 {clock}"), Observed()) is None) == lends


@pytest.mark.parametrize(("day", "hours"), [("06-01", 9), ("03-28", 8), ("10-24", 10)])
def test_a_night_on_which_the_clocks_change_is_shorter_or_longer(day, hours):
    assert offer(NIGHTS, OSLO, oslo(f"2026-{day} 22:00")).ends_in == hours * 3600


def test_hours_that_end_at_a_skipped_time_end_when_the_clock_jumps():
    hours = Hours(time(22), time(2, 30), OSLO)
    assert hours.next_change(oslo("2026-03-28 23:00")) == oslo("2026-03-29 03:00")


@given(MINUTES, MINUTES, ZONES, MOMENTS, st.floats(0, 0.999))
def test_hours_and_their_opposite_share_each_moment_and_each_change(start, end, zone, now, part):
    if start != end:
        hours, opposite = Hours(start, end, zone), Hours(end, start, zone)
        change = hours.next_change(now)
        assert hours.include(now) != opposite.include(now)
        assert now < change == opposite.next_change(now) <= now + 49 * 3600
        assert hours.include(now + part * (change - now)) == hours.include(now) != hours.include(change)


@given(st.builds(Observed, st.booleans(), st.sampled_from([None, "game"]), st.booleans()), MOMENTS)
def test_any_one_reason_is_enough_and_a_pause_is_named_first(seen, now):
    reason = why_not_lending(NIGHTS, OSLO, now, seen)
    night = not 7 <= datetime.fromtimestamp(now, OSLO).hour < 22
    assert (reason is None) == (night and seen == Observed())
    assert (reason == PAUSED) == seen.paused


def test_a_machine_that_accepts_nothing_holds_no_memory_either():
    assert "acceptance_rate" in why_not_lending(LoadControlConfig(acceptance_rate=0), None, 0, Observed())


@pytest.mark.parametrize("written", ["blender", "Blender.EXE", r"C:\Apps\blender.exe"])
def test_a_program_is_known_by_its_name_however_it_is_written(written):
    assert find_rival([written], ["sh", "BLENDER"]) == find_rival([written], ["Blender.exe"]) == written
    assert find_rival([written], ["blender-thumbnailer", ""]) is None


@pytest.mark.parametrize(
    ("written", "running"),
    [
        ("Cyberpunk2077.exe", "Cyberpunk2077.e"),
        ("cyberpunk2077", "Cyberpunk2077.e"),
        ("train_the_model.py", "train_the_model"),
        ("x黑神话悟空.exe", "x黑神话悟\udce7\udca9"),
    ],
)
def test_a_name_that_linux_has_cut_short_is_known(written, running):
    assert find_rival([written], [running]) == written
    assert find_rival([written], [running[:4]]) is None


def pressures(readings):
    state, states = Pressure(), []
    for second, reading in enumerate(readings):
        state = state.after(reading, second)
        states.append(state.busy)
    return states


def test_a_spike_does_not_take_the_card_and_a_lull_does_not_give_it_back():
    assert not any(pressures([1, 1, 1, 0, 1, 1, 1, None, *[0.3] * 60]))
    assert pressures([1] * 4 + [0] * 29 + [0.3] * 60 + [0] * 31) == [False] * 3 + [True] * 120 + [False]
