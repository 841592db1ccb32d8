"""Keeps this machine's own settings out of the tests."""

import os

import pytest


@pytest.fixture(autouse=True)
def clean(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        os, "environ", {k: v for k, v in os.environ.items() if not k.startswith(("GPU_", "HF_"))}
    )
