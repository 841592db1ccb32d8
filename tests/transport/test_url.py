"""Reading a server's URL."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.uri import parse_uri

from gpupool.transport.dial import Remote
from gpupool.transport.url import reach, server_url


@pytest.mark.parametrize(
    ("text", "url", "where"),
    [
        (" localhost:8000/ ", "http://localhost:8000", "loopback"),
        ("HTTP://[::1]:8000/v1/", "http://[::1]:8000", "loopback"),
        ("http://192.168.1.20:8000", "http://192.168.1.20:8000", "private"),
        ("http://100.101.1.2", "http://100.101.1.2", "private"),
        ("desk.local", "http://desk.local", "private"),
        ("https://Pool.Example.com/gpu/v1", "https://pool.example.com/gpu", "public"),
    ],
)
def test_usual_spellings(text, url, where):
    assert (server_url(text), reach(url)) == (url, where)


@given(
    st.sampled_from(["", "http://", "https://a"]), st.text("ab.:/[]<>%@?# -_\\09服\uff1a\udcff", max_size=12)
)
def test_any_text_is_refused_or_can_be_dialled(start, rest):
    url = None
    with suppress(ValueError):
        url = server_url(start + rest)
    if url:
        assert parse_uri("ws" + url.removeprefix("http")).host.encode("idna")
        assert reach(url)
        assert str(Remote(url))
