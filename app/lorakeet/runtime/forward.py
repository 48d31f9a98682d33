"""From a step's plan to its logits: writes the plan down as tiles, and replays the decoder on them."""

from array import array
from collections.abc import Callable
from itertools import groupby

import numpy as np
from torch import Tensor

from lorakeet.kernels.layout import PAGE, Rows, Shape, Tile
from lorakeet.models.decoder import Decoder
from lorakeet.runtime.recordings import ByShape, Replay
from lorakeet.runtime.transfer import Transfer
from lorakeet.scheduling.scheduler import Limits
from lorakeet.scheduling.sequence import StepPlan


class Forward:
    def __init__(self, decoder: Decoder, limits: Limits, logit_rows: int, last_tokens: Tensor) -> None:
        self._tile_rows = decoder.kernels.tile_rows
        self._last_tokens = last_tokens
        max_tiles = limits.step_tokens // self._tile_rows + limits.seats
        self._transfer = Transfer(
            decoder.kernels.device,
            read_counts=(2,),
            read_tiles=(max_tiles, len(Tile)),
            read_inputs=(limits.step_tokens,),
            predict_counts=(2,),
            predict_tiles=(max_tiles, len(Tile)),
            predict_inputs=(logit_rows,),
            pages=(limits.seats * -(-limits.context // PAGE),),
        )

        def record(part: str, run: Callable[[Rows], None], max_rows: int) -> ByShape:
            return ByShape(decoder.kernels, lambda shape: run(self._rows(part, shape)), max_rows, limits.seats)

        self._recordings = {
            "read": record("read", decoder.read, limits.step_tokens),
            "predict": record("predict", decoder.predict, logit_rows),
        }

    def launch(self, plan: StepPlan, replacements: bool) -> None:
        """Leaves a row of logits for each score and draw of the plan, in its order."""
        tiles: list[int] = []
        tokens: list[int] = []
        kept: list[int] = []
        kept_slots: list[int] = []
        pages = array("i")
        for sequence, start, end, scores, draws in plan.chunks:
            row = len(tokens) - start  # plus a position
            for position in range(start, end, self._tile_rows):
                tiles += row + position, min(self._tile_rows, end - position), sequence.slot, position, len(pages)
            pages += sequence.pages
            tokens += sequence.tokens[start:end] or (-1 - sequence.seat,)  # not yet known here, but on the device
            if scores:
                kept += range(row + scores.start, row + scores.stop)
                kept_slots += [sequence.slot] * len(scores)
            if draws:
                kept.append(row + end - 1)
                kept_slots.append(sequence.slot)

        host = self._transfer.next_host()
        replays = [self._stage(host, "read", tiles, tokens, replacements)]
        if kept:
            replays.append(self._stage(host, "predict", self._runs(kept_slots), kept, replacements))
        host["pages"][: len(pages)] = pages
        self._transfer.upload("pages", len(pages))
        for replay in replays:
            replay()

    def _runs(self, slots: list[int]) -> list[int]:
        tiles: list[int] = []
        start = 0
        for slot, run in groupby(slots):
            end = start + len(list(run))
            for row in range(start, end, self._tile_rows):
                tiles += row, min(self._tile_rows, end - row), slot, 0, 0
            start = end
        return tiles

    def _stage(
        self, host: dict[str, np.ndarray], part: str, tiles: list[int], inputs: list[int], replacements: bool
    ) -> Replay:
        rows, tile_count = len(inputs), len(tiles) // len(Tile)
        shape, replay = self._recordings[part].fitting(rows, rows == tile_count, replacements)
        host[f"{part}_counts"][:] = rows, tile_count
        host[f"{part}_inputs"][:rows] = inputs
        host[f"{part}_tiles"].reshape(-1)[: len(tiles)] = tiles
        host[f"{part}_tiles"][tile_count : shape.tiles] = 0
        return replay

    def _rows(self, part: str, shape: Shape) -> Rows:
        arrays = self._transfer.device
        counts, tiles, inputs = (arrays[f"{part}_{name}"] for name in ("counts", "tiles", "inputs"))
        return Rows(shape, counts, tiles, inputs, arrays["pages"], self._last_tokens)
