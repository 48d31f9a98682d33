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


class Recordings:
    def __init__(self, kernels: Kernels, run: Callable[[Shape], None], max_rows: int, seats: int) -> None:
        def shape(rows: int, decoding: bool, replacements: bool) -> Shape:
            return Shape(rows, min(rows, rows // kernels.tile_rows + seats), decoding, replacements)

        self._any: tuple[Shape, Replay] | None = None
        self._by_kind: dict[tuple[bool, bool], list[tuple[Shape, Replay]]] = {}
        if not kernels.fixed_shapes:
            largest = shape(max_rows, decoding=False, replacements=True)
            self._any = largest, kernels.record(partial(run, largest))
            return
        for decoding, replacements in product((False, True), repeat=2):
            rows = sizes(1, min(seats, max_rows)) if decoding else sizes(SMALLEST_MIXED, max_rows)
            shapes = [shape(size, decoding, replacements) for size in rows]
            self._by_kind[decoding, replacements] = [(each, kernels.record(partial(run, each))) for each in shapes]

    def fitting(self, rows: int, decoding: bool, replacements: bool) -> tuple[Shape, Replay]:
        if self._any:
            return self._any
        recordings = self._by_kind[decoding, replacements]
        return recordings[bisect.bisect_left(recordings, rows, key=lambda recording: recording[0].rows)]
