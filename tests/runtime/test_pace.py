"""Measuring how fast a device is."""

from gpupool.runtime import pace
from gpupool.runtime.cpu.library import KernelsUnavailable


def test_the_pace_is_measured_with_the_kernels_and_without(monkeypatch):
    def unavailable(threads):
        raise KernelsUnavailable("no compiler")

    measured = [pace.measure_pace(threads=1)]
    monkeypatch.setattr(pace, "load_kernels", unavailable)
    measured.append(pace.measure_pace())
    assert all(1e6 < bandwidth < 1e14 and 1e6 < flops < 1e16 for bandwidth, flops in measured)
