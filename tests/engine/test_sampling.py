"""The sampler against transformers' own logits processors."""

from collections import Counter

import pytest
import torch
import transformers
from scipy.stats import chisquare

from support.engine import random_prompt, request
from support.models import oracle_logprobs

PROMPT = random_prompt(6)
DRAWS = 4000


@torch.no_grad()
def distribution(model, prompt, output, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, **penalties):
    ids = torch.tensor([prompt + output])
    logits = model(input_ids=ids).logits[:, -1]
    for token, bias in penalties.get("logit_bias", {}).items():
        logits[0, token] += bias
    logits = transformers.RepetitionPenaltyLogitsProcessor(penalties.get("repetition_penalty", 1.0))(ids, logits)
    for token, times in Counter(output).items():
        logits[0, token] -= penalties.get("presence_penalty", 0) + times * penalties.get("frequency_penalty", 0)
    logits = transformers.TopKLogitsWarper(top_k or logits.numel())(ids, logits / temperature)
    logits = transformers.MinPLogitsWarper(min_p)(ids, transformers.TopPLogitsWarper(top_p)(ids, logits))
    return logits[0].double().softmax(0)


def assert_fits(tokens, chances):
    counts, expected = torch.bincount(torch.tensor(tokens), minlength=len(chances)), chances * len(tokens)
    assert not counts[chances == 0].any()
    rare = (expected < 5) & (chances > 0)  # the test wants these pooled
    bins = [(counts[expected >= 5], expected[expected >= 5])]
    bins += [(counts[rare].sum()[None], expected[rare].sum()[None])] if rare.any() else []
    assert chisquare(*(torch.cat(column) for column in zip(*bins, strict=True))).pvalue > 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1},
        {"temperature": 0.4},
        {"temperature": 1.5, "top_k": 12},
        {"temperature": 0.5, "top_p": 0.7},
        {"temperature": 0.8, "top_k": 40, "top_p": 0.6},
        {"temperature": 0.7, "min_p": 0.1},
        {"temperature": 0.6, "top_k": 30, "repetition_penalty": 1.3, "logit_bias": dict.fromkeys(PROMPT, 5.0)},
    ],
)
def test_frequencies_fit_the_exact_distribution(tiny, options):
    answers = tiny.engine.run(*(request(PROMPT, 1, seed=seed, **options) for seed in range(DRAWS)))
    assert_fits([answer.tokens[0] for answer in answers], distribution(tiny.model, PROMPT, [], **options))


def test_draws_are_independent_across_positions_and_choices(tiny):
    options = {"temperature": 1e4, "logit_bias": dict.fromkeys(range(4), 1e6)}  # four tokens, all but equally likely
    answers = tiny.engine.run(*(request(PROMPT, 200, seed=1, choice=choice, **options) for choice in range(16)))
    rows = torch.tensor([answer.tokens for answer in answers])
    for first, second in (rows[:, ::2], rows[:, 1::2]), (rows[::2], rows[1::2]):
        assert_fits((4 * first + second).flatten().tolist(), torch.full((16,), 1 / 16, dtype=torch.double))


@pytest.mark.parametrize(
    "penalties",
    [{"repetition_penalty": 0.5}, {"presence_penalty": -2.0}, {"frequency_penalty": 0.4, "logit_bias": {3: 9, 8: 9}}],
)
def test_greedy_decoding_follows_the_penalties(tiny, penalties):
    plain, answer = tiny.engine.run(request(PROMPT, 30), request(PROMPT, 30, **penalties))
    expected = []
    for _ in range(30):
        expected.append(int(distribution(tiny.model, PROMPT, expected, **penalties).argmax()))
    assert answer.tokens == expected != plain.tokens


@pytest.mark.parametrize("options", [{"temperature": 1e-40}, {"top_p": 1e-40}, {"top_k": 1}, {"min_p": 1.0}])
def test_the_narrowest_settings_are_greedy(tiny, options):
    greedy, narrow = tiny.engine.run(request(PROMPT), request(PROMPT, **{"temperature": 1} | options))
    assert narrow.tokens == greedy.tokens


def test_alternatives_are_the_models_own_whatever_the_options(tiny):
    options = {"temperature": 3, "top_k": 2, "repetition_penalty": 2, "logit_bias": {4: 50}}
    (answer,) = tiny.engine.run(request(PROMPT, 5, logprobs=20, prompt_logprobs=20, **options))
    scores = answer.outputs[0].prompt_scores + [output.score for output in answer.outputs]
    expected = oracle_logprobs(tiny.model, PROMPT + answer.tokens[:-1]).topk(20)
    assert [score.top_ids for score in scores] == expected.indices.tolist()
    assert torch.allclose(torch.tensor([score.top_logprobs for score in scores]), expected.values, atol=1e-3)
