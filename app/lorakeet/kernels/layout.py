"""How a step's batch and the adapters lie in memory. Every backend reads the same tensors."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

PAGE = 16  # tokens in a page of the KV cache
PANEL = 16  # columns in a panel of a matrix
MAX_RANK = 256
MAX_ALTERNATIVES = 20


def padded(width: int) -> int:
    return -(-width // PANEL) * PANEL


def write_panels(matrix: Tensor, target: Tensor) -> None:
    """Lays out `matrix`, given as [..., width, depth], in `target`, as AdapterPool describes."""
    *batch, width, depth = matrix.shape
    panels = target.view(*batch, -1, depth, PANEL).transpose(-1, -2)
    whole, rest = divmod(width, PANEL)
    panels[..., :whole, :, :] = matrix[..., : whole * PANEL, :].unflatten(-2, (whole, PANEL))
    if rest:
        panels[..., whole, :rest, :], panels[..., whole, rest:, :] = matrix[..., whole * PANEL :, :], 0


class Activation(IntEnum):
    GELU_TANH = 0
    GELU = 1
    SILU = 2
    RELU = 3


class Tile(IntEnum):
    """The columns of `Rows.tiles`. A tile is a run of rows with one adapter; up to `select`, of one sequence too."""

    ROW = 0  # its first row
    COUNT = 1  # its rows; 0 in the tiles that pad a shape, whose other columns are 0 as well
    SLOT = 2  # its adapter; slot 0 is the base model
    POSITION = 3  # of its first row in the sequence
    PAGES = 4  # where the sequence's page numbers begin in `Rows.pages`


class Shape(NamedTuple):
    """What a recording may take for granted."""

    rows: int  # at most this many rows
    tiles: int  # at most this many tiles; the first `tiles` entries of `Rows.tiles` are all valid
    decoding: bool  # tile i is row i alone, or padding
    replacements: bool  # some adapter may replace a linear's weight


@dataclass(frozen=True)
class Rows:
    """The rows of a step, all in int32. Rows from counts[0] on are padding: they hold anything and may be ignored."""

    shape: Shape
    counts: Tensor  # [2]: the live rows and the live tiles
    tiles: Tensor  # [tiles, len(Tile)]
    # [rows]. For `embed` a token id, or -1 - seat for the token that was last drawn in that seat.
    # For `select` the row to keep.
    inputs: Tensor
    pages: Tensor  # flat: position p of a sequence lies in page pages[tile.PAGES + p // PAGE]
    last_tokens: Tensor  # [seats]


class Entry(IntEnum):
    """The columns of `AdapterPool.table`. All but RANK are element offsets, where 0 means that there is none."""

    RANK = 0  # 0 for no low-rank update; not padded
    DOWN = 1  # in `matrices`: [inputs, rank]
    UP = 2  # in `matrices`: [rank, outputs], with the adapter's scale folded in
    WEIGHT = 3  # in `matrices`: [inputs, outputs]; a norm's is in `vectors`
    GAIN = 4  # in `vectors`: [outputs]
    BIAS = 5  # in `vectors`: [outputs]


@dataclass(frozen=True)
class AdapterPool:
    """Every resident adapter. `matrices` and `vectors` are two views of the same bytes.

    A matrix [depth, width] is stored as panels [padded(width) / PANEL, depth, PANEL], filled up with zeros: element
    (k, n) is at offset + (n // PANEL * depth + k) * PANEL + n % PANEL. Every offset is a multiple of PANEL.
    An embedding's inputs are its rows.
    """

    matrices: Tensor  # flat, in the model's type
    vectors: Tensor  # flat float32
    table: Tensor  # int64 [slots, modules, len(Entry)]; slot 0 is all zeros
    exact_gelu: Tensor  # int32 [slots]: nonzero turns GELU_TANH into GELU


class Choice(IntEnum):
    """The columns of `SamplerRows.choices`."""

    SEAT = 0
    FORCED = 1  # a token to score, with no draw and no change to any seat; -1 to draw
    ALTERNATIVES = 2  # -1 for no log-probabilities
    TOP_K = 3  # 0 is off
    PENALIZED = 4  # nonzero: the seat's `counts` are live, and the penalties apply
    BIASED = 5  # nonzero: the seat's `biases` are live
    MASKED = 6  # nonzero: the row's `masks` are live
    KEY_LOW = 7  # 64 bits that decide the noise
    KEY_HIGH = 8


class Knob(IntEnum):
    """The columns of `SamplerRows.knobs`."""

    INVERSE_TEMPERATURE = 0  # 0 is greedy; at most LOGIT_LIMIT
    TOP_P = 1
    MIN_P = 2
    REPETITION = 3  # from 1 / LOGIT_LIMIT to LOGIT_LIMIT
    PRESENCE = 4
    FREQUENCY = 5


LOGIT_LIMIT = 1e30  # adjusted logits are clamped to this, so that no penalty makes an infinity
FAILED = -1  # the token of a row whose logits are not all finite; its seat's last token becomes 0


@dataclass(frozen=True)
class SamplerRows:
    """The sampler's inputs, state and results. `reference.sample` is the exact statement of what it does."""

    size: int  # at most this many rows
    vocab_size: int
    count: Tensor  # int32 [1]: the live rows
    choices: Tensor  # int32 [rows, len(Choice)]
    knobs: Tensor  # float32 [rows, len(Knob)]
    masks: Tensor  # int32 [rows, ceil(vocab_size / 32)]: bit t % 32 of word t // 32 allows token t
    # By seat. A draw adds 2 to its token's count, if those are live, and becomes the last token.
    counts: Tensor  # int32 [seats, vocab_size]: twice the times in the output, plus 1 if in the prompt
    biases: Tensor  # float32 [seats, vocab_size]
    last_tokens: Tensor  # int32 [seats]
    # Column 0 is the row's token. Its alternatives follow, likeliest first, and among equals the lowest id.
    tokens: Tensor  # int32 [rows, 1 + MAX_ALTERNATIVES]
    logprobs: Tensor  # float32, the same shape
