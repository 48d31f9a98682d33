from types import SimpleNamespace

import pytest
import torch

from lorakeet.errors import StartupError
from lorakeet.runtime.memory import GIB, MIB, plan_memory
from lorakeet.settings import EngineSettings
from support.engine import LocalEngine, request

GPU = SimpleNamespace(device=torch.device("cuda", 0), dtype=torch.bfloat16)


def plan(tiny, usable, **settings):
    return plan_memory(EngineSettings(**settings), tiny.engine.checkpoint, GPU, usable)


def test_a_small_model_takes_only_the_cache_that_a_full_batch_can_use(tiny):
    memory = plan(tiny, 80 * GIB)
    assert memory.pages * 16 == memory.limits.seats * memory.limits.context


def test_the_context_shrinks_to_what_the_cache_holds(tiny):
    memory = plan(tiny, 80 * GIB, kv_memory=5 * plan(tiny, 80 * GIB).page_bytes)
    assert memory.limits.context == 80


@pytest.mark.parametrize(
    ("usable", "settings", "message"),
    [
        (900 * MIB, {}, r"900 MiB may be used.*for weights.*for workspace"),
        (4 * GIB, {"kv_memory": "8GiB"}, "8,192 MiB for KV cache"),
        (4 * GIB, {"adapter_memory": "8GiB"}, "8,192 MiB for adapters"),
        (4 * GIB, {"kv_memory": 9000, "max_context": 200}, "holds 32 tokens, too few for a context of 200"),
        (4 * GIB, {"kv_memory": 10}, "holds 0 tokens"),
        (4 * GIB, {"max_context": 257}, "257 is more than the model's 256"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_numbers(tiny, usable, settings, message):
    with pytest.raises(StartupError, match=message):
        plan(tiny, usable, **settings)


def test_a_gpu_that_is_not_there_is_an_error(tiny):
    with pytest.raises(StartupError, match="cuda:99 is not there"):
        LocalEngine(tiny.folder, device="cuda:99")


def test_an_adapter_larger_than_the_pool_fails_alone(tiny):
    engine = LocalEngine(tiny.folder, adapter_memory=1000)
    too_large, base = engine.run(request([1], adapter=list(tiny.oracles)[1]), request([1]))
    assert "--adapter-memory is 960" in too_large.outputs[-1].error
    assert len(base.tokens) == 8
