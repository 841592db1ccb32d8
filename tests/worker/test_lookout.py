"""Telling the owner's use of a card from ours, against a stand-in for NVIDIA's driver."""

import os
from types import SimpleNamespace as Row

import pynvml
import pytest

from gpupool.worker import rules
from gpupool.worker.lookout import Lookout
from tests.worker.lender import lender

US, STRANGER = os.getpid(), 2**30


@pytest.fixture
def cards(monkeypatch):
    """Two cards, each with the percent of it that each process uses."""
    uses = [{}, {}]

    def samples(card, since):
        if not uses[card]:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return [Row(pid=pid, smUtil=use, timeStamp=since) for pid, use in uses[card].items()]

    answers = {
        "Count": lambda: 2,
        "HandleByIndex": lambda card: card,
        "UUID": lambda card: f"GPU-{card}abc",
        "Name": lambda card: f"Card {card}",
        "MemoryInfo": lambda card: Row(total=8 * 2**30),
        "UtilizationRates": lambda card: Row(gpu=sum(uses[card].values())),
        "ComputeRunningProcesses": lambda card: [Row(pid=pid) for pid in uses[card]],
        "ProcessUtilization": samples,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", answer)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(rules, "BUSY_AFTER", 0)
    monkeypatch.setattr(rules, "CALM_AFTER", 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return uses


def started(lent=(0,)):
    lookout = Lookout([], True, lent)
    lookout.start()
    return lookout


def busy(lookout, activity):
    lookout.look(activity)
    return lookout.pressure.busy


def test_only_another_programs_use_of_a_lent_card_counts(cards, caplog):
    lookout = started()
    cards[0][US], cards[1][STRANGER] = 100, 100
    assert not busy(lookout, "serving")
    cards[0].update({US: 50, STRANGER: 50})
    assert busy(lookout, "serving")
    assert not caplog.text


def test_where_the_driver_knows_us_by_another_id_only_idle_time_is_judged(cards, caplog):
    lookout = started()
    cards[0][STRANGER] = 100
    assert [busy(lookout, activity) for activity in ("loading", "serving", "serving", "none")] == [0, 0, 0, 1]
    assert caplog.text.count("only while this worker is idle") == 1


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("nvmlInit", "does nothing here"),
        ("nvmlDeviceGetUtilizationRates", "does nothing here"),
        ("nvmlDeviceGetProcessUtilization", "only while this worker is idle"),
    ],
)
def test_what_cannot_be_measured_is_said_at_start(cards, monkeypatch, caplog, call, said):
    def refuse(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, call, refuse)
    started()
    assert said in caplog.text


@pytest.mark.parametrize(("visible", "names"), [("1,0", ["Card 1"]), ("GPU-1a", ["Card 1"]), ("", [])])
def test_cards_are_numbered_as_an_engine_sees_them(cards, monkeypatch, visible, names):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [card.name for card in started().cards] == names


async def test_a_busy_card_ends_lending_until_it_is_calm(cards, tmp_path):
    async with lender(tmp_path, load_control={"yield_when_busy": True}) as it:
        assert it.worker.status().hardware.cards == (("Card 0", 8 * 2**30),)
        await it.load()
        answer = await it.begin()
        cards[0] = {it.alive[0]: 30, STRANGER: 70}
        assert await answer.ended() == "interrupted"
        cards[0] = {}
        await it.worker.until_lending()
