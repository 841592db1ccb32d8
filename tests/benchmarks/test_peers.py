"""The figures that the comparison with other servers draws from its rounds."""

from importlib import import_module
from xml.etree import ElementTree

import pytest

from gpupool.client.bench import WORKLOADS, Figure, Report
from gpupool.client.endpoint import BrokenOff


@pytest.fixture
def script(monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "benchmarks")
    return import_module


def report(*medians):
    return Report("", "", {name: Figure(m, "", []) for name, m in zip(WORKLOADS, medians, strict=True)}, [])


REPORTS = {
    "gpupool": report(80, 200, 50, 4),
    "a": report(40, 600, 25, None),
    "b": report(10, 400, 100, 2),
    "gpupool-int8": report(150, None, None, None),
    "llamacpp-q8_0": report(100, None, None, None),
}


def test_the_ratio_is_to_the_best_peer_of_each_workload_and_precision(script):
    results = script("peer_results")
    best = {"single": ("a", 2), "first_token": ("b", 2), "batch": ("b", 0.5), "prefix": ("b", 2)}
    assert results.compare(REPORTS) == best
    assert results.compare(REPORTS, 8) == {"single": ("llamacpp-q8_0", 1.5)}
    assert "0.50x b" in results.table(REPORTS)


def test_bars_from_a_results_file_are_in_proportion(script, tmp_path):
    results = script("peer_results").Results
    results("model", 2, "machine", {}, REPORTS).write(tmp_path / "results.json")
    svg = ElementTree.fromstring(script("peer_chart").chart(results.read(tmp_path / "results.json").servers))
    panels = [[float(bar.get("width")) for bar in g.findall("{*}rect")] for g in svg.findall("{*}g")]
    assert [len(bars) for bars in panels] == [3, 3, 3, 2, 2]
    assert [bar / panels[0][0] for bar in panels[0]] == pytest.approx([1, 1 / 2, 1 / 8], abs=1e-3)


def test_only_gaps_beside_the_long_prompt_count(script):
    longest_gap = script("peer_long_prompt").longest_gap
    assert longest_gap([[0, 9, 12, 13, 21, 50], [], [8, 11]], start=10, end=20) == 8
    with pytest.raises(BrokenOff):
        longest_gap([[9, 12, 19]], start=10, end=20)
