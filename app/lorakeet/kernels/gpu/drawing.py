"""Choosing among one row's logits without sorting them, given the maximum of each bunch.

Top-k is a search for a threshold. The k-th largest maximum cannot be above it, which leaves about k bunches to search.
Top-p needs no threshold. Race all tokens; if the likelier ones already hold the mass, the winner is no survivor and
neither is any token below it, so race those above it. A token's wait is fixed, so the first winner that survives is
the one that a race among the survivors would give. That takes about 1 / p rounds, and at worst about log(tokens).
"""

from typing import NamedTuple

import triton
import triton.language as tl

BUNCH = tl.constexpr(64)  # tokens with one maximum
VISITED = tl.constexpr(64)  # bunches in a step of a pass
INFINITY = tl.constexpr(float("inf"))
NO_TOKEN = tl.constexpr(1 << 30)


class Filters(NamedTuple):
    inverse_temperature: tl.tensor
    top_k: tl.tensor
    top_p: tl.tensor
    min_p: tl.tensor


class Field(NamedTuple):
    """The tokens still in question: those of the listed bunches whose logit reaches the floor."""

    logits: tl.tensor
    listed: tl.tensor
    length: tl.tensor
    floor: tl.tensor


@triton.jit
def take_best(
    logits: tl.tensor, VOCAB_SIZE: tl.constexpr, maxima: tl.tensor, last_logit: tl.tensor, last_token: tl.tensor
) -> tl.tuple:
    """The token after `last_token`, likeliest first and then by id; its logit; and the maxima without it."""
    best, bunches = tl.max(maxima), tl.arange(0, maxima.shape[0])
    bunch = tl.min(tl.where(maxima == best, bunches, NO_TOKEN))
    ids = bunch * BUNCH + tl.arange(0, BUNCH)
    values = tl.load(logits + ids, ids < VOCAB_SIZE, -INFINITY)
    left = (values < last_logit) | ((values == last_logit) & (ids > last_token))
    token = tl.min(tl.where(left & (values == best), ids, NO_TOKEN))
    rest = tl.max(tl.where(left & (ids != token), values, -INFINITY))
    return token, best, tl.where(bunches == bunch, rest, maxima)


@triton.jit
def draw(logits: tl.tensor, maxima: tl.tensor, listed: tl.tensor, filters: Filters, key: tl.tuple) -> tl.tensor:
    """Temperature, top-k, top-p and min-p, then the race. Overwrites `listed`."""
    top, floor = tl.max(maxima), tl.full((), -INFINITY, tl.float32)
    if (filters.top_k > 0) & (filters.top_k <= tl.sum((maxima > -INFINITY).to(tl.int32))):
        lowest = tl.min(tl.where(maxima > -INFINITY, maxima, INFINITY))
        floor = _threshold(_count_maxima, maxima, filters.top_k, filters.top_k // 4, lowest, top)
    chosen = (maxima >= floor) & (maxima > -INFINITY)
    tl.store(listed + tl.cumsum(chosen.to(tl.int32)) - 1, tl.arange(0, maxima.shape[0]), chosen)
    length = tl.sum(chosen.to(tl.int32))
    tl.debug_barrier()  # other threads wrote this list
    if filters.top_k > 0:
        floor = _threshold(_count_tokens, Field(logits, listed, length, floor), filters.top_k, 0, floor, top)
    field = Field(logits, listed, length, floor)
    token = _race(field, top, filters, key, 0.0)
    searching = filters.top_p < 1
    while searching:
        odds = _odds(tl.load(logits + token), top, filters)
        above, total = _masses(field, top, filters, odds)
        searching = (odds < 1) & (above >= filters.top_p * total)
        if searching:
            token = _race(field, top, filters, key, odds)
    return token


@triton.jit
def _threshold(
    count: tl.constexpr, among: tl.tuple, k: tl.tensor, slack: tl.tensor, lowest: tl.tensor, highest: tl.tensor
) -> tl.tensor:
    """A value that k to k + slack values reach, or more if the k-th has ties. It bisects bits: 32 steps at most."""
    low, high = _ordered(lowest.to(tl.int32, bitcast=True)).to(tl.int64), _ordered(highest.to(tl.int32, bitcast=True))
    high = high.to(tl.int64) + 1
    while high - low > 1:
        middle = (low + high) >> 1
        reaching = count(among, _ordered(middle.to(tl.int32)).to(tl.float32, bitcast=True))
        low = tl.where(reaching >= k, middle, low)
        high = tl.where(reaching <= k + slack, middle, high)
    return _ordered(low.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into an integer that sorts as the float does, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _count_maxima(maxima: tl.tensor, value: tl.tensor) -> tl.tensor:
    return tl.sum((maxima >= value).to(tl.int32))


@triton.jit
def _count_tokens(field: Field, value: tl.tensor) -> tl.tensor:
    counts = tl.zeros((VISITED, BUNCH), tl.int32)
    for first in range(0, field.length, VISITED):
        counts += (_visit(field, first)[1] >= value).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _visit(field: Field, first: tl.tensor) -> tl.tuple:
    """The ids and logits of some listed bunches, with -inf for tokens that are out of the field."""
    places = first + tl.arange(0, VISITED)[:, None]
    ids = tl.load(field.listed + places, places < field.length, 0) * BUNCH + tl.arange(0, BUNCH)[None, :]
    logits = tl.load(field.logits + ids, places < field.length, -INFINITY)
    return ids, tl.where(logits >= field.floor, logits, -INFINITY)


@triton.jit
def _odds(logits: tl.tensor, top: tl.tensor, filters: Filters) -> tl.tensor:
    return tl.exp((logits - top) * filters.inverse_temperature)


@triton.jit
def _masses(field: Field, top: tl.tensor, filters: Filters, bar: tl.tensor) -> tl.tuple:
    """The sum of the odds above `bar`, and of all."""
    above, total = tl.zeros((VISITED, BUNCH), tl.float32), tl.zeros((VISITED, BUNCH), tl.float32)
    for first in range(0, field.length, VISITED):
        odds = _odds(_visit(field, first)[1], top, filters)
        above += tl.where(odds > bar, odds, 0.0)
        total += odds
    return tl.sum(above), tl.sum(total)


@triton.jit
def _race(field: Field, top: tl.tensor, filters: Filters, key: tl.tuple, bar: tl.tensor) -> tl.tensor:
    """The winner among the tokens whose odds are above `bar` and reach min-p."""
    speeds, leaders = tl.zeros((VISITED, BUNCH), tl.float32), tl.zeros((VISITED, BUNCH), tl.int32)
    for first in range(0, field.length, VISITED):
        ids, logits = _visit(field, first)
        odds = _odds(logits, top, filters)
        speed = tl.where((odds > bar) & (odds >= filters.min_p), odds / _waits(ids, key), 0.0)
        leaders, speeds = tl.where(speed > speeds, ids, leaders), tl.maximum(speed, speeds)
    return tl.min(tl.where(speeds == tl.max(speeds), leaders, NO_TOKEN))


@triton.jit
def _waits(ids: tl.tensor, key: tl.tuple) -> tl.tensor:
    """-log(1 - u). Short waits decide races, and there 1 - u would lose u's digits, so they come from the series."""
    bits = _scramble(_scramble((ids ^ key[0]).to(tl.uint32)) + key[1].to(tl.uint32))
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return tl.where(u < 1 / 32, u * (1 + u * (1 / 2 + u * (1 / 3 + u * 0.25))), -tl.log(1 - u))


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
