"""Fixtures that every part of the suite shares."""

import gc
import os
import signal
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from hypothesis import settings

from gpupool.server.store.database import sqlite_url
from tests.services import Nats, Postgres

# Without a card, Triton's kernels run in its interpreter, which must be chosen before anything imports it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# A shell makes a background job ignore Ctrl-C, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def _spare_the_collector():
    """Each model that closes collects garbage, which takes most of a second among all that tests import."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def _restore_torchs_threads():
    """A runner changes their number, and with it the last bits of the references that later files compute."""
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked


@pytest.fixture(scope="session")
def smol():
    """The folder of a small real chat model."""
    files = ["*.json", "model.safetensors", "merges.txt"]
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return Path(snapshot_download(model, allow_patterns=files, ignore_patterns=["*/*"]))


@pytest.fixture(scope="session")
def postgres_server():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def nats_server():
    with Nats() as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    """A test may leave it stopped or frozen, as it may `nats`."""
    yield postgres_server
    postgres_server.start()


@pytest.fixture
def nats(nats_server):
    yield nats_server
    nats_server.start()


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """Of an empty database of each kind."""
    if request.param == "sqlite":
        return sqlite_url(tmp_path / "pool.db")
    return request.getfixturevalue("postgres").new_database()
