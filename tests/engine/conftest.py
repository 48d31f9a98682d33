from types import SimpleNamespace

import pytest

from support.adapters import make_peft
from support.engine import LocalEngine, converted
from support.models import save_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small-vocabulary model, an engine on it, and adapters of several ranks and kinds with their oracles."""
    folder = tmp_path_factory.mktemp("tiny")
    model = save_tiny_model("qwen2", folder / "model", vocab_size=1001)
    engine = LocalEngine(folder / "model")
    oracles = {(): model}
    kinds = [{"r": 3}, {"r": 40, "use_dora": True}, {"r": 16, "modules_to_save": ["lm_head", "norm"]}]
    for seed, options in enumerate(kinds):
        adapted = make_peft(model, folder / f"a{seed}", seed, **options)
        oracles[converted(engine, folder / f"a{seed}")] = adapted
    return SimpleNamespace(folder=folder / "model", model=model, engine=engine, oracles=oracles)
