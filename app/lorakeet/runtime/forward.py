"""From a step's plan to its logits: writes the plan down as tiles, and replays the decoder on them."""

from array import array
from collections.abc import Callable
from struct import Struct

from torch import Tensor

from lorakeet.kernels.layout import PAGE, Rows, Shape, Tile
from lorakeet.models.decoder import Decoder
from lorakeet.runtime.recordings import ByShape, Replay
from lorakeet.runtime.transfer import Transfer
from lorakeet.scheduling.scheduler import Limits
from lorakeet.scheduling.sequence import StepPlan

_tile = Struct(f"{len(Tile)}i").pack
PADDING_TILE = _tile(*[0] * len(Tile))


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
        tiles: list[bytes] = []
        tokens: list[int] = []
        kept: list[int] = []
        kept_slots: list[int] = []
        pages, most = array("i"), self._tile_rows
        for sequence, start, end, scores, draws in plan.chunks:
            row, slot = len(tokens) - start, sequence.slot  # plus a position
            if end - start == 1:
                tiles.append(_tile(row + start, 1, slot, start, len(pages)))
            else:
                tiles += (_tile(row + at, min(most, end - at), slot, at, len(pages)) for at in range(start, end, most))
            pages += sequence.pages
            tokens += sequence.tokens[start:end] or (-1 - sequence.seat,)  # not yet known here, but on the device
            if scores:
                kept += range(row + scores.start, row + scores.stop)
                kept_slots += [slot] * len(scores)
            if draws:
                kept.append(row + end - 1)
                kept_slots.append(slot)

        self._transfer.next_host()
        replays = [self._stage("read", tiles, tokens, replacements)]
        if kept:
            replays.append(self._stage("predict", self._runs(kept_slots), kept, replacements))
        self._transfer.write("pages", pages.tobytes())
        self._transfer.upload("pages", len(pages) * pages.itemsize)
        for replay in replays:
            replay()

    def _runs(self, slots: list[int]) -> list[bytes]:
        tiles, first = [], 0
        for row, slot in enumerate([*slots, -1]):
            if slot != slots[first] or row - first == self._tile_rows:
                tiles.append(_tile(first, row - first, slots[first], 0, 0))
                first = row
        return tiles

    def _stage(self, part: str, tiles: list[bytes], inputs: list[int], replacements: bool) -> Replay:
        shape, replay = self._recordings[part].fitting(len(inputs), len(inputs) == len(tiles), replacements)
        self._transfer.write(f"{part}_counts", _integers([len(inputs), len(tiles)]))
        self._transfer.write(f"{part}_inputs", _integers(inputs))
        self._transfer.write(f"{part}_tiles", b"".join(tiles) + PADDING_TILE * (shape.tiles - len(tiles)))
        return replay

    def _rows(self, part: str, shape: Shape) -> Rows:
        arrays = self._transfer.device
        counts, tiles, inputs = (arrays[f"{part}_{name}"] for name in ("counts", "tiles", "inputs"))
        return Rows(shape, counts, tiles, inputs, arrays["pages"], self._last_tokens)


def _integers(values: list[int]) -> bytes:
    return array("i", values).tobytes()
