"""The kernels that these tests share."""

from contextlib import closing

import pytest

from gpupool.runtime.cpu.library import load_kernels


@pytest.fixture(scope="session")
def kernels():
    with closing(load_kernels(2)) as loaded:
        yield loaded
