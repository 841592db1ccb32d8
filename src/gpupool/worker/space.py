"""Measuring the memory on offer, and the machine's speed. It runs in a child process, which can be ended."""

from importlib.util import find_spec
from typing import Any, cast

from gpupool.engines.registry import installed_types
from gpupool.errors import ModelError
from gpupool.host.installation import extra_advice
from gpupool.host.memory import available_ram
from gpupool.host.sizes import GB, gigabytes
from gpupool.protocol.assignments import Card
from gpupool.worker.pipe import MeasureSpace
from gpupool.worker.placement import Space

_CARD_OVERHEAD = 3 * GB // 2  # the driver's context, and a step's activations
_RAM_OVERHEAD = GB // 2  # torch itself, and the same


def measure_space(errand: MeasureSpace) -> Space:
    cap = gigabytes(errand.max_memory_gb)
    if not find_spec("torch"):
        if errand.in_full:
            raise ModelError(f"Cannot run a model here, since torch is missing: {extra_advice('worker')}.")
        return Space({0: available_ram()}, 0, cap, ram=0, greedy=False)  # only other servers can run

    # None of these imports transformers, which would double the time that a worker takes to start.
    from gpupool.runtime.device import card_count, pick_device, room_on
    from gpupool.runtime.options import LoadOptions
    from gpupool.runtime.pace import measure_pace

    numbers = (errand.cards or list(range(card_count()))) if card_count() else [0]
    options = {card: LoadOptions(device_id=card) for card in numbers}
    rooms = {card: room_on(pick_device(each), each) for card, each in options.items()}
    free = {card: room.ram if room.card is None else room.card for card, room in rooms.items()}
    device = cast(Any, pick_device(options[numbers[0]]).type)
    spill = available_ram() if device == "cuda" else 0  # Apple's GPU shares the RAM
    cards = tuple(
        Card(
            number,
            device,
            min(room, cap or room),
            *measure_pace(number, errand.threads),
            max(room - (cap or room), 0),
        )
        for number, room in free.items()
        if errand.in_full
    )
    on_card = device != "cpu"
    overhead = _CARD_OVERHEAD if on_card else _RAM_OVERHEAD
    return Space(
        free, overhead, cap, spill, on_card or cap is not None, on_card, cards, tuple(installed_types())
    )
