"""Page tables, and the sharing of full pages between sequences: the prefix cache."""

from array import array
from collections import OrderedDict
from hashlib import sha256

from gpupool.runtime.step import PAGE_SIZE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class PageTable:
    """One sequence's pages. The first `sealed` are full and may be shared, so nothing writes to them."""

    def __init__(self, tokens: "array[int]", salt: str) -> None:
        self.tokens = tokens
        self.pages = array("i")
        self.sealed = 0
        self._hashes = [sha256(salt.encode()).digest()]

    def page_hash(self, index: int) -> bytes:
        """Names the salt and every token up to the end of a page."""
        for page in range(len(self._hashes) - 1, index + 1):
            content = self.tokens[page * PAGE_SIZE : (page + 1) * PAGE_SIZE]
            self._hashes.append(sha256(self._hashes[-1] + content.tobytes()).digest())
        return self._hashes[index + 1]

    def prefix(self, pages: int) -> "PageTable":
        """An empty table for the tokens of the first pages, under the same salt."""
        table = PageTable(self.tokens[: pages * PAGE_SIZE], "")
        table._hashes = self._hashes[: pages + 1]
        return table

    def drop_tokens(self, length: int) -> None:
        del self.tokens[length:]
        del self._hashes[length // PAGE_SIZE + 1 :]


class PagedKVCache:
    """Hands out page ids. Each page is free, held by tables, or idle: held by none but still findable."""

    def __init__(self, pages: int, share: bool = True) -> None:
        self.pages = pages
        self.touched = 0  # the pages below this id are all that were ever handed out
        self.unsaved: dict[int, bytes] = {}  # the hashes of evicted pages that no step has overwritten yet
        self._share = share
        self._free = array("i", reversed(range(pages)))  # a stack, so that used memory is used again first
        self._holders = array("i", [0]) * pages
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def open(self, table: PageTable, reusable: int) -> int | None:
        """Give an empty table pages for all its tokens, or return None if there are too few.

        Returns how many tokens, at most `reusable`, are there already.
        """
        found: list[int] = []
        while len(found) < reusable // PAGE_SIZE:
            page = self._by_hash.get(table.page_hash(len(found)))
            if page is None:
                break
            found.append(page)
        if pages_for(len(table.tokens)) - sum(self._holders[page] > 0 for page in found) > self.available:
            return None
        for page in found:
            self._idle.pop(page, None)
            self._holders[page] += 1
        table.pages.extend(found)
        table.sealed = len(found)
        self.grow(table)
        return len(found) * PAGE_SIZE

    def grow(self, table: PageTable, ahead: int = 0) -> bool:
        """Add pages until the table's tokens and `ahead` more have a slot, or add none and return False."""
        missing = pages_for(len(table.tokens) + ahead) - len(table.pages)
        if missing > self.available:
            return False
        for _ in range(missing):
            page = self._free.pop() if self._free else self._evict()
            self.touched = max(self.touched, page + 1)
            self._holders[page] = 1
            table.pages.append(page)
        return True

    def seal(self, table: PageTable, computed: int) -> None:
        """Offer the table's full pages to other sequences."""
        if not self._share:
            return
        for index in range(table.sealed, computed // PAGE_SIZE):
            page, page_hash = table.pages[index], table.page_hash(index)
            if self._by_hash.setdefault(page_hash, page) == page:
                self._hash_of[page] = page_hash
            table.sealed = index + 1

    def truncate(self, table: PageTable, length: int) -> int:
        """Keep at most `length` computed tokens, and return how many: a sealed page goes whole."""
        if length < table.sealed * PAGE_SIZE:
            table.sealed = length // PAGE_SIZE
            length = table.sealed * PAGE_SIZE
        # From the end, so that a prefix outlives what follows it.
        while len(table.pages) > pages_for(length):
            page = table.pages.pop()
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self._hash_of:
                self._idle[page] = None
            else:
                self._free.append(page)
        return length

    def unshare(self, table: PageTable) -> None:
        """Let no other sequence find the table's pages."""
        for page in table.pages:
            if page_hash := self._hash_of.pop(page, None):
                del self._by_hash[page_hash]

    def forget(self) -> None:
        """Empty the prefix cache."""
        self._free.extend(self._idle)
        self._idle.clear()
        self._by_hash.clear()
        self._hash_of.clear()
        self.unsaved.clear()

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        self.unsaved[page] = self._hash_of.pop(page)
        del self._by_hash[self.unsaved[page]]
        return page
