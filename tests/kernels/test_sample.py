"""The sampler against its torch form: the same noise, so the same tokens."""

from dataclasses import replace

import pytest
import torch

from lorakeet.kernels.layout import FAILED, LOGIT_LIMIT, MAX_ALTERNATIVES, Choice, Knob, SamplerRows
from lorakeet.kernels.reference import ReferenceKernels

DEFAULTS = {"FORCED": -1, "ALTERNATIVES": -1, "INVERSE_TEMPERATURE": 1.25, "TOP_P": 1, "REPETITION": 1}
PENALTIES = {"PENALIZED": 1, "REPETITION": 1.7, "PRESENCE": 0.6, "FREQUENCY": 0.3}
GREEDY = {"INVERSE_TEMPERATURE": 0}
OPTIONS = [
    {},
    GREEDY | {"ALTERNATIVES": 0},
    GREEDY | PENALTIES | {"MASKED": 1},
    {"TOP_K": 1},
    {"TOP_K": 7, "ALTERNATIVES": MAX_ALTERNATIVES},
    {"TOP_K": 40, "TOP_P": 0.6},
    {"TOP_K": 300, "INVERSE_TEMPERATURE": 0.01, "MASKED": 1},
    {"TOP_P": 0.9},
    {"TOP_P": 0.05, "INVERSE_TEMPERATURE": 0.3},
    {"TOP_P": 0},
    {"MIN_P": 0.3},
    {"INVERSE_TEMPERATURE": LOGIT_LIMIT},
    {"INVERSE_TEMPERATURE": 1 / LOGIT_LIMIT, "MASKED": 1},
    {"PENALIZED": 1, "REPETITION": 1 / LOGIT_LIMIT},
    PENALTIES | {"BIASED": 1, "MASKED": 1, "TOP_K": 20, "TOP_P": 0.9, "MIN_P": 0.01, "ALTERNATIVES": 3},
    {"FORCED": 11, "ALTERNATIVES": 2, "PENALIZED": 1},
]


def make_rows(options, vocab_size, generator):
    size = len(options) + 1  # the last row is padding

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator, dtype=torch.int32)

    choices, knobs = integers(-(1 << 31), 1 << 31, size, len(Choice)), torch.zeros(size, len(Knob))
    for row, own in enumerate(options):
        values = DEFAULTS | {"SEAT": size - 1 - row} | own
        choices[row, : Choice.KEY_LOW] = torch.tensor([values.get(name.name, 0) for name in Choice][: Choice.KEY_LOW])
        knobs[row] = torch.tensor([values.get(name.name, 0.0) for name in Knob])
    return SamplerRows(
        size=size,
        vocab_size=vocab_size,
        count=torch.tensor([len(options)], dtype=torch.int32),
        choices=choices,
        knobs=knobs,
        masks=integers(-(1 << 31), 1 << 31, size, -(-vocab_size // 32)),
        counts=integers(-5, 6, size, vocab_size).clamp(min=0),
        biases=torch.randn(size, vocab_size, generator=generator),
        last_tokens=integers(1, 9, size),
        tokens=torch.zeros(size, 1 + MAX_ALTERNATIVES, dtype=torch.int32),
        logprobs=torch.zeros(size, 1 + MAX_ALTERNATIVES),
    )


def sample(kernels, rows, logits):
    tensors = {name: value for name, value in vars(rows).items() if isinstance(value, torch.Tensor)}
    own = replace(rows, **{name: value.to(kernels.device, copy=True) for name, value in tensors.items()})
    wide = torch.full((rows.size, rows.vocab_size + 19), torch.nan, device=kernels.device)
    own.count.zero_()  # recording may run it
    replay = kernels.record(lambda: kernels.sample(own, wide))
    wide[: len(logits), : rows.vocab_size] = logits
    own.count.copy_(rows.count)
    replay()
    return replace(own, **{name: getattr(own, name).cpu() for name in tensors})


def compare(backend, rows, logits):
    expected = sample(ReferenceKernels(torch.device("cpu"), torch.float32), rows, logits)
    actual = sample(backend.kernels, rows, logits)
    assert actual.tokens[:, 0].tolist() == expected.tokens[:, 0].tolist()
    assert torch.equal(actual.last_tokens, expected.last_tokens)
    assert torch.equal(actual.counts, expected.counts)
    for row in range(len(logits)):
        scored = slice(1 + int(rows.choices[row, Choice.ALTERNATIVES]) if expected.tokens[row, 0] != FAILED else 0)
        assert torch.equal(actual.tokens[row, scored], expected.tokens[row, scored])
        torch.testing.assert_close(actual.logprobs[row, scored], expected.logprobs[row, scored], atol=5e-5, rtol=0)
    return actual.tokens[: len(logits), 0].tolist()


@pytest.mark.parametrize("kind", ["spread", "tied", "far below zero"])
def test_every_option(exact_backend, kind):
    generator = torch.Generator().manual_seed(len(kind))
    rows = make_rows(OPTIONS, 4300 if kind == "spread" else 1001, generator)
    logits = 2 * torch.randn(len(OPTIONS), rows.vocab_size, generator=generator)
    compare(exact_backend, rows, {"spread": logits, "tied": logits.round(), "far below zero": logits - 120}[kind])


def test_a_whole_vocabulary(exact_backend):
    generator = torch.Generator().manual_seed(0)
    rows = make_rows([{"TOP_K": 50, "TOP_P": 0.9, "ALTERNATIVES": 2}, {"TOP_P": 0.8}], 50257, generator)
    compare(exact_backend, rows, torch.randn(2, 50257, generator=generator))


def test_a_mask_that_allows_fewer_tokens_than_top_k(exact_backend):
    generator = torch.Generator().manual_seed(0)
    rows = make_rows([{"TOP_K": 40, "MASKED": 1}, {"TOP_K": 2, "MASKED": 1, "TOP_P": 0.9}], 700, generator)
    rows.masks.zero_()
    rows.masks[:, 21] = 0b10110
    assert set(compare(exact_backend, rows, torch.randn(2, 700, generator=generator))) <= {673, 674, 676}


def test_logits_that_are_not_finite_fail_their_own_row(exact_backend):
    generator = torch.Generator().manual_seed(0)
    rows = make_rows([PENALTIES, {"ALTERNATIVES": 2}, {"FORCED": 3, "ALTERNATIVES": 0}, {}], 130, generator)
    logits = torch.randn(4, 130, generator=generator)
    logits[0, 129], logits[1, 0], logits[2, 64] = torch.nan, torch.inf, -torch.inf
    assert [token == FAILED for token in compare(exact_backend, rows, logits)] == [True, True, True, False]
