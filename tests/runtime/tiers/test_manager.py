"""Pages come back bit for bit, or not at all, and every tier keeps within its cap."""

import errno
import shutil
import stat
import sys
import threading
from contextlib import ExitStack, closing
from hashlib import sha256

import pytest
import torch

from gpupool.runtime.device import CPU
from gpupool.runtime.kv_pool import KVCachePool
from gpupool.runtime.tiers import transfer
from gpupool.runtime.tiers.folder import PageFolder
from gpupool.runtime.tiers.manager import DistributedKVCacheManager
from gpupool.runtime.tiers.moves import Move, Moves, Tier

PAGE, FILE = 2048, 4096  # bytes
RAM, DISK = Tier.RAM, Tier.DISK


def named(number):
    return sha256(str(number).encode()).digest()


class Machine:
    """Content `n` is random bits, NaN among them, that depend on `n` alone."""

    def __init__(self, folder, ram=0, disk=0, layers=range(2), dtype=torch.float32, device=CPU, **more):
        self.layers = layers
        self.pool = KVCachePool(layers, 8, 1, 32 // dtype.itemsize, dtype, device)
        more = {"fingerprint": "weights"} | more
        self.tiers = DistributedKVCacheManager([self.pool], ram * PAGE, disk * FILE, folder, **more)

    def close(self):
        self.tiers.close()

    def content(self, number, layer):
        generator = torch.Generator().manual_seed(100 * number + layer)
        return torch.randint(-(2**31), 2**31, (PAGE // 8,), generator=generator, dtype=torch.int32)

    def words(self, page, layer):
        return self.pool[layer][page].view(-1).view(torch.int32)

    def evict(self, *numbers):
        for page, number in enumerate(numbers):
            for layer in self.layers:
                self.words(page, layer).copy_(self.content(number, layer))
        self.tiers.evict([(page, named(number)) for page, number in enumerate(numbers)])
        for layer in self.layers:
            self.pool[layer].zero_()

    def store(self, *numbers):
        self.evict(*numbers)
        self.tiers.flush()

    def restore(self, *numbers):
        tiers = self.tiers.restore([(7 - index, named(number)) for index, number in enumerate(numbers)])
        for index, number in enumerate(numbers[: len(tiers)]):
            for layer in self.layers:
                assert torch.equal(self.words(7 - index, layer).cpu(), self.content(number, layer))
        return tiers


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data" / "pages"


@pytest.fixture
def machine(folder):
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(closing(Machine(folder, **settings)))


@pytest.fixture
def stuck_disk(monkeypatch):
    """No write ends until the event is set."""
    moving, write = threading.Event(), PageFolder.write
    monkeypatch.setattr(PageFolder, "write", lambda *args: moving.wait() and write(*args))
    yield moving
    moving.set()


def files(folder):
    return sorted(folder.glob("*.page"), key=lambda file: file.stat().st_mtime_ns)


def test_a_page_sinks_from_ram_to_disk_and_then_is_gone(machine):
    it = machine(ram=2, disk=3)
    it.store(0, 1, 2, 3, 4, 5)
    assert [it.tiers.tier_of(named(number)) for number in range(6)] == [None, DISK, DISK, DISK, RAM, RAM]
    assert it.tiers.get_stats().items() >= {"ram_bytes": 2 * PAGE, "disk_bytes": 3 * FILE}.items()
    assert it.restore(5, 4, 3, 2, 0, 1) == [RAM, RAM, DISK, DISK]
    counts = {"ram_bytes": 0, "pages_from_ram": 2, "pages_from_disk": 2, "pages_missed": 2}
    assert it.tiers.get_stats().items() >= counts.items()


def test_a_full_ram_tier_swaps_pages_and_loses_none(machine):
    it = machine(ram=2)
    it.evict(0, 1)
    moves = Moves([Move(0, named(2)), Move(1, named(3))], [Move(0, named(0)), Move(1, named(1))])
    assert it.tiers.move(moves).tiers == [RAM, RAM]
    assert [it.tiers.tier_of(named(number)) for number in range(4)] == [None, None, RAM, RAM]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_cards_copies_go_in_pieces(machine, monkeypatch, dtype):
    """With no card this runs all but the second stream."""
    monkeypatch.setattr(transfer, "InRam", transfer.OnCard)
    monkeypatch.setattr(transfer, "_PIECE_BYTES", 3 * PAGE)
    it = machine(
        ram=20, disk=20, dtype=dtype, device=torch.device("cuda") if torch.cuda.is_available() else CPU
    )
    for first in range(0, 40, 8):
        it.evict(*range(first, first + 8))
    assert it.restore(*range(32, 40)) == [RAM] * 8
    assert it.restore(*range(16, 24)) == [DISK] * 4 + [RAM] * 4


def test_a_page_may_lie_in_two_pools():
    pools = [
        KVCachePool(range(2), 2, 1, 8, torch.float16, CPU),
        KVCachePool(range(2, 3), 2, 1, 8, torch.float32, CPU),
    ]
    layers = [pools[0][0], pools[0][1], pools[1][2]]
    with closing(DistributedKVCacheManager(pools, ram_bytes=PAGE)) as tiers:
        for layer in layers:
            layer.normal_()
        tiers.evict([(0, named(0))])
        assert tiers.restore([(1, named(0))]) == [RAM]
    assert all(torch.equal(*layer) for layer in layers)


def test_the_disk_outlasts_its_engine_and_a_lower_cap_keeps_the_newest(machine, folder):
    first = machine(disk=4)
    first.store(0, 1, 2, 3)
    first.evict(0)
    first.close()
    second = machine(disk=2)
    second.tiers.flush()
    assert len(files(folder)) == 2
    assert second.restore(0, 3, 2) == [DISK, DISK]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file modes")
def test_only_the_owner_can_read_the_pages(machine, folder):
    machine(disk=4).store(0)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in folder.parents[1].rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data, other: data[:100] + bytes([data[100] ^ 1]) + data[101:],
        lambda data, other: data[:-5],
        lambda data, other: data + b"\0",
        lambda data, other: bytes(len(data)),
        lambda data, other: b"",
        lambda data, other: other,
    ],
    ids=["one bit", "truncated", "longer", "zeros", "empty", "another page's"],
)
def test_a_spoiled_file_is_a_miss_until_its_page_is_evicted_again(machine, folder, spoil):
    it = machine(disk=2)
    it.store(0, 1)
    first, second = files(folder)
    second.write_bytes(spoil(second.read_bytes(), first.read_bytes()))
    assert it.restore(0, 1) == [DISK]
    it.store(1)
    assert it.restore(1) == [DISK]


@pytest.mark.parametrize(
    "other", [{"fingerprint": "other"}, {"layers": range(1, 3)}, {"dtype": torch.float16}], ids=str
)
def test_another_models_file_is_a_miss_even_under_this_ones_name(machine, folder, other):
    ours, theirs = machine(disk=4), machine(disk=4, **other)
    theirs.store(0)
    assert ours.restore(0) == []
    ours.store(0)
    shutil.copy(*files(folder))
    assert ours.restore(0) == []


def test_a_ring_finds_only_its_own_pages(machine):
    it = machine(ram=1, disk=1)
    it.tiers.enter("a b")
    it.store(0, 1)
    it.tiers.enter("c b")
    assert it.restore(0) == it.restore(1) == []
    it.tiers.enter("a b")
    assert it.restore(0, 1) == [DISK, RAM]


def test_two_engines_share_a_folder_and_its_cap(machine, folder):
    one, other = machine(disk=12), machine(disk=12)
    for first in range(0, 64, 8):
        one.evict(*range(first, first + 6))
        other.evict(*range(first + 2, first + 8))
        one.restore(first + 6, first + 7)
    one.tiers.flush()
    other.tiers.flush()
    assert len(files(folder)) == 12
    one.store(100)
    assert other.restore(100) == [DISK]


def test_the_owner_may_delete_the_folder_at_any_time(machine, folder):
    it = machine(disk=2)
    it.store(0, 1)
    shutil.rmtree(folder.parent)
    assert it.restore(0) == []
    it.store(2, 3)
    assert it.restore(2, 3) == [DISK, DISK]


def test_a_stuck_disk_holds_up_no_step_and_no_more_than_the_backlog(machine, stuck_disk):
    it = machine(disk=8, backlog_bytes=2 * PAGE)
    it.evict(0, 1, 2, 3)
    assert it.restore(0, 1, 2) == [DISK, DISK]
    assert it.tiers.get_stats()["pages_dropped"] == 2
    stuck_disk.set()


def test_a_full_disk_turns_its_tier_off_with_one_warning(machine, folder, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    it = machine(ram=1, disk=8)
    it.store(0, 1)
    monkeypatch.setattr("gpupool.runtime.tiers.folder._check", full)  # in the middle of a file
    it.store(2, 3)
    it.store(4, 5)
    [warning] = caplog.messages
    assert "disk tier is off" in warning
    assert "No space left" in warning
    assert it.tiers.get_stats()["disk_cap_bytes"] == 0
    assert it.restore(5, 0) == [RAM]
    assert sorted(path.suffix or path.name for path in folder.iterdir() if path.name != "lock") == [
        ".page",
        "tally",
    ]


def test_a_disk_tier_needs_a_fingerprint(machine):
    with pytest.raises(ValueError, match="needs a folder and a fingerprint"):
        machine(disk=1, fingerprint="")
