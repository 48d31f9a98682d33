"""Whatever is accepted gives the training library's log-probabilities, through a real server."""

import contextlib
import copy
import re
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel

from support.adapters import (
    PROMPT,
    edited,
    expected_logprobs,
    make_labml,
    make_peft,
    peft_variants,
    served_logprobs,
    upload,
)
from support.models import FAMILIES, GPT2, oracle_logprobs
from support.server import running_server

NEW_TOKENS = 12
OPTIONS = {"seed": 5, "ignore_eos": True, "logprobs": 0, "prompt_logprobs": True}


@pytest.fixture(scope="module", params=FAMILIES)
def zoo(request, make_base, base, server, tmp_path_factory):
    """A server with every variant on it, the oracles by name, and the base model."""
    family, folder = request.param, tmp_path_factory.mktemp("zoo")
    with contextlib.ExitStack() as stack:
        if family != "gpt2":
            # One family has every bias that it can.
            base = make_base(family, **({"attention_bias": True, "mlp_bias": True} if family == "llama" else {}))
            server = stack.enter_context(base.serve())
        variants = peft_variants(base.model) | {
            str(dtype)[6:]: {"dtype": dtype} for dtype in (torch.half, torch.bfloat16)
        }
        oracles = {
            name: make_peft(base.model, folder / name, seed, **options)
            for seed, (name, options) in enumerate(variants.items())
        }
        if family == "gpt2":
            oracles["labml-full"] = make_labml(base.model, folder / "labml-full" / "model.pt", full=True)
            oracles["labml-lora"] = make_labml(base.model, folder / "labml-lora" / "model.pt", 1, r=5, alpha=12.5)
        for name in oracles:
            response = upload(server.http, name, folder / name, **({"alpha": "12.5"} if name == "labml-lora" else {}))
            assert response.status_code == 201, (name, response.text)
        yield server, oracles | {None: base.model}


def decode(server, adapter, prompt=PROMPT, max_tokens=NEW_TOKENS):
    answer = server.generate(prompt=prompt, adapter=adapter, max_tokens=max_tokens, **OPTIONS)
    return prompt + answer["token_ids"], answer["prompt_logprobs"][1:] + answer["logprobs"]


def test_each_variant_alone(zoo):
    server, oracles = zoo
    for name, oracle in oracles.items():
        tokens, logprobs = decode(server, name)
        assert logprobs == expected_logprobs(oracle, tokens), name
        assert name is None or logprobs != expected_logprobs(oracles[None], tokens), name


def test_all_variants_in_one_batch(zoo):
    server, oracles = zoo
    before = server.metrics()
    with contextlib.ExitStack() as stack:
        with server.engine_paused():  # or a tiny model would answer each request before the next arrives
            streams = [server.stream(prompt=PROMPT, adapter=name, max_tokens=60, **OPTIONS) for name in oracles]
            streams = [stack.enter_context(stream) for stream in streams]
        answers = [list(events) for events in streams]
    for (name, oracle), events in zip(oracles.items(), answers, strict=True):
        tokens = PROMPT + [token for event in events for token in event["token_ids"]]
        logprobs = events[0]["prompt_logprobs"][1:] + [logprob for event in events for logprob in event["logprobs"]]
        assert logprobs == expected_logprobs(oracle, tokens), name
    steps = server.metrics()["lorakeet_batch_size_count"] - before["lorakeet_batch_size_count"]
    assert steps < 60 * len(oracles) / 2, "the requests did not share batches"


