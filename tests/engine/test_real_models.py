"""Real weights, where rounding matters: GPT-2's logits lie near -120."""

import pytest
import torch
import transformers

from support.adapters import make_peft
from support.engine import LocalEngine, assert_matches_oracle, converted, oracle_scores, request
from support.models import GPT2, SMOL

TEXT = (
    "The lighthouse keeper climbed the ninety-one steps at dusk, as he had done every evening since 1962. "
    "From the top he could see the ferry, a few gulls, and the storm that the radio had promised since noon. "
    "He wound the clockwork, wiped the lens, and wrote in the log: wind from the west, nothing to report."
)


@pytest.fixture(scope="module", params=[GPT2, SMOL])
def real(request):
    model = transformers.AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.float32)
    return request.param, model, transformers.AutoTokenizer.from_pretrained(request.param).encode(TEXT)


def mean_error(scores, exact):
    return float((torch.tensor(scores) - torch.tensor(exact)).abs().mean())


def test_float32_matches_transformers_and_peft(real, tmp_path):
    name, model, prompt = real
    adapted, engine = make_peft(model, tmp_path / "adapter", strength=0.01), LocalEngine(name)
    adapter = converted(engine, tmp_path / "adapter")
    base, tuned = engine.run(*(request(prompt, 12, prompt_logprobs=0, adapter=each) for each in ((), adapter)))
    assert_matches_oracle(model, prompt, base)
    assert_matches_oracle(adapted, prompt, tuned)
    assert mean_error(base.prompt_logprobs, tuned.prompt_logprobs) > 0.01


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_error_is_no_larger_than_transformers_own(real, dtype):
    name, model, prompt = real
    (answer,) = LocalEngine(name, dtype=dtype).run(request(prompt, 12, prompt_logprobs=0))
    rounded = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    for module in rounded.modules():
        if isinstance(module, transformers.Conv1D):  # in its own layout, torch takes half a minute on a CPU
            module.weight.data = module.weight.data.T.contiguous().T
    exact, theirs = oracle_scores(model, prompt, answer), oracle_scores(rounded, prompt, answer)
    assert mean_error(answer.prompt_logprobs + answer.logprobs, exact) <= mean_error(theirs, exact)


def test_8_bit_weights_stay_close(real):
    name, model, prompt = real
    engine = LocalEngine(name, device="cpu", quantize="int8")
    (answer,) = engine.run(request(prompt, 12, prompt_logprobs=0))
    assert 0 < mean_error(answer.prompt_logprobs + answer.logprobs, oracle_scores(model, prompt, answer)) < 0.15
