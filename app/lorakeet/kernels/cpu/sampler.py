"""Sampling, a row a task, with no sort: top-k and top-p are each a search for a threshold."""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, uint32

from lorakeet.kernels.cpu.native import Float, Floats, Ints, as_pointer, kernel
from lorakeet.kernels.cpu.numerics import HALF, NEVER, ONE, ZERO, add, copy, exponentiate, fill, largest
from lorakeet.kernels.layout import FAILED, LOGIT_LIMIT, MAX_ALTERNATIVES, Choice, Knob

CHOICE_COLUMNS, KNOB_COLUMNS, RESULT_COLUMNS = len(Choice), len(Knob), 1 + MAX_ALTERNATIVES
LIMIT = float32(LOGIT_LIMIT)
SCRATCH_ROWS = 4
BUNCH = 128  # tokens with one maximum


class Sample(NamedTuple):
    logits: Floats
    logits_stride: int
    vocab_size: int
    choices: Ints
    knobs: Floats
    masks: Ints
    counts: Ints
    biases: Floats
    last_tokens: Ints
    tokens: Ints
    logprobs: Floats


def sample(op: Sample, row: int, scratch: Floats) -> None:
    raw, size = op.logits + row * op.logits_stride, op.vocab_size
    choice, knobs = op.choices + row * CHOICE_COLUMNS, op.knobs + row * KNOB_COLUMNS
    seat, forced, alternatives = (
        choice[Choice.SEAT.value],
        choice[Choice.FORCED.value],
        choice[Choice.ALTERNATIVES.value],
    )
    tokens, logprobs = op.tokens + row * RESULT_COLUMNS, op.logprobs + row * RESULT_COLUMNS
    token = forced
    if not _all_finite(raw, size):
        token = FAILED
    elif forced < 0:
        _adjust(op, row, scratch, raw)
        token = _draw(scratch, size, choice, knobs)
        if choice[Choice.PENALIZED.value]:
            op.counts[seat * size + token] += 2
    if forced < 0:
        op.last_tokens[seat] = max(token, 0)
    tokens[0] = token
    if alternatives >= 0 and token != FAILED:
        top = largest(raw, size)
        copy(scratch, raw, size)
        log_total = np.log(exponentiate(scratch, size, top, ONE))
        _rank(raw, size, tokens + 1, alternatives)
        for column in range(1 + alternatives):
            logprobs[column] = np.float64(raw[tokens[column]]) - top - log_total


@kernel
def _all_finite(values: Floats, count: int) -> bool:
    nothing = ZERO
    for index in range(count):
        nothing += values[index] * ZERO
    return bool(nothing == ZERO)


