"""Adapters made by the real PEFT and labml-nn, with non-zero weights. Each maker returns the model as the oracle."""

import copy
import json
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
from labml_nn.lora.gpt2 import GPTModel
from safetensors.torch import load_file, save_file

from support.models import oracle_logprobs

PROMPT = [7, 262, 14, 11, 399, 5, 21, 450, 300, 1, 98, 262, 511, 0, 35, 77, 301, 42, 3, 280]
LABML_NAMES = {
    "transformer.wte": "token_embedding",
    "transformer.wpe": "position_embedding",
    "transformer.ln_f": "final_norm",
    "transformer.h": "blocks",
    "ln_1": "attn_norm",
    "ln_2": "ffn_norm",
    "attn.c_attn": "attn.qkv_projection",
    "attn.c_proj": "attn.output_projection",
    "mlp.c_fc": "ffn.linear_in",
    "mlp.c_proj": "ffn.linear_out",
}


def module_names(model):
    """What the model's family calls its parts, as LoraConfig takes them."""
    family = model.config.model_type
    if family == "gpt2":
        linears = ["c_attn", "attn.c_proj", "c_fc", "mlp.c_proj"]
        return SimpleNamespace(linears=linears, tables=["wte", "wpe"], head="lm_head", norms=["ln_1", "ln_2", "ln_f"])
    if family == "custom_transformer":
        linears = ["wq", "wk", "wv", "wo", "fc1", "fc2", "fc3"]
        return SimpleNamespace(linears=linears, tables=["token_emb"], head="out", norms=["norm1", "norm2", "norm"])
    linears = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    norms = ["input_layernorm", "post_attention_layernorm", "q_norm", "k_norm", "norm"]
    return SimpleNamespace(linears=linears, tables=["embed_tokens"], head="lm_head", norms=norms)


def peft_variants(model):
    """LoraConfig's arguments for each kind of adapter that is served, by name."""
    names = module_names(model)
    first, second, last = names.linears[0], names.linears[1], names.linears[-1]
    tokens, everything = names.tables[0], [*names.linears, *names.tables, names.head]
    rows = [*range(0, 400, 7), 262, 11]  # some are in PROMPT
    variants = {
        "plain": {},
        "one-module": {"target_modules": rf".*\.1\..*{last}"},
        "rank-1": {"r": 1, "lora_alpha": 0.75},
        "rank-256": {"r": 256, "lora_alpha": 64},
        "rslora": {"use_rslora": True, "r": 12, "lora_alpha": 5},
        "patterns": {"rank_pattern": {rf"0\..*{first}": 19, first: 3}, "alpha_pattern": {last: 2.5, "proj": 99}},
        "dora": {"use_dora": True},
        "embeddings": {"target_modules": names.tables},
        "head": {"target_modules": [names.head]},
        "everything": {"target_modules": everything},
        "dora-everything": {"target_modules": everything, "use_dora": True},
        "lora-bias": {"target_modules": [*names.linears, names.head], "lora_bias": True},
        "bias-all": {"bias": "all"},
        "bias-and-lora-bias": {"bias": "lora_only", "lora_bias": True},
        "bias-and-dora": {"bias": "lora_only", "use_dora": True},
        "saved-norms": {"modules_to_save": names.norms},
        "saved-linears": {"target_modules": [second], "modules_to_save": [first, last]},
        "saved-embeddings": {"modules_to_save": names.tables},
        "saved-head": {"modules_to_save": [names.head]},
        "tokens": {"trainable_token_indices": {tokens: rows}},
        "many-tokens": {"trainable_token_indices": {tokens: list(range(300, 0, -1))}},
        "tokens-each-end": {"trainable_token_indices": {tokens: rows, names.head: rows[::-2]}},
    }
    if getattr(model.config, "tie_word_embeddings", False):
        variants["tied-lora"] = {"target_modules": [first, tokens], "ensure_weight_tying": True}
        variants["tied-saved"] = {"modules_to_save": [tokens], "ensure_weight_tying": True}
    return variants


