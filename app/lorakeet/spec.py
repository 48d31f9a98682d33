"""What a model is, as plain data. `families` reads a config.json into it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

Activation = Literal["gelu_tanh", "gelu", "silu", "relu"]


@dataclass(frozen=True)
class Module:
    """A named part of the checkpoint, which an adapter may change."""

    name: str  # as in transformers: `model.layers.0.self_attn.q_proj`
    kind: Literal["embedding", "linear", "norm"]
    inputs: int  # an embedding's rows; a norm's width
    outputs: int
    bias: bool = False
    transposed: bool = False  # GPT-2's Conv1D stores its weight as [inputs, outputs]

    @property
    def stored_shape(self) -> tuple[int, ...]:
        if self.kind == "norm":
            return (self.outputs,)
        if self.kind == "embedding" or self.transposed:
            return (self.inputs, self.outputs)
        return (self.outputs, self.inputs)


@dataclass(frozen=True)
class BlockSpec:
    attention_norm: Module
    qkv: tuple[Module, ...]  # one fused module, or three
    output: Module
    mlp_norm: Module
    up: tuple[Module, ...]  # (up,), or (gate, up)
    down: Module
    attention_scale: float
    window: int | None = None  # a position sees this many tokens, counting itself
    qk_norms: tuple[Module, ...] = ()  # none, or (query, key)

    @property
    def modules(self) -> tuple[Module, ...]:
        return (self.attention_norm, *self.qkv, *self.qk_norms, self.output, self.mlp_norm, *self.up, self.down)


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians a position, for each pair of a head's values
    amplitude: float = 1.0


@dataclass(frozen=True)
class ModelSpec:
    family: str  # config.json's model_type
    context: int
    heads: int
    kv_heads: int
    head_dim: int
    norm: Literal["layer", "rms"]
    norm_epsilon: float
    activation: Activation
    tokens: Module
    positions: Module | None  # a model has either this table or `rope`
    rope: Rope | None
    blocks: tuple[BlockSpec, ...]
    final_norm: Module
    head: Module
    tied: bool  # the head is the token table, unless the checkpoint holds another
    large_logits: bool = False  # they sit far from zero, where rounding costs more: GPT-2's are near -120
    optional_prefix: str = ""  # files saved from the headless model lack it in their keys

    @property
    def vocab_size(self) -> int:
        return self.tokens.inputs

    @property
    def width(self) -> int:
        return self.tokens.outputs

    @cached_property
    def modules(self) -> dict[str, Module]:
        in_blocks = (module for block in self.blocks for module in block.modules)
        ordered = (self.tokens, self.positions, *in_blocks, self.final_norm, self.head)
        return {module.name: module for module in ordered if module is not None}

    @cached_property
    def module_index(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.modules)}

    def find_module(self, name: str) -> Module | None:
        return self.modules.get(name) or self.modules.get(self.optional_prefix + name)