@kernel
def _adjust(op: Sample, row: int, logits: Floats, raw: Floats) -> None:
    size, choice, knobs = op.vocab_size, op.choices + row * CHOICE_COLUMNS, op.knobs + row * KNOB_COLUMNS
    seat = choice[Choice.SEAT.value]
    copy(logits, raw, size)
    if choice[Choice.BIASED.value]:
        add(logits, op.biases + seat * size, size)
    if choice[Choice.PENALIZED.value]:
        counts, repetition = op.counts + seat * size, knobs[Knob.REPETITION.value]
        presence, frequency = knobs[Knob.PRESENCE.value], knobs[Knob.FREQUENCY.value]
        for token in range(size):
            if counts[token]:
                logit = logits[token] / repetition if logits[token] > ZERO else logits[token] * repetition
                logits[token] = (
                    logit - (presence if counts[token] > 1 else ZERO) - frequency * float32(counts[token] >> 1)
                )
    for token in range(size):
        logits[token] = LIMIT if logits[token] > LIMIT else -LIMIT if logits[token] < -LIMIT else logits[token]
    if choice[Choice.MASKED.value]:
        mask = op.masks + row * -(-size // 32)
        for token in range(size):
            logits[token] = logits[token] if mask[token >> 5] >> (token & 31) & 1 else NEVER


@kernel
def _draw(logits: Floats, size: int, choice: Ints, knobs: Floats) -> int:
    """The candidates' logits, odds, noise and ids lie side by side, and shrink together."""
    odds, noise, ids = logits + size, logits + 2 * size, as_pointer(logits + 3 * size, np.int32)
    top, count, cutoff = largest(logits, size), size, NEVER
    if knobs[Knob.INVERSE_TEMPERATURE.value] == 0 or top == NEVER:
        token = 0
        while logits[token] != top:
            token += 1
        return token
    top_k = choice[Choice.TOP_K.value]
    if top_k:
        count = _shortlist(logits, odds, ids, size, top, top_k, noise)
        cutoff, count = _keep_best(logits, odds, ids, count, top, top_k)
    else:
        for index in range(size):
            ids[index] = index
    copy(odds, logits, count)
    total = exponentiate(odds, count, top, knobs[Knob.INVERSE_TEMPERATURE.value])
    if knobs[Knob.TOP_P.value] < ONE:
        cutoff, count = _threshold(logits, odds, ids, count, top, max(knobs[Knob.TOP_P.value] * total, HALF))
    least, key_low, key_high = knobs[Knob.MIN_P.value], choice[Choice.KEY_LOW.value], choice[Choice.KEY_HIGH.value]
    for index in range(count):
        odds[index] = odds[index] if (logits[index] >= cutoff) & (odds[index] >= least) else ZERO
    for index in range(count):
        bits = _scramble(uint32(_scramble(uint32(ids[index] ^ key_low)) + key_high))
        noise[index] = (float32(bits) + HALF) * float32(2.0**-32)
    return int(ids[_race(odds, noise, count)])


@kernel
def _shortlist(logits: Floats, spare: Floats, ids: Ints, size: int, top: Float, top_k: int, maxima: Floats) -> int:
    """Moves a few tokens to the front, among them the best k: none of those is below the k-th best bunch's maximum."""
    count = -(-size // BUNCH)
    starts = as_pointer(maxima + count, np.int32)
    for bunch in range(count):
        maxima[bunch], starts[bunch] = largest(logits + bunch * BUNCH, min(BUNCH, size - bunch * BUNCH)), bunch * BUNCH
    floor, count = _keep_best(maxima, spare, starts, count, top, top_k)
    kept = 0
    for bunch in range(count):
        for token in range(starts[bunch], min(starts[bunch] + BUNCH, size)):
            if logits[token] >= floor:
                logits[kept], ids[kept] = logits[token], token
                kept += 1
    return kept


@kernel
def _keep_best(logits: Floats, spare: Floats, ids: Ints, count: int, top: Float, wanted: int) -> tuple[Float, int]:
    """With ties for the last place. Returns a value that only they reach, and their number."""
    fill(spare, ONE, count)
    cutoff, count = _threshold(logits, spare, ids, count, top, float32(wanted))
    return cutoff, _keep(logits, spare, ids, count, cutoff)


@kernel
def _threshold(logits: Floats, weights: Floats, ids: Ints, count: int, top: Float, target: Float) -> tuple[Float, int]:
    """A cutoff that keeps the fewest top logits whose weights reach `target`, and how many candidates are left."""
    low, high = -LIMIT, np.nextafter(top, float32(np.inf))  # what is at least `low` is enough; `high` is too strict
    from_low, from_high, reach = count, 0, ONE
    while from_low - from_high > 1:
        middle = max(HALF * low + HALF * high, high - reach)  # the answer is usually near the top
        reach += reach
        if not low < middle < high:
            if high - reach > low:  # a step that was lost in rounding
                continue
            break
        weight, number = ZERO, np.int32(0)
        for index in range(count):
            weight += weights[index] if logits[index] >= middle else ZERO
        for index in range(count):
            number = np.int32(number + (logits[index] >= middle))
        if weight < target:
            high, from_high = middle, int(number)
            continue
        low, from_low = middle, int(number)
        if 8 * number < count:
            count = _keep(logits, weights, ids, count, low)
    return low, count


@kernel
def _keep(logits: Floats, weights: Floats, ids: Ints, count: int, cutoff: Float) -> int:
    kept = 0
    for index in range(count):
        if logits[index] >= cutoff:
            logits[kept], weights[kept], ids[kept] = logits[index], weights[index], ids[index]
            kept += 1
    return kept


@kernel
def _race(odds: Floats, noise: Floats, count: int) -> int:
    """argmax of odds / -log(1 - noise). That wait is at least the noise, so few candidates need the logarithm."""
    winner, best = 0, ZERO
    for index in range(count):
        if odds[index] > best * noise[index]:
            speed = odds[index] / -np.log1p(-min(noise[index], float32(1 - 2.0**-24)))
            if speed > best:
                winner, best = index, speed
    return winner


@kernel
def _scramble(bits: Any) -> Any:
    bits = uint32(uint32(bits ^ bits >> uint32(16)) * uint32(0x85EBCA6B))
    bits = uint32(uint32(bits ^ bits >> uint32(13)) * uint32(0xC2B2AE35))
    return uint32(bits ^ bits >> uint32(16))


@kernel
def _rank(logits: Floats, size: int, best: Ints, wanted: int) -> None:
    """The likeliest tokens in order, by insertion: after the first few, hardly any token gets in."""
    to_beat = NEVER
    for token in range(size if wanted else 0):
        if logits[token] > to_beat:
            place = min(token, wanted - 1)
            while place > 0 and logits[best[place - 1]] < logits[token]:
                best[place] = best[place - 1]
                place -= 1
            best[place] = token
            to_beat = logits[best[wanted - 1]] if token >= wanted - 1 else NEVER
