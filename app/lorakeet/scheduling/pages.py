"""The KV cache's pages: who holds them, and which of them can be found again by their content."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from lorakeet.scheduling.sequence import AdapterKey


class PagePool:
    """A page is free, held by sequences, or idle: held by none, but kept for a prompt that starts the same way."""

    def __init__(self, count: int, idle_limit: int) -> None:
        self.count = count
        self._idle_limit = idle_limit
        self._holders = [0] * count
        self._free = list(reversed(range(count)))  # a stack, so that memory which was never used stays uncommitted
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_digest: dict[bytes, int] = {}
        self._contents: dict[int, tuple[bytes, AdapterKey]] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of the longest known prefix."""
        pages = []
        for digest in digests:
            if digest not in self._by_digest:
                break
            pages.append(self._by_digest[digest])
        return pages

    def count_idle(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1

    def take(self) -> int:
        if not self._free:
            self._evict(next(iter(self._idle)))
        page = self._free.pop()
        self._holders[page] = 1
        return page

    def publish(self, page: int, digest: bytes, adapter: AdapterKey) -> None:
        if self._by_digest.setdefault(digest, page) == page:
            self._contents[page] = digest, adapter

    def withdraw(self, pages: Iterable[int]) -> None:
        for page in pages:
            if content := self._contents.pop(page, None):
                del self._by_digest[content[0]]

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix's end goes first, as it is useless without its start
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._contents:
                    self._idle[page] = None
                else:
                    self._free.append(page)
        while len(self._idle) > self._idle_limit:
            self._evict(next(iter(self._idle)))

    def forget(self, version: str) -> None:
        for page in [page for page in self._idle if version in dict(self._contents[page][1])]:
            self._evict(page)

    def _evict(self, page: int) -> None:
        del self._idle[page]
        self.withdraw([page])
        self._free.append(page)
