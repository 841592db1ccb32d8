"""Replicas with data folders of their own have one admin key, and one certificate."""

import psycopg
import pytest

from gpupool.config import ConfigError
from gpupool.config.datadir import DataDir
from gpupool.server.pool_secrets import shared_secrets
from gpupool.server.site import open_site
from gpupool.server.store.database import open_database


async def test_the_first_folders_secrets_become_the_pools_and_anothers_are_set_aside(postgres, tmp_path):
    url, folders = postgres.new_database(), [DataDir(tmp_path / name) for name in "abc"]
    keys, seen = [data.admin_key() for data in folders[:2]], set()
    for data in folders:
        shared = await shared_secrets(url, data, "auto", "pool.example.com")
        with open_site(data, public_url="pool.example.com", tls=shared.tls) as site:
            seen.add(
                (data.admin_key(), shared.bus_key, site.public_pin, data.read(site.certificate.file.name))
            )
    [(key, _, pin, _)] = seen
    assert (key, bool(pin)) == (keys[0], True)
    assert [file.read_text().strip() for file in tmp_path.glob("*/admin-key.*")] == keys[1:]


async def test_an_admin_key_from_the_environment_is_not_stored_and_ends_the_old(
    postgres, tmp_path, monkeypatch
):
    url, data = postgres.new_database(), DataDir(tmp_path)
    await shared_secrets(url, data, None, None)
    old = data.admin_key()
    monkeypatch.setenv("GPUPOOL_ADMIN_KEY", "the-new-one")
    await shared_secrets(url, data, None, None)
    with psycopg.connect(url) as outsider:
        assert {old, "the-new-one"}.isdisjoint(text for _, text in outsider.execute("TABLE pool_secrets"))
    monkeypatch.delenv("GPUPOOL_ADMIN_KEY")
    with pytest.raises(ConfigError, match="GPUPOOL_ADMIN_KEY"):
        await shared_secrets(url, data, None, None)


async def test_a_server_can_tell_that_another_uses_its_database(postgres, tmp_path):
    url, data = postgres.new_database(), DataDir(tmp_path)
    assert not (await shared_secrets(url, data, None, None)).in_company
    async with open_database(url):
        assert (await shared_secrets(url, data, None, None)).in_company
