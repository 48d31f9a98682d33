"""A request's answer does not depend on its neighbours, or on how the scheduler happens to cut it up."""

import pytest
import torch
from msgspec.structs import replace

from lorakeet.messages import Cancel
from support.engine import LocalEngine, assert_matches_oracle, random_prompt, request
from support.models import save_tiny_model

PAGE_BYTES = 2 * 2 * 2 * 16 * 16 * 4  # layers, keys and values, heads, tokens, padded head, float32
OPTIONS = [
    {},
    {"temperature": 0.9, "top_k": 30, "top_p": 0.9},
    {"temperature": 1.3, "min_p": 0.05, "repetition_penalty": 1.4, "frequency_penalty": 0.7, "prompt_logprobs": 2},
    {"presence_penalty": 1.5, "logit_bias": {5: 4.0, 9: -100.0}},
    {"temperature": 1, "top_p": 0.8, "prompt_logprobs": 0},
]


def requests(tiny, count=10, max_tokens=40):
    adapters = list(tiny.oracles)
    return [
        request(random_prompt(1 + 9 * n, n), max_tokens, adapter=adapters[n % 4], seed=n, **OPTIONS[n % 5])
        for n in range(count)
    ]


def loaded(tiny, engine):
    """With every adapter resident, who shares a step does not depend on the loading thread's pace."""
    engine.run(*(request([1], 1, adapter=adapter) for adapter in tiny.oracles))
    return engine


def assert_same(answers, expected):
    for answer, alone in zip(answers, expected, strict=True):
        assert answer.tokens == alone.tokens[: len(answer.tokens)]
        assert answer.outputs[-1].finish_reason == "length"
        assert answer.logprobs == pytest.approx(alone.logprobs[: len(answer.tokens)], abs=1e-3)
        assert answer.prompt_logprobs == pytest.approx(alone.prompt_logprobs, abs=1e-3)


@pytest.fixture(scope="module")
def alone(tiny):
    engine, answers = LocalEngine(tiny.folder), []
    for each in requests(tiny):
        answers += engine.run(each)
        assert_matches_oracle(tiny.oracles[each.adapter], each.prompt, answers[-1])
        assert len(answers[-1].tokens) == 40
    return answers


@pytest.mark.parametrize("runs_ahead", [False, True])
class TestSameAsAlone:
    def test_in_a_mixed_batch(self, tiny, alone, runs_ahead):
        engine = loaded(tiny, LocalEngine(tiny.folder, runs_ahead))
        assert_same(engine.run(*requests(tiny)), alone)
        assert max(stats.batch_size for stats in engine.stats) == 10

    def test_chunked(self, tiny, alone, runs_ahead):
        assert_same(LocalEngine(tiny.folder, runs_ahead, max_step_tokens=7).run(*requests(tiny)), alone)

    def test_preempted(self, tiny, alone, runs_ahead):
        engine = loaded(tiny, LocalEngine(tiny.folder, runs_ahead, kv_memory=12 * PAGE_BYTES))
        assert_same(engine.run(*requests(tiny)), alone)
        assert engine.stats[-1].preemptions > 0
        assert engine.stats[-1].kv_usage == 0

    def test_from_the_prefix_cache(self, tiny, alone, runs_ahead):
        engine = LocalEngine(tiny.folder, runs_ahead)
        engine.run(*requests(tiny))
        again = engine.run(*(batch := requests(tiny)))
        assert_same(again, alone)
        reusable = [(len(each.prompt) - 1) // 16 * 16 if each.prompt_logprobs is None else 0 for each in batch]
        assert [answer.outputs[0].cached_tokens for answer in again] == reusable

    def test_with_room_for_one_adapter_at_a_time(self, tiny, alone, runs_ahead):
        largest = max(len(tiny.engine.runner.adapters.read(adapter).result()) for adapter in tiny.oracles if adapter)
        engine = LocalEngine(tiny.folder, runs_ahead, adapter_memory=largest)
        assert_same(engine.run(*requests(tiny)), alone)
        assert engine.stats[-1].adapter_loads > 3

    def test_beside_cancelled_requests(self, tiny, alone, runs_ahead):
        engine = LocalEngine(tiny.folder, runs_ahead, max_batch=12, max_step_tokens=50)
        kept, dropped = requests(tiny), [replace(each, prompt=[*each.prompt, 7]) for each in requests(tiny)]
        for pair in zip(dropped, kept, strict=True):
            for each in pair:
                engine.engine.handle(each)
        for each in dropped:
            engine.engine.step()
            engine.engine.handle(Cancel(each.id))
        assert_same(engine.wait_for(*kept), alone)
        assert (engine.stats[-1].running, engine.stats[-1].waiting, engine.stats[-1].kv_usage) == (0, 0, 0)


@pytest.mark.parametrize("threads", [1, 5])
def test_on_any_number_of_threads(tiny, alone, threads):
    assert_same(LocalEngine(tiny.folder, device="cpu", threads=threads).run(*requests(tiny)), alone)


def test_on_the_triton_kernels_with_padded_shapes_and_a_cancellation(tiny, alone):
    pytest.importorskip("triton")
    engine = LocalEngine(tiny.folder, runs_ahead=True, kernels="triton", max_batch=6, max_step_tokens=48)
    kept, dropped = requests(tiny, 5, max_tokens=3), request([5, 6, 7], 30, adapter=list(tiny.oracles)[1])
    for each in (dropped, *kept):
        engine.engine.handle(each)
    while not engine.answers[dropped.id].tokens:
        engine.engine.step()
    engine.engine.handle(Cancel(dropped.id))  # while its next step is on its way
    assert_same(engine.wait_for(*kept), alone[:5])


def test_a_stop_token_ends_a_request_that_was_already_running_ahead(tiny, alone):
    engine, stop = LocalEngine(tiny.folder, runs_ahead=True), alone[1].tokens[5]
    (answer,) = engine.run(replace(requests(tiny)[1], stop_tokens=(stop,)))
    while engine.engine.step():
        pass
    assert answer.tokens == alone[1].tokens[: alone[1].tokens.index(stop) + 1]
    assert answer.outputs[-1].finish_reason == "stop"


@pytest.mark.parametrize(("length", "max_tokens"), [(256, 0), (255, 1), (1, 0), (2, 0), (1, 255)])
def test_the_edges_of_the_context(tiny, length, max_tokens):
    prompt = random_prompt(length)
    (answer,) = tiny.engine.run(request(prompt, max_tokens, prompt_logprobs=1))
    assert (len(answer.prompt_logprobs), len(answer.tokens)) == (length - 1, max_tokens)
    if length + max_tokens > 1:
        assert_matches_oracle(tiny.model, prompt, answer)


def test_an_overflow_leaves_nothing_bad_in_the_prefix_cache(tmp_path):
    model = save_tiny_model("gpt2", tmp_path, vocab_size=1001, tie_word_embeddings=False)
    model.transformer.wte.weight.data[1000] = torch.inf
    model.save_pretrained(tmp_path)
    engine, prompt = LocalEngine(tmp_path), random_prompt(16)
    assert "overflowed" in engine.run(request([*prompt, 1000]))[0].outputs[-1].error
    assert_matches_oracle(model, [*prompt, 5], *engine.run(request([*prompt, 5])))
