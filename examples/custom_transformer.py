"""A small decoder (RMSNorm, RoPE, SwiGLU) as a Hugging Face model. Lorakeet serves what its save_pretrained writes."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

NORM_EPSILON = 1e-5
ROPE_THETA = 10_000.0


class CustomConfig(PreTrainedConfig):
    model_type = "custom_transformer"
    # The names under which generate() looks for these fields.
    attribute_map: ClassVar = {
        "num_hidden_layers": "num_layers",
        "hidden_size": "dim",
        "max_position_embeddings": "seq_len",
    }

    def __init__(
        self,
        dim: int = 512,
        hidden_dim: int | None = 2048,
        head_dim: int = 64,
        seq_len: int = 1024,
        num_layers: int = 6,
        vocab_size: int = 30522,
        **kwargs: Any,
    ) -> None:
        self.dim = dim
        self.hidden_dim = hidden_dim
        self.head_dim = head_dim
        self.seq_len = seq_len
        self.num_layers = num_layers
        self.vocab_size = vocab_size
        super().__init__(**kwargs)


class Attention(nn.Module):
    mask: Tensor
    cos: Tensor
    sin: Tensor

    def __init__(self, config: CustomConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(config.dim, config.dim, bias=False) for _ in range(4))
        frequencies = 1 / ROPE_THETA ** (torch.arange(0, config.head_dim, 2).float() / config.head_dim)
        angles = torch.outer(torch.arange(config.seq_len).float(), frequencies).repeat(1, 2)
        self.register_buffer("mask", torch.full((config.seq_len, config.seq_len), -torch.inf).triu(1))
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x: Tensor, positions: Tensor, real: Tensor) -> Tensor:
        """`real` marks the tokens that are not padding."""
        q, k, v = (w(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        q, k = self.rotate(q, positions), self.rotate(k, positions)
        length = x.shape[1]
        visible = (self.mask[:length, :length] == 0) & real[:, None, None, :]
        # Padding sees itself, since a row that sees nothing has no softmax.
        visible |= torch.eye(length, dtype=torch.bool, device=x.device)
        mixed = functional.scaled_dot_product_attention(q, k, v, attn_mask=visible)
        return self.wo(mixed.transpose(1, 2).flatten(2))

    def rotate(self, z: Tensor, positions: Tensor) -> Tensor:
        first, second = z.chunk(2, dim=-1)
        cos, sin = self.cos[positions][:, None].to(z.dtype), self.sin[positions][:, None].to(z.dtype)
        return z * cos + torch.cat([-second, first], dim=-1) * sin


class FeedForward(nn.Module):
    def __init__(self, config: CustomConfig) -> None:
        super().__init__()
        hidden_dim = config.hidden_dim or 4 * config.dim
        self.fc1 = nn.Linear(config.dim, hidden_dim, bias=False)
        self.fc2 = nn.Linear(config.dim, hidden_dim, bias=False)
        self.fc3 = nn.Linear(hidden_dim, config.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc3(functional.silu(self.fc1(x)) * self.fc2(x))


class Block(nn.Module):
    def __init__(self, config: CustomConfig) -> None:
        super().__init__()
        self.norm1 = nn.RMSNorm(config.dim, NORM_EPSILON)
        self.attn = Attention(config)
        self.norm2 = nn.RMSNorm(config.dim, NORM_EPSILON)
        self.ff = FeedForward(config)

    def forward(self, x: Tensor, positions: Tensor, real: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x), positions, real)
        return x + self.ff(self.norm2(x))


class MainModel(PreTrainedModel, GenerationMixin):
    config_class = CustomConfig
    _input_embed_layer = "token_emb"

    def __init__(self, config: CustomConfig) -> None:
        super().__init__(config)
        self.token_emb = nn.Embedding(config.vocab_size, config.dim)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_layers))
        self.norm = nn.RMSNorm(config.dim, NORM_EPSILON)
        self.out = nn.Linear(config.dim, config.vocab_size)
        self.post_init()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **unused: Any
    ) -> CausalLMOutput:
        if input_ids.shape[1] > self.config.seq_len:
            raise ValueError(f"{input_ids.shape[1]} tokens do not fit in the model's seq_len, {self.config.seq_len}.")
        real = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).bool()
        positions = (real.cumsum(-1) - 1).clamp(min=0)

        x = self.token_emb(input_ids)
        for block in self.blocks:
            x = block(x, positions, real)
        logits = self.out(self.norm(x))

        loss = None
        if labels is not None:
            loss = functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        return CausalLMOutput(loss=loss, logits=logits)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **unused: Any
    ) -> dict[str, Tensor | None]:
        """The model keeps no KV cache, so every step of generate() reads the whole text."""
        return {"input_ids": input_ids, "attention_mask": attention_mask}
