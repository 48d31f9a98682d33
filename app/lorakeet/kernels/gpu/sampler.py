"""`reference.sample` in two kernels, with no sort.

The first adjusts the logits, over the whole chip, and notes the maximum of each bunch of 64. The second gives a row to
one program, which uses those maxima to visit only the bunches that can matter (see `drawing`).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels import layout
from lorakeet.kernels.gpu.arguments import fixed
from lorakeet.kernels.gpu.drawing import BUNCH, INFINITY, Filters, draw, take_best
from lorakeet.kernels.gpu.hardware import power_of_two

SEAT, FORCED, ALTERNATIVES, TOP_K, PENALIZED, BIASED, MASKED, KEY_LOW, KEY_HIGH = (
    tl.constexpr(int(choice)) for choice in layout.Choice
)
INVERSE_TEMPERATURE, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY = (tl.constexpr(int(knob)) for knob in layout.Knob)
CHOICES, KNOBS, RESULTS = fixed(len(layout.Choice), len(layout.Knob), 1 + layout.MAX_ALTERNATIVES)
LOGIT_LIMIT, FAILED = fixed(layout.LOGIT_LIMIT, layout.FAILED)
SURVEYED = tl.constexpr(32)  # bunches in a program of the first kernel


class Survey(NamedTuple):
    """What the first kernel leaves for the second. All but the first two are [rows, bunches]."""

    logits: tl.tensor
    adjusted: tl.tensor  # [rows, bunches * BUNCH], filled up with -inf
    maxima: tl.tensor  # of the adjusted logits
    raw_maxima: tl.tensor  # +inf where a logit is not finite
    raw_sums: tl.tensor  # of exp(logit - its bunch's maximum)
    listed: tl.tensor  # int32: room for the second kernel's list of bunches
    vocab_size: tl.constexpr
    stride: tl.constexpr  # of the logits
    bunches: tl.constexpr


def make_survey(logits: Tensor, vocab_size: int) -> Survey:
    """With room for every row of the logits, so that recordings of all sizes can share it."""
    bunches = triton.cdiv(vocab_size, SURVEYED.value * BUNCH.value) * SURVEYED.value
    floats = (logits.new_empty(len(logits), bunches * width) for width in (BUNCH.value, 1, 1, 1))
    listed = logits.new_empty(len(logits), bunches, dtype=torch.int32)
    return Survey._make((logits, *floats, listed, *fixed(vocab_size, logits.stride(0), bunches)))


def sample(rows: layout.SamplerRows, survey: Survey) -> None:
    shared = (rows.count, rows.choices, rows.knobs, rows.counts, survey)
    adjust[rows.size, survey.bunches.value // SURVEYED.value](*shared, rows.biases, rows.masks)
    choose[(rows.size,)](*shared, rows.last_tokens, rows.tokens, rows.logprobs, num_warps=8)


@triton.jit(do_not_specialize_on_alignment=["count", "choices", "knobs", "masks"])
def adjust(
    count: tl.tensor,
    choices: tl.tensor,
    knobs: tl.tensor,
    counts: tl.tensor,
    survey: Survey,
    biases: tl.tensor,
    masks: tl.tensor,
) -> None:
    """adjusted = mask(clamp(penalize(logits + bias))), and the figures of each bunch

    Grid [rows, bunches / SURVEYED]. Overwrites the survey's rows.
    """
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(count):
        return
    choice = choices + row * CHOICES
    bunches = tl.program_id(1) * SURVEYED + tl.arange(0, SURVEYED)
    ids = bunches[:, None] * BUNCH + tl.arange(0, BUNCH)[None, :]
    real = ids < survey.vocab_size
    logits = tl.load(survey.logits + row * survey.stride + ids, real, -INFINITY)
    raw_maxima = tl.max(tl.where((tl.abs(logits) < INFINITY) | ~real, logits, INFINITY), 1)
    tl.store(survey.raw_maxima + row * survey.bunches + bunches, raw_maxima)
    if tl.load(choice + ALTERNATIVES) >= 0:
        sums = tl.sum(tl.where(real, tl.exp(logits - raw_maxima[:, None]), 0.0), 1)
        tl.store(survey.raw_sums + row * survey.bunches + bunches, sums)
    if tl.load(choice + FORCED) >= 0:
        return
    seat = tl.load(choice + SEAT).to(tl.int64) * survey.vocab_size
    if tl.load(choice + BIASED) != 0:
        logits += tl.load(biases + seat + ids, real, 0.0)
    if tl.load(choice + PENALIZED) != 0:
        logits = _penalize(logits, tl.load(counts + seat + ids, real, 0), knobs + row * KNOBS)
    logits = tl.where(real, tl.minimum(tl.maximum(logits, -LOGIT_LIMIT), LOGIT_LIMIT), -INFINITY)
    if tl.load(choice + MASKED) != 0:
        words = tl.load(masks + row * ((survey.vocab_size + 31) // 32) + ids // 32, real, 0)
        logits = tl.where((words >> (ids % 32)) & 1 != 0, logits, -INFINITY)
    tl.store(survey.adjusted + row * survey.bunches * BUNCH + ids, logits)
    tl.store(survey.maxima + row * survey.bunches + bunches, tl.max(logits, 1))


@triton.jit
def _penalize(logits: tl.tensor, counts: tl.tensor, knobs: tl.tensor) -> tl.tensor:
    repetition = tl.load(knobs + REPETITION)
    logits = tl.where(counts > 0, tl.where(logits > 0, tl.div_rn(logits, repetition), logits * repetition), logits)
    return logits - tl.where(counts > 1, tl.load(knobs + PRESENCE), 0.0) - tl.load(knobs + FREQUENCY) * (counts // 2)


@triton.jit(do_not_specialize_on_alignment=["count", "choices", "knobs", "last_tokens", "tokens", "logprobs"])
def choose(
    count: tl.tensor,
    choices: tl.tensor,
    knobs: tl.tensor,
    counts: tl.tensor,
    survey: Survey,
    last_tokens: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
) -> None:
    """Draws or scores each row's token.

    Grid [rows]. Overwrites the row's tokens and logprobs, and for a draw its seat's last token and one count.
    """
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(count):
        return
    choice = choices + row * CHOICES
    seat, forced = tl.load(choice + SEAT).to(tl.int64), tl.load(choice + FORCED)
    raw_maxima = _load_bunches(survey.raw_maxima, survey, row, -INFINITY)
    token = tl.where(tl.max(raw_maxima) == INFINITY, FAILED, forced)
    if forced < 0:
        if tl.max(raw_maxima) < INFINITY:
            token = _draw(survey, row, choice, knobs + row * KNOBS)
            if tl.load(choice + PENALIZED) != 0:
                tl.atomic_add(counts + seat * survey.vocab_size + token, 2, sem="relaxed")  # one thread, once
        tl.store(last_tokens + seat, tl.maximum(token, 0))
    tl.store(tokens + row * RESULTS, token)
    alternatives = tl.load(choice + ALTERNATIVES)
    if (alternatives >= 0) & (token != FAILED):
        _score(survey, row, raw_maxima, token, alternatives, tokens + row * RESULTS, logprobs + row * RESULTS)


@triton.jit
def _load_bunches(figures: tl.tensor, survey: Survey, row: tl.tensor, default: tl.constexpr) -> tl.tensor:
    bunches = tl.arange(0, power_of_two(survey.bunches))
    return tl.load(figures + row * survey.bunches + bunches, bunches < survey.bunches, default)


@triton.jit
def _draw(survey: Survey, row: tl.tensor, choice: tl.tensor, knobs: tl.tensor) -> tl.tensor:
    logits, maxima = (
        survey.adjusted + row * survey.bunches * BUNCH,
        _load_bunches(survey.maxima, survey, row, -INFINITY),
    )
    filters = Filters(
        tl.load(knobs + INVERSE_TEMPERATURE), tl.load(choice + TOP_K), tl.load(knobs + TOP_P), tl.load(knobs + MIN_P)
    )
    key = (tl.load(choice + KEY_LOW), tl.load(choice + KEY_HIGH))
    if (filters.inverse_temperature == 0) | (tl.max(maxima) == -INFINITY):
        token = take_best(logits, survey.vocab_size, maxima, INFINITY, -1)[0]
    else:
        token = draw(logits, maxima, survey.listed + row * survey.bunches, filters, key)
    return token


@triton.jit
def _score(
    survey: Survey,
    row: tl.tensor,
    maxima: tl.tensor,
    token: tl.tensor,
    alternatives: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
) -> None:
    logits, top = survey.logits + row * survey.stride, tl.max(maxima)
    log_total = tl.log(tl.sum(_load_bunches(survey.raw_sums, survey, row, 0.0) * tl.exp(maxima - top)))
    tl.store(logprobs, tl.load(logits + token) - top - log_total)
    logit = tl.full((), INFINITY, tl.float32)
    for place in range(1, 1 + alternatives):
        token, logit, maxima = take_best(logits, survey.vocab_size, maxima, logit, token)
        tl.store(tokens + place, token)
        tl.store(logprobs + place, logit - top - log_total)
