"""The data folder, and the admin key in it."""

import stat
import sys

import pytest

from gpupool.config import ConfigError
from gpupool.config.datadir import DataDir


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("GPUPOOL_ADMIN_KEY", raising=False)


def test_the_key_is_made_once_and_kept_private(tmp_path):
    folder = tmp_path / "a" / "b"
    assert DataDir(folder).known_admin_key() is None
    assert not folder.exists()
    key = DataDir(folder).admin_key()
    assert DataDir(folder).admin_key() == key != DataDir(tmp_path).admin_key()
    if sys.platform != "win32":
        assert [stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()] == [0o600]


def test_the_variable_outranks_the_stored_key_and_is_not_stored(tmp_path, monkeypatch):
    stored = DataDir(tmp_path).admin_key()
    monkeypatch.setenv("GPUPOOL_ADMIN_KEY", "mine")
    assert DataDir(tmp_path).admin_key() == "mine"
    monkeypatch.setenv("GPUPOOL_ADMIN_KEY", "")
    assert DataDir(tmp_path).admin_key() == stored


def test_a_key_that_no_header_can_carry_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUPOOL_ADMIN_KEY", "密码")
    with pytest.raises(ConfigError, match="GPUPOOL_ADMIN_KEY"):
        DataDir(tmp_path).admin_key()


def test_an_unusable_folder_names_the_flag(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="--data-dir"):
        DataDir(tmp_path / "file").remember_url("http://127.0.0.1:1")
