from importlib import import_module

from gpupool.client.bench import WORKLOADS, Figure, Report


def report(*medians):
    return Report("", "", {name: Figure(m, "", []) for name, m in zip(WORKLOADS, medians, strict=True)}, [])


def test_the_ratio_is_to_the_best_peer_of_each_workload(monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "benchmarks")
    peers = import_module("peers")
    reports = {
        "gpupool": report(80, 200, 50, 4),
        "a": report(40, 600, 25, None),
        "b": report(10, 400, 100, 2),
    }
    best = {"single": ("a", 2), "first_token": ("b", 2), "batch": ("b", 0.5), "prefix": ("b", 2)}
    assert peers.compare(reports) == best
    assert "0.50x b" in peers.table(reports)
