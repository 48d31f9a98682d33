"""Tiny models of every family with random weights, made and saved by transformers, which is then their oracle."""

import shutil
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

from custom_transformer import CustomConfig, MainModel

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = ("gpt2", "custom_transformer", "llama", "mistral", "qwen2", "qwen3")
VOCAB_SIZES = {GPT2: 50257, SMOL: 49152}
CONTEXT = 256


def tokenizer_of(family):
    return GPT2 if family in ("gpt2", "custom_transformer") else SMOL


def tiny_config(family, **changes):
    """Widths are awkward on purpose: kernels must not count on round numbers."""
    common = {"vocab_size": VOCAB_SIZES[tokenizer_of(family)]}
    if family == "gpt2":
        return transformers.GPT2Config(
            **common | {"n_embd": 48, "n_head": 4, "n_layer": 2, "n_positions": CONTEXT} | changes
        )
    if family == "custom_transformer":
        return CustomConfig(
            **common | {"dim": 64, "hidden_dim": 88, "head_dim": 16, "seq_len": CONTEXT, "num_layers": 2} | changes
        )
    common |= {"hidden_size": 40, "intermediate_size": 100, "num_hidden_layers": 2, "max_position_embeddings": CONTEXT}
    common |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
    particular = {
        "llama": {"tie_word_embeddings": True},
        "mistral": {"sliding_window": 21},
        "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
        "qwen3": {"head_dim": 24},
    }
    return transformers.AutoConfig.for_model(family, **common | particular[family] | changes)


def tiny_model(family, seed=0, **changes):
    torch.manual_seed(seed)
    config = tiny_config(family, **changes)
    model = (
        MainModel(config) if family == "custom_transformer" else transformers.AutoModelForCausalLM.from_config(config)
    )
    # The usual start (zero biases, norms of one, tiny weights) would hide a dropped tensor or a wrong position.
    for name, parameter in model.named_parameters():
        is_gain = parameter.dim() == 1 and name.endswith("weight")
        torch.nn.init.normal_(parameter, mean=float(is_gain), std=0.2)
    return model.eval()


def save_tiny_model(family, folder, seed=0, **changes):
    """Saves a model with a real tokenizer beside it (custom_transformer has none), and returns it."""
    model = tiny_model(family, seed, **changes)
    model.save_pretrained(folder)
    if family != "custom_transformer":
        for file in Path(snapshot_download(tokenizer_of(family), allow_patterns=["tokenizer*.json"])).glob(
            "tokenizer*"
        ):
            shutil.copyfile(file, Path(folder) / file.name)
    return model


@torch.no_grad()
def oracle_logprobs(model, tokens):
    """[positions, vocabulary]: row i is the distribution of the token after tokens[i]."""
    return model(input_ids=torch.tensor([tokens])).logits[0].float().log_softmax(-1)
