"""Records a part of the step at start-up, once for each size that it may be replayed at."""

import bisect
from collections.abc import Callable
from functools import partial
from itertools import product

from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.layout import Shape

Replay = Callable[[], None]
SMALLEST_MIXED = 16


def sizes(smallest: int, largest: int) -> list[int]:
    """Powers of two, then the midpoints too, so that at most a third of a large step is padding."""
    steps = {multiple << shift for shift in range(largest.bit_length()) for multiple in (1, 24)}
    return [*sorted(size for size in steps if smallest <= size < largest), largest]


class BySize:
    """Recordings of one thing at several sizes."""

    def __init__(self, kernels: Kernels, run: Callable[[int], None], rows: list[int]) -> None:
        self._rows = rows if kernels.fixed_shapes else rows[-1:]
        # Largest first, so that the rest fit in the memory that it leaves behind.
        self._replays = {size: kernels.record(partial(run, size)) for size in reversed(self._rows)}

    def fitting(self, rows: int) -> tuple[int, Replay]:
        size = self._rows[bisect.bisect_left(self._rows, rows)]
        return size, self._replays[size]


class ByShape:
    """Recordings of a part of the decoder, for each kind of step."""

    def __init__(self, kernels: Kernels, run: Callable[[Shape], None], max_rows: int, seats: int) -> None:
        self._kernels, self._seats = kernels, seats

        def record(decoding: bool, replacements: bool) -> BySize:
            rows = sizes(1, min(seats, max_rows)) if decoding else sizes(SMALLEST_MIXED, max_rows)
            rows = rows[::-3][::-1] if replacements else rows  # rare steps, not worth a slower start
            return BySize(kernels, lambda size: run(self._shape(size, decoding, replacements)), rows)

        kinds = dict.fromkeys(self._kind(*kind) for kind in product((False, True), repeat=2))
        self._by_kind = {kind: record(*kind) for kind in kinds}

    def fitting(self, rows: int, decoding: bool, replacements: bool) -> tuple[Shape, Replay]:
        kind = self._kind(decoding, replacements)
        size, replay = self._by_kind[kind].fitting(rows)
        return self._shape(size, *kind), replay

    def _kind(self, decoding: bool, replacements: bool) -> tuple[bool, bool]:
        return (decoding, replacements) if self._kernels.fixed_shapes else (False, True)

    def _shape(self, rows: int, decoding: bool, replacements: bool) -> Shape:
        return Shape(rows, min(rows, rows // self._kernels.tile_rows + self._seats), decoding, replacements)
