"""Tickets for direct calls, and the URLs that a worker may offer."""

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupool.protocol.tickets import TICKET_SECONDS, Ticket, TicketError, read_ticket, sign_ticket, url_reach

NOW, SECRET = 1_800_000_000.0, b"secret"
TICKET = Ticket("w-1", "key_1", frozenset({"模型"}), NOW + TICKET_SECONDS)
SIGNED = sign_ticket(TICKET, SECRET)


@pytest.mark.parametrize("now", [NOW - 60, NOW, NOW + TICKET_SECONDS - 1])
def test_a_ticket_reads_as_it_was_signed(now):
    assert read_ticket(SIGNED, SECRET, "w-1", now) == TICKET


@pytest.mark.parametrize(
    ("secret", "worker", "now", "words"),
    [
        (b"other", "w-1", NOW, "another worker"),
        (SECRET, "w-2", NOW, "another worker"),
        (SECRET, "w-1", NOW + TICKET_SECONDS, "expired"),
        (SECRET, "w-1", NOW - 3600, "clock is far behind"),
    ],
)
def test_it_is_good_only_there_and_then(secret, worker, now, words):
    with pytest.raises(TicketError, match=words):
        read_ticket(SIGNED, secret, worker, now)


@given(st.integers(0, len(SIGNED) - 1), st.text(max_size=2))
def test_any_change_spoils_it(at, text):
    if (changed := SIGNED[:at] + text + SIGNED[at + 1 :]) != SIGNED:
        with pytest.raises(TicketError):
            read_ticket(changed, SECRET, "w-1", NOW)


@pytest.mark.parametrize(
    ("reach", "urls"),
    [
        (
            "network",
            ["https://lab.test/gpu/1/", "http://lab:8080", "http://192.0.2.1", "http://[2001:db8::1]:1"],
        ),
        ("machine", ["http://127.0.0.1:8080", "http://LocalHost", "http://a.localhost", "http://[::1]:1"]),
        ("machine", ["http://[::ffff:127.0.0.1]"]),
        (None, ["", "lab.test", "file:///a", "http://", "http://a.test:0", "http://a.test:65536"]),
        (None, ["http://me@a.test", "http://a.test/?a", "http://a.test#a", "http://a.test/../a"]),
        (None, ["http://a.test\n", "http://a.test/\x1b[2J", "http://a.test/<b>", f"http://{'a' * 600}"]),
        (None, ["http://0.0.0.0", "http://[::]", "http://[fe80::1]", "http://127.1", "http://0x7f000001"]),
    ],
)
def test_how_far_a_url_reaches(reach, urls):
    assert {url: url_reach(url) for url in urls} == dict.fromkeys(urls, reach)


@given(st.lists(st.sampled_from([*"a1.:/[]@\\-_~%", "::1", "localhost", "127.0.0.1", "80"]), max_size=7))
def test_a_url_that_passes_is_one_that_a_client_can_parse(pieces):
    if url_reach(url := "http://" + "".join(pieces)):
        assert httpx2.URL(url).host