def make_peft(model, folder, seed=0, *, dtype=torch.float32, safetensors=True, strength=0.1, **options):
    """Saves an adapter for `model` in `folder`. `options` are LoraConfig's; the default is rank 8 on all linears."""
    torch.manual_seed(seed)
    options = {"r": 8, "lora_alpha": 16, "target_modules": module_names(model).linears} | options
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of Conv1D, tied weights and saved embeddings
        adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**options))
        _train(adapted, strength, dtype)
        state = {key: value.to(dtype) for key, value in adapted.state_dict().items()}
        state = None if dtype == torch.float32 else state
        adapted.save_pretrained(folder, safe_serialization=safetensors, state_dict=state)
    return adapted.eval()


class LabmlOracle(torch.nn.Module):
    """labml's model, called as a transformers model is."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids):
        return SimpleNamespace(logits=self.model(input_ids))


def make_labml(model, file, seed=0, *, full=False, r=8, alpha=None, strength=0.1):
    """Saves a checkpoint for the GPT-2 `model`: the whole state dict with trained norms, or only the LoRA."""
    torch.manual_seed(seed)
    config = model.config
    adapted = GPTModel(
        d_model=config.n_embd,
        n_heads=config.n_head,
        n_layers=config.n_layer,
        n_positions=config.n_positions,
        layer_norm_epsilon=config.layer_norm_epsilon,
        vocab_size=config.vocab_size,
        r=r,
    )
    adapted.load_state_dict(dict(_as_labml(model)), strict=False)
    for name, parameter in adapted.named_parameters():
        parameter.requires_grad &= full or "lora_" in name
    for module in adapted.modules():
        if alpha is not None and hasattr(module, "scaling"):
            module.scaling = alpha / r
    _train(adapted, strength, torch.float32)
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    torch.save({key: value for key, value in adapted.state_dict().items() if full or "lora_" in key}, file)
    return LabmlOracle(adapted).eval()


def upload(http, name, source, **fields):
    """Posts a folder's files, or one file, and returns the response."""
    paths = sorted(path for path in Path(source).iterdir() if path.is_file()) if Path(source).is_dir() else [source]
    files = [("files", (Path(path).name, Path(path).read_bytes())) for path in paths]
    return http.post(f"/adapters/{name}", files=files, data=fields)


def edited(source, target, tensors=None, **config):
    """A copy of a PEFT folder with other config fields, and with what `tensors` makes of the saved tensors."""
    shutil.copytree(source, target)
    config_file, weights_file = target / "adapter_config.json", target / "adapter_model.safetensors"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | config))
    if tensors:
        changed = tensors(load_file(Path(source) / weights_file.name))
        save_file({key: value.clone().contiguous() for key, value in changed.items()}, weights_file)
    return target


def served_logprobs(server, adapter, tokens=PROMPT):
    """Of each of `tokens` but the first."""
    return server.generate(prompt=tokens, adapter=adapter, max_tokens=0, prompt_logprobs=True)["prompt_logprobs"][1:]


def expected_logprobs(oracle, tokens=PROMPT):
    """What `served_logprobs` should give, within 1e-3."""
    return pytest.approx(oracle_logprobs(oracle, tokens)[range(len(tokens) - 1), tokens[1:]].tolist(), abs=1e-3)


def _as_labml(model):
    for key, tensor in model.state_dict().items():
        is_conv = ".c_" in key and key.endswith("weight")
        for theirs, ours in LABML_NAMES.items():
            key = key.replace(theirs, ours)
        yield key, tensor.T if is_conv else tensor


@torch.no_grad()
def _train(model, strength, dtype):
    """Moves every trainable value, to one that `dtype` holds exactly."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.copy_((parameter + strength * torch.randn_like(parameter)).to(dtype))
