"""The limits' defaults, and the variables that change them."""

import pytest

from gpupool.errors import GpupoolError
from gpupool.protocol.limits import Limits


def test_a_variable_changes_its_limit_alone(monkeypatch):
    monkeypatch.setenv("GPUPOOL_MAX_N", "4")
    monkeypatch.setenv("GPUPOOL_MAX_JSON_DEPTH", "")
    monkeypatch.setenv("GPUPOOL_ADMIN_KEY", "not a limit")
    limits = Limits()
    assert (limits.max_n, limits.max_json_depth, limits.max_body_bytes) == (4, 64, 32 * 2**20)


@pytest.mark.parametrize("value", ["many", "0", "1.5"])
def test_a_wrong_value_names_its_variable(monkeypatch, value):
    monkeypatch.setenv("GPUPOOL_MAX_N", value)
    with pytest.raises(GpupoolError, match=f"^GPUPOOL_MAX_N is '{value}'"):
        Limits()
