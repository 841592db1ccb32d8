"""Which server a client calls, and which key it may send there."""

import os
from contextlib import suppress

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupool.client.address import api_url, find_address
from gpupool.config import ConfigError
from gpupool.config.datadir import DataDir


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if not k.startswith("GPUPOOL_")})
    DataDir(tmp_path).remember_url("http://127.0.0.1:8000")
    return DataDir(tmp_path).admin_key()


@pytest.mark.parametrize(
    ("written", "url"),
    [
        ("host:8000", "http://host:8000/v1"),
        (" http://host:8000/ ", "http://host:8000/v1"),
        ("https://host/v1/", "https://host/v1"),
        ("https://host/pool", "https://host/pool/v1"),
        ("https://host/v1/chat/completions", "https://host/v1"),
        ("https://host/v1beta/openai/", "https://host/v1beta/openai"),
        ("http://[::1]:8000", "http://[::1]:8000/v1"),
    ],
)
def test_urls_as_people_write_them(written, url):
    assert str(api_url(written)) == url


@pytest.mark.parametrize(
    "written", ["", "ftp://host", "http://", "host:port", "host:99999", "a b", "u:p@host"]
)
def test_wrong_urls(written):
    with pytest.raises(ConfigError):
        api_url(written)


@given(st.lists(st.sampled_from([*"a1:/.[]@?#% \n服", "http://", "v1", "xn--"])).map("".join))
def test_any_text_is_a_settled_url_or_an_error(text):
    with suppress(ConfigError):
        url = api_url(text)
        assert url.scheme == "http"
        assert b"/v1" in url.raw_path


@pytest.mark.parametrize("url", [None, "http://127.0.0.1:8000/v1", "localhost:8000"])
def test_the_stored_key_goes_to_the_local_server(stored, tmp_path, url):
    assert find_address(url, data_dir=tmp_path).key == stored


@pytest.mark.parametrize("url", ["127.0.0.1:8001", "other.invalid:8000", "127.0.0.1:8000/other"])
def test_the_admin_key_goes_to_no_other(stored, tmp_path, url):
    assert find_address(url, data_dir=tmp_path).key is None
    os.environ.update(GPUPOOL_URL=url, GPUPOOL_ADMIN_KEY="admin")
    assert find_address(data_dir=tmp_path).key is None


def test_the_variables_go_together_and_a_flag_outranks_them(stored, tmp_path):
    (tmp_path / ".env").write_text("GPUPOOL_URL=pool.invalid\nGPUPOOL_API_KEY=pool")
    address = find_address(data_dir=tmp_path)
    assert (address.url.host, address.key) == ("pool.invalid", "pool")
    assert find_address("other.invalid", data_dir=tmp_path).key is None
    assert find_address(key="flag", data_dir=tmp_path).key == "flag"


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("https_proxy", "ftp://me:hunter2@127.0.0.1:1"),
        ("https_proxy", "http://me:hunter2"),
        ("SSL_CERT_FILE", "absent.pem"),
    ],
)
def test_a_wrong_proxy_or_authority_is_named_without_its_password(tmp_path, monkeypatch, variable, value):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigError, match=variable.upper()) as failure:
        find_address("https://pool.invalid", data_dir=tmp_path).http(httpx2.Client)
    assert "hunter2" not in str(failure.value)
