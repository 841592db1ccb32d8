"""Dividing memory among weights, pages and tiers."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupool.errors import ModelError
from gpupool.modelspec.families import FAMILIES
from gpupool.modelspec.spec import ModelSpec
from gpupool.runtime.memory import GIB, Room, plan_memory, shared_context
from gpupool.runtime.options import DiskRoom, LoadOptions

SEVEN_B = ModelSpec(FAMILIES["qwen2"], 28, 4, 128, 152064, 32768, False, (466_000_000,) * 28, 2_180_000_000)
WEIGHTS = SEVEN_B.weight_bytes(range(28))
LAYER_PAGE = 2 * 4 * 16 * 128  # values


def plan(card, ram=64 * GIB, **options):
    return plan_memory(SEVEN_B, 2, Room(card, ram), LoadOptions(**options))


@given(st.none() | st.integers(0, 30 * GIB), st.integers(0, 30 * GIB), st.booleans(), st.integers(1, 50000))
def test_a_plan_stays_within_its_room_and_holds_its_context(card, ram, offload, context):
    try:
        result = plan(card, ram, cpu_offload=offload, context=context)
    except ModelError:
        assert (ram if card is None else card) < WEIGHTS + 16 * 28 * LAYER_PAGE * 4
        return
    on_card, in_ram = range(result.card_layers), range(result.card_layers, 28)
    for layers, room, width in ((on_card, card, 2), (in_ram, ram, 4)):
        assert (
            not layers
            or SEVEN_B.weight_bytes(layers) + result.pages * len(layers) * LAYER_PAGE * width <= room
        )
    assert offload or card is None or not in_ram
    assert 0 < result.context <= min(context, 32768, result.pages * 16)


@given(st.none() | st.integers(8, 30), st.integers(15, 40), st.none() | st.integers(0, 40), st.booleans())
def test_the_tiers_stay_within_the_ram_that_weights_and_pages_leave(card, ram, asked, disk):
    caps = {"kv_ram_bytes": asked and asked * GIB, "kv_disk": DiskRoom(Path(), GIB, "") if disk else None}
    without = plan(card and card * GIB, ram * GIB, max_memory_bytes=ram * GIB)
    result = plan(card and card * GIB, ram * GIB, max_memory_bytes=ram * GIB, **caps)
    in_ram = range(result.card_layers, 28)
    held = SEVEN_B.weight_bytes(in_ram) + result.pages * len(in_ram) * LAYER_PAGE * 4
    assert held + result.ram_tier + result.backlog <= ram * GIB
    assert asked is None or result.ram_tier <= asked * GIB
    assert (result.card_layers, result.context) == (without.card_layers, without.context)


def test_a_ram_tier_is_the_default_only_beside_a_card_and_on_a_cpu_it_takes_from_spare_pages():
    assert plan(None).ram_tier == 0
    assert plan(WEIGHTS + GIB).ram_tier == pytest.approx(GIB, rel=0.01)
    assert plan(WEIGHTS + 40 * GIB).ram_tier == 8 * GIB
    room = WEIGHTS + 10 * GIB
    assert plan(None, room, max_memory_bytes=room, kv_ram_bytes=4 * GIB).ram_tier == 4 * GIB


def test_pages_take_all_that_the_cap_leaves():
    room = WEIGHTS + 5000 * 28 * LAYER_PAGE * 4
    assert plan(None, room, max_memory_bytes=room).pages == 5000
    assert plan(room).pages == 10000


def test_with_no_cap_a_cpu_leaves_most_of_the_spare_ram():
    assert plan(None, WEIGHTS + 20000 * 28 * LAYER_PAGE * 4).pages == 5000


def test_the_context_shrinks_before_layers_spill():
    assert (plan(WEIGHTS + GIB // 2).card_layers, plan(WEIGHTS + GIB // 2).context) == (28, 9360)
    assert plan(WEIGHTS + GIB // 8).card_layers == 27


def test_a_card_too_small_for_the_head_leaves_everything_to_the_cpu():
    assert plan(GIB).card_layers == 0


def test_without_offload_the_error_names_it():
    with pytest.raises(
        ModelError, match=r"needs 14\.2\d GiB, and may use 8\.00 GiB of the card.*enable_cpu_offload"
    ):
        plan(8 * GIB, cpu_offload=False)


@pytest.mark.parametrize(("spare", "on_card"), [(2, True), (5, True), (20, True), (2, False), (5, False)])
def test_a_draft_model_leaves_the_model_a_context_as_long_as_its_own(spare, on_card):
    small = ModelSpec(FAMILIES["qwen3"], 28, 8, 128, 152064, 32768, True, (31_000_000,) * 28, 311_000_000)
    total = WEIGHTS + spare * GIB
    room = Room(total, 64 * GIB) if on_card else Room(None, total)
    context = shared_context(SEVEN_B, 2, range(28), small, 2, room, LoadOptions())
    left = total - small.weight_bytes(range(28)) - context * 28 * 2 * 8 * 128 * (2 if on_card else 4)
    result = plan(left) if on_card else plan(None, left, max_memory_bytes=left)
    assert result.card_layers == 28 * on_card
    assert result.context == pytest.approx(context, abs=48)
