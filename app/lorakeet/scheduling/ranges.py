"""Hands out ranges of a stretch of memory, lowest first."""

import bisect


class RangeAllocator:
    def __init__(self, start: int, stop: int) -> None:
        self._gaps = [range(start, stop)]  # in order, and never touching

    def take(self, size: int) -> range | None:
        for index, gap in enumerate(self._gaps):
            if len(gap) >= size:
                self._gaps[index : index + 1] = [gap[size:]] if len(gap) > size else []
                return gap[:size]
        return None

    def give_back(self, taken: range) -> None:
        first = last = bisect.bisect(self._gaps, taken.start, key=lambda gap: gap.start)
        start, stop = taken.start, taken.stop
        if first > 0 and self._gaps[first - 1].stop == start:
            first -= 1
            start = self._gaps[first].start
        if last < len(self._gaps) and self._gaps[last].start == stop:
            stop = self._gaps[last].stop
            last += 1
        self._gaps[first:last] = [range(start, stop)]
