"""Every family and every switch of its config, against transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorakeet.errors import StartupError
from support.adapters import make_peft
from support.engine import LocalEngine, assert_matches_oracle, converted, random_prompt, request
from support.models import FAMILIES, save_tiny_model

SMALL = {"vocab_size": 1001}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SWITCHES = [
    ("gpt2", {"activation_function": "gelu", "n_inner": 77, "tie_word_embeddings": False}),
    ("gpt2", {"activation_function": "relu", "scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}),
    ("gpt2", {"n_layer": 1, "n_embd": 21, "n_head": 3}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False, "num_key_value_heads": 1}),
    ("llama", {"head_dim": 80, "hidden_act": "gelu_pytorch_tanh", "rms_norm_eps": 0.1}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}}),
    ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64, "rope_theta": 5000.0}}),
    ("qwen2", {"rope_parameters": YARN}),
    ("qwen3", {"rope_parameters": YARN | {"truncate": False, "beta_fast": 8, "mscale": 2.0, "mscale_all_dim": 0.5}}),
    ("qwen3", {"attention_bias": True, "num_attention_heads": 14}),
    ("mistral", {"sliding_window": None}),
]


def check(folder, model, **settings):
    prompt = random_prompt(150)
    (answer,) = LocalEngine(folder, **settings).run(request(prompt, 20, prompt_logprobs=0))
    assert_matches_oracle(model, prompt, answer)


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in drop}
    (folder / "config.json").write_text(json.dumps(kept | changes))


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_and_peft(family, kernels, tmp_path):
    model = save_tiny_model(family, tmp_path / "model", **SMALL)
    adapted = make_peft(model, tmp_path / "adapter")
    engine, prompt = LocalEngine(tmp_path / "model", kernels=kernels), random_prompt(150)
    adapter = converted(engine, tmp_path / "adapter")
    answers = engine.run(*(request(prompt, 20, prompt_logprobs=0, adapter=each) for each in ((), adapter)))
    assert_matches_oracle(model, prompt, answers[0])
    assert_matches_oracle(adapted, prompt, answers[1])


@pytest.mark.parametrize(("family", "changes"), SWITCHES)
def test_a_switch_matches_transformers(family, changes, tmp_path):
    check(tmp_path, save_tiny_model(family, tmp_path, **SMALL, **changes))


def test_a_config_of_transformers_4(tmp_path):
    model = save_tiny_model("llama", tmp_path, **SMALL, rope_parameters=YARN | {"rope_theta": 700.0})
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    edit_config(tmp_path, drop=["rope_parameters", "head_dim"], rope_theta=700.0, rope_scaling=scaling)
    check(tmp_path, model)


@pytest.mark.parametrize("form", ["shards", "pickle", "own head"])
def test_a_checkpoint_in_another_form(form, tmp_path):
    model = save_tiny_model("llama", tmp_path, **SMALL)
    (tmp_path / "model.safetensors").unlink()
    if form == "shards":
        model.save_pretrained(tmp_path, max_shard_size="50KB")
    elif form == "pickle":
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    else:
        model.lm_head.weight = torch.nn.Parameter(torch.randn(1001, 40) / 5)
        save_file(model.state_dict(), tmp_path / "model.safetensors")
    check(tmp_path, model)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "mish"}, "mish"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_hidden_layers": 3}, r"lack model\.layers\.2"),
        ({"intermediate_size": 64}, "shape"),
    ],
)
def test_an_unsupported_model_is_refused_by_name(changes, named, tmp_path):
    save_tiny_model("llama", tmp_path, **SMALL)
    edit_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=named):
        LocalEngine(tmp_path)


def test_damaged_or_missing_weights_are_named(tmp_path):
    save_tiny_model("gpt2", tmp_path, **SMALL)
    file = tmp_path / "model.safetensors"
    save_file({key: value.to(torch.int8) for key, value in load_file(file).items()}, file)
    with pytest.raises(StartupError, match="I8"):
        LocalEngine(tmp_path)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"Cannot read.*model\.safetensors"):
        LocalEngine(tmp_path)
    file.unlink()
    with pytest.raises(StartupError, match=r"neither model\.safetensors"):
        LocalEngine(tmp_path)
