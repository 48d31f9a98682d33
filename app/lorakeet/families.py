"""Reads a config.json into a ModelSpec. A family is a table of names and switches."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from lorakeet.errors import StartupError
from lorakeet.spec import Activation, BlockSpec, ModelSpec, Module, Rope

Config = dict[str, Any]

ACTIVATIONS: dict[str, Activation] = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
}


def read_config(path: Path) -> Config:
    try:
        config: Config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from error
    return config


def read_spec(folder: Path) -> ModelSpec:
    config = read_config(folder / "config.json")
    family = config.get("model_type")
    if family not in FAMILIES:
        raise StartupError(f"model_type {family!r} is not supported. Supported: {', '.join(FAMILIES)}.")
    for field in ("quantization_config", "add_cross_attention"):
        if config.get(field):
            raise StartupError(f"The model's config.json sets {field}, which is not supported.")
    try:
        return FAMILIES[family](config)
    except KeyError as error:
        raise StartupError(f"The model's config.json lacks {error}.") from error


def gpt2(config: Config) -> ModelSpec:
    width, heads = config.get("n_embd", 768), config.get("n_head", 12)
    hidden = config.get("n_inner") or 4 * width
    vocab_size, context = config.get("vocab_size", 50257), config.get("n_positions", 1024)
    scale = (width // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1.0

    def block(index: int) -> BlockSpec:
        def conv(name: str, inputs: int, outputs: int) -> Module:
            return Module(f"transformer.h.{index}.{name}", "linear", inputs, outputs, bias=True, transposed=True)

        return BlockSpec(
            attention_norm=_norm(f"transformer.h.{index}.ln_1", width, bias=True),
            qkv=(conv("attn.c_attn", width, 3 * width),),
            output=conv("attn.c_proj", width, width),
            mlp_norm=_norm(f"transformer.h.{index}.ln_2", width, bias=True),
            up=(conv("mlp.c_fc", width, hidden),),
            down=conv("mlp.c_proj", hidden, width),
            attention_scale=scale / (index + 1) if config.get("scale_attn_by_inverse_layer_idx") else scale,
        )

    return ModelSpec(
        family="gpt2",
        context=context,
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        norm="layer",
        norm_epsilon=config.get("layer_norm_epsilon", 1e-5),
        activation=_activation(config.get("activation_function", "gelu_new")),
        tokens=Module("transformer.wte", "embedding", vocab_size, width),
        positions=Module("transformer.wpe", "embedding", context, width),
        rope=None,
        blocks=tuple(map(block, range(config.get("n_layer", 12)))),
        final_norm=_norm("transformer.ln_f", width, bias=True),
        head=Module("lm_head", "linear", width, vocab_size),
        tied=config.get("tie_word_embeddings", True),
        large_logits=True,
        optional_prefix="transformer.",
    )


def custom_transformer(config: Config) -> ModelSpec:
    width, head_dim = config.get("dim", 512), config.get("head_dim", 64)
    hidden, vocab_size = config.get("hidden_dim", 2048) or 4 * width, config.get("vocab_size", 30522)

    def block(index: int) -> BlockSpec:
        def linear(name: str, inputs: int = width, outputs: int = width) -> Module:
            return Module(f"blocks.{index}.{name}", "linear", inputs, outputs)

        return BlockSpec(
            attention_norm=_norm(f"blocks.{index}.norm1", width),
            qkv=(linear("attn.wq"), linear("attn.wk"), linear("attn.wv")),
            output=linear("attn.wo"),
            mlp_norm=_norm(f"blocks.{index}.norm2", width),
            up=(linear("ff.fc1", outputs=hidden), linear("ff.fc2", outputs=hidden)),
            down=linear("ff.fc3", inputs=hidden),
            attention_scale=head_dim**-0.5,
        )

    return ModelSpec(
        family="custom_transformer",
        context=config.get("seq_len", 1024),
        heads=width // head_dim,
        kv_heads=width // head_dim,
        head_dim=head_dim,
        norm="rms",
        norm_epsilon=1e-5,
        activation="silu",
        tokens=Module("token_emb", "embedding", vocab_size, width),
        positions=None,
        rope=_rope({}, head_dim),
        blocks=tuple(map(block, range(config.get("num_layers", 6)))),
        final_norm=_norm("norm", width),
        head=Module("out", "linear", width, vocab_size, bias=True),
        tied=False,
    )


def llama(config: Config, *, output_bias: bool = True, qk_norm: bool = False) -> ModelSpec:
    width, hidden, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    kv_heads, head_dim = config.get("num_key_value_heads") or heads, config.get("head_dim") or width // heads
    attention_bias, mlp_bias = bool(config.get("attention_bias")), bool(config.get("mlp_bias"))

    def block(index: int) -> BlockSpec:
        prefix = f"model.layers.{index}"

        def attention(name: str, inputs: int, outputs: int, bias: bool = attention_bias) -> Module:
            return Module(f"{prefix}.self_attn.{name}_proj", "linear", inputs, outputs, bias)

        def mlp(name: str, inputs: int, outputs: int) -> Module:
            return Module(f"{prefix}.mlp.{name}_proj", "linear", inputs, outputs, mlp_bias)

        return BlockSpec(
            attention_norm=_norm(f"{prefix}.input_layernorm", width),
            qkv=(
                attention("q", width, heads * head_dim),
                attention("k", width, kv_heads * head_dim),
                attention("v", width, kv_heads * head_dim),
            ),
            qk_norms=tuple(_norm(f"{prefix}.self_attn.{side}_norm", head_dim) for side in "qk") if qk_norm else (),
            output=attention("o", heads * head_dim, width, attention_bias and output_bias),
            mlp_norm=_norm(f"{prefix}.post_attention_layernorm", width),
            up=(mlp("gate", width, hidden), mlp("up", width, hidden)),
            down=mlp("down", hidden, width),
            attention_scale=head_dim**-0.5,
            window=_window(config, index),
        )

    return ModelSpec(
        family=config["model_type"],
        context=config["max_position_embeddings"],
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm="rms",
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        activation=_activation(config.get("hidden_act", "silu")),
        tokens=Module("model.embed_tokens", "embedding", config["vocab_size"], width),
        positions=None,
        rope=_rope(config, head_dim),
        blocks=tuple(map(block, range(config["num_hidden_layers"]))),
        final_norm=_norm("model.norm", width),
        head=Module("lm_head", "linear", width, config["vocab_size"]),
        tied=config.get("tie_word_embeddings", False),
        optional_prefix="model.",
    )


def mistral(config: Config) -> ModelSpec:
    return llama({"num_key_value_heads": 8} | config | {"attention_bias": False, "mlp_bias": False})


def qwen2(config: Config) -> ModelSpec:
    return llama(config | {"attention_bias": True, "mlp_bias": False}, output_bias=False)


def qwen3(config: Config) -> ModelSpec:
    return llama({"head_dim": 128} | config | {"mlp_bias": False}, qk_norm=True)


FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    family.__name__: family for family in (gpt2, custom_transformer, llama, mistral, qwen2, qwen3)
}


def _norm(name: str, width: int, bias: bool = False) -> Module:
    return Module(name, "norm", width, width, bias)


def _activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise StartupError(f"The activation {name!r} is not supported. Supported: {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


def _window(config: Config, layer: int) -> int | None:
    if config["model_type"] == "mistral":
        slides = True
    elif config["model_type"] == "llama" or not config.get("use_sliding_window"):
        slides = False
    elif config.get("layer_types"):
        slides = config["layer_types"][layer] == "sliding_attention"
    else:
        slides = layer >= config.get("max_window_layers", 28)
    return config.get("sliding_window", 4096) if slides else None


def _rope(config: Config, head_dim: int) -> Rope:
    # transformers 5 writes rope_parameters; version 4 wrote rope_scaling and the rest at the top level.
    rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    kind, theta = rope.get("rope_type") or rope.get("type") or "default", rope.get("rope_theta", 10000.0)
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise StartupError(f"partial_rotary_factor {rope['partial_rotary_factor']} is not supported; only 1 is.")
    # In float32, as in training: a far position multiplies any difference in rounding.
    plain = 1 / np.float32(theta) ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)
    if kind == "default":
        return Rope(tuple(plain.tolist()))
    trained_length = rope.get("original_max_position_embeddings") or rope["max_position_embeddings"]
    factor, amplitude = rope.get("factor") or rope["max_position_embeddings"] / trained_length, 1.0
    if kind == "linear":
        slowed = np.ones_like(plain)
    elif kind == "llama3":
        turns, low, high = trained_length * plain / (2 * math.pi), rope["low_freq_factor"], rope["high_freq_factor"]
        slowed = 1 - np.clip((turns - low) / (high - low), 0, 1)
    elif kind == "yarn":
        slowed, amplitude = _yarn_ramp(rope, head_dim, theta, trained_length), _yarn_amplitude(rope, factor)
    else:
        raise StartupError(f"rope_type {kind!r} is not supported. Supported: default, linear, llama3, yarn.")
    return Rope(tuple(((1 - slowed) * plain + slowed * plain / factor).tolist()), amplitude)


def _yarn_ramp(rope: Config, head_dim: int, theta: float, trained_length: int) -> np.ndarray:
    def pair_that_turns(times: float) -> float:
        return head_dim * math.log(trained_length / (2 * math.pi * times)) / (2 * math.log(theta))

    low, high = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    return np.clip((np.arange(head_dim // 2, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)


def _yarn_amplitude(rope: Config, factor: float) -> float:
    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(factor) if factor > 1 else 1.0

    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return growth(rope["mscale"]) / growth(rope["mscale_all_dim"])
    return growth(1)