def blended(model, parts):
    """The base with the weighted sum of PEFT's own weight changes, and with its head untied to take one."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.weight = torch.nn.Parameter(module.weight.clone())
    for oracle, weight in parts:
        for name, layer in oracle.base_model.model.named_modules():
            if hasattr(layer, "get_delta_weight"):
                model.get_submodule(name).weight.data += weight * layer.get_delta_weight("default")
    return model


@pytest.mark.parametrize(
    "weights",
    [
        {"plain": 0.7, "rslora": 0.3},
        {"patterns": -0.5, "everything": 1.25, "bfloat16": 0.4, "one-module": 2, "rank-1": 0},
        {"plain": 0.5},
        {"plain": 0},
    ],
    ids=["two", "many", "scaled", "nothing"],
)
def test_blends(zoo, weights):
    server, oracles = zoo
    oracle = blended(oracles[None], [(oracles[name], weight) for name, weight in weights.items()])
    tokens, logprobs = decode(server, weights)
    assert logprobs == expected_logprobs(oracle, tokens)


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        *((name, "cannot be blended") for name in ("dora", "saved-norms", "lora-bias", "tokens")),
        ("rank-256", "add up to 264"),
    ],
)
def test_blends_that_are_refused(zoo, other, reason):
    response = zoo[0].http.post("/generate", json={"prompt": PROMPT, "adapter": {"plain": 0.5, other: 0.5}})
    assert response.status_code == 400
    assert reason in response.json()["error"]["message"]


def test_raw_state_dicts(base, server, tmp_path):
    """They keep the adapter's name in each key, and hold the whole base model too."""
    for name, options in peft_variants(base.model).items():
        oracle = make_peft(base.model, tmp_path / name, **options)
        raw = edited(tmp_path / name, tmp_path / f"raw-{name}", lambda _, oracle=oracle: oracle.state_dict())
        response = upload(server.http, "raw", raw)
        assert response.status_code == 201, (name, response.text)
        assert served_logprobs(server, "raw") == expected_logprobs(oracle), name


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head"]},
        {"modules_to_save": ["wte", "lm_head"]},
        {"trainable_token_indices": [262, 7]},
        {"trainable_token_indices": {"lm_head": [262, 7]}},
        {"trainable_token_indices": {"wte": [262, 7], "lm_head": [262, 7]}},
        {"trainable_token_indices": {"wpe": [3, 1]}},
        {"target_modules": ["c_attn"], "modules_to_save": ["mlp"]},
        {"init_lora_weights": "gaussian", "lora_dropout": 0.5, "task_type": "CAUSAL_LM"},
        {"velora_config": {}},
        {"monteclora_config": {}},
    ],
    ids=str,
)
def test_saved_with_the_embedding_layers(base, server, tmp_path, options):
    oracle = make_peft(base.model, tmp_path, **options)
    oracle.save_pretrained(tmp_path, save_embedding_layers=True)
    response = upload(server.http, "whole", tmp_path)
    assert response.status_code == 201, response.text
    assert served_logprobs(server, "whole") == expected_logprobs(oracle)


def test_a_changed_copy_of_a_tied_table_reaches_both_ends(base, server, tmp_path):
    make_peft(base.model, tmp_path / "saved", target_modules=["lm_head"])
    key = "base_model.model.lm_head.base_layer.weight"
    changed = edited(tmp_path / "saved", tmp_path / "changed", lambda tensors: tensors | {key: tensors[key].flip(0)})
    assert upload(server.http, "changed", changed).status_code == 201
    oracle = PeftModel.from_pretrained(copy.deepcopy(base.model), changed)
    assert served_logprobs(server, "changed") == expected_logprobs(oracle)


def test_an_adapter_of_the_headless_model(base, server, tmp_path):
    headless = make_peft(base.model.transformer, tmp_path, alpha_pattern={r"^h\.0\.mlp\.c_fc": 100})
    oracle = copy.deepcopy(base.model)
    oracle.transformer = headless.base_model.model
    assert upload(server.http, "headless", tmp_path).status_code == 201
    assert served_logprobs(server, "headless") == expected_logprobs(oracle)


def peak_memory(server):
    """Of the HTTP process, where Linux tells it."""
    status = Path(f"/proc/{server.process.pid}/status")
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) if status.exists() else 0


def test_labml_on_the_real_gpt2(tmp_path):
    """The whole 684 MB state dict, of which the server keeps only what was trained."""
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    oracle = make_labml(model, tmp_path / "full.pt", full=True, r=32, strength=0.003)
    prompt = transformers.AutoTokenizer.from_pretrained(GPT2).encode("ROMEO: But soft, what light through yonder")
    with (
        running_server(GPT2, "--dtype", "float32", "--threads", "1") as server,
        (tmp_path / "full.pt").open("rb") as file,
    ):
        before = peak_memory(server)
        response = server.http.post("/adapters/romeo", files={"files": file})
        growth = peak_memory(server) - before
        assert response.status_code == 201, response.text
        tokens, logprobs = decode(server, "romeo", prompt)
    (tmp_path / "full.pt").unlink()
    assert response.json()["size_bytes"] < 33e6
    assert growth < 400e6  # the base's largest tensor, mapped and copied to compare it, is 309 MB
    assert logprobs == expected_logprobs(oracle, tokens)
    assert not torch.allclose(oracle_logprobs(oracle, tokens), oracle_logprobs(model, tokens), atol=0.1)
