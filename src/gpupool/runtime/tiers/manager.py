"""Keeps the pages that leave one machine's device: in RAM, then on disk."""

import time
from collections import Counter, OrderedDict
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

from gpupool.runtime.kv_pool import KVCachePool
from gpupool.runtime.tiers.disk import DiskTier
from gpupool.runtime.tiers.folder import PageFolder
from gpupool.runtime.tiers.moves import BACKLOG_BYTES, Move, Moves, Receipt, Tier
from gpupool.runtime.tiers.transfer import PageCopier, Saved

_PATIENCE = 1.0  # seconds for which a patient step waits for the disk


class DistributedKVCacheManager:
    """The tiers behind some pools, which together hold one machine's layers. It decides nothing.

    One thread makes every call but `get_stats`. In a split model each member has a manager of its own, and
    all make the moves that the head names.
    """

    def __init__(
        self,
        pools: Sequence[KVCachePool],
        ram_bytes: int = 0,
        disk_bytes: int = 0,
        folder: Path | None = None,
        fingerprint: str = "",
        backlog_bytes: int = BACKLOG_BYTES,
    ) -> None:
        """`fingerprint` must name all that shapes a page's bytes, but for its tokens and the pools' sizes."""
        if min(ram_bytes, disk_bytes) < 0 or (disk_bytes and not (folder and fingerprint)):
            raise ValueError("No cap can be negative, and a disk tier needs a folder and a fingerprint.")
        self._copier = PageCopier(pools)
        self.page_bytes = self._copier.page_bytes
        self._identity = repr((fingerprint, [pool.layout for pool in pools]))
        self._scope = sha256(self._identity.encode()).digest()
        self._ram: OrderedDict[bytes, Saved] = OrderedDict()  # oldest first. No page is on the device too
        self._ram_pages = ram_bytes // self.page_bytes
        self._disk_bytes = disk_bytes
        self._disk: DiskTier | None = None
        if folder and disk_bytes:
            backlog = max(backlog_bytes // self.page_bytes, 1)
            self._disk = DiskTier(PageFolder(folder, disk_bytes, self.page_bytes), backlog)
        self._restored: Counter[Tier] = Counter()
        self._missed = 0

    @property
    def keeps_pages(self) -> bool:
        return bool(self._ram_pages or (self._disk and self._disk.on))

    def enter(self, ring: str) -> None:
        """From now on, find only the pages that were saved in a ring of this name.

        A stage's pages are made from what other machines sent it, so they are good for those alone.
        """
        self._scope = sha256(repr((self._identity, ring)).encode()).digest()

    def tier_of(self, page_hash: bytes) -> Tier | None:
        """Where a page seems to be. Only `restore` can tell that a file is sound."""
        name = self._name(page_hash)
        if name in self._ram:
            return Tier.RAM
        return Tier.DISK if self._disk and self._disk.holds(name) else None

    def evict(self, pages: Sequence[tuple[int, bytes]]) -> None:
        """Save pages, each given with its hash. They may be overwritten at once."""
        self.move(Moves(evicted=[Move(*each) for each in pages]))

    def restore(self, pages: Sequence[tuple[int, bytes]]) -> Sequence[Tier]:
        """Fill pages from their hashes, up to the first miss, and say where each came from."""
        return self.move(Moves(wanted=[Move(*each) for each in pages])).tiers

    def move(self, moves: Moves) -> Receipt:
        began = time.perf_counter()
        names = [self._name(each.hash) for each in moves.wanted]
        # Taken out first, so that the pages whose places they take do not push them out of RAM.
        taken = {name: self._ram.pop(name) for name in names if name in self._ram}
        if self.keeps_pages:
            self._save(moves.evicted, began + _PATIENCE * moves.patient)
        tiers, sources = [], []
        for name in names:
            if saved := taken.get(name) or self._ram.pop(name, None):
                tiers.append(Tier.RAM)
                sources.append(saved.read())
            elif self._disk and (words := self._disk.get(name)) is not None:
                tiers.append(Tier.DISK)
                sources.append(words)
            else:
                break
        if sources:
            self._copier.load([each.page for each in moves.wanted[: len(sources)]], sources)
        self._restored.update(tiers)
        self._missed += len(names) - len(tiers)
        return Receipt(tiers, time.perf_counter() - began)

    def get_stats(self) -> dict[str, int]:
        """A cap of 0 is a tier that is off."""
        disk = self._disk
        return {
            "ram_bytes": len(self._ram) * self.page_bytes,
            "ram_cap_bytes": self._ram_pages * self.page_bytes,
            "disk_bytes": disk.folder.used_bytes if disk else 0,
            "disk_cap_bytes": self._disk_bytes if disk and disk.on else 0,
            "pages_from_ram": self._restored[Tier.RAM],
            "pages_from_disk": self._restored[Tier.DISK],
            "pages_missed": self._missed,
            "pages_dropped": disk.dropped if disk else 0,
        }

    def flush(self) -> None:
        """Wait until the pages that are on their way to the disk are there."""
        if self._disk:
            self._disk.flush()

    def close(self) -> None:
        if self._disk:
            self._disk.close()
        self._copier.close()
        self._ram.clear()
        self._ram_pages = 0

    def _save(self, evicted: Sequence[Move], deadline: float) -> None:
        self._trim(self._ram_pages - len(evicted), deadline)
        for each, saved in zip(evicted, self._copier.save([each.page for each in evicted]), strict=True):
            name = self._name(each.hash)
            self._ram[name] = saved
            self._ram.move_to_end(name)
        self._trim(self._ram_pages, deadline)

    def _trim(self, pages: int, deadline: float) -> None:
        while len(self._ram) > max(pages, 0):
            name, saved = self._ram.popitem(last=False)
            if self._disk:
                self._disk.put(name, saved, max(deadline - time.perf_counter(), 0))

    def _name(self, page_hash: bytes) -> bytes:
        return sha256(self._scope + page_hash).digest()
