"""Builds the decoder that a checkpoint's spec describes, in the layouts of one backend."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from lorakeet.checkpoint.weights import Checkpoint
from lorakeet.kernels.interface import Attention, Buffers, Embedding, Kernels, Linear, Norm, Span, Weight
from lorakeet.kernels.layout import PAGE, Activation, AdapterPool, padded
from lorakeet.models.arrays import as_tensor
from lorakeet.models.decoder import Block, Decoder
from lorakeet.spec import BlockSpec, Module


class DecoderBuilder:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, context: int, pages: int, step_rows: int) -> None:
        self._checkpoint, self._spec, self._kernels = checkpoint, checkpoint.spec, kernels
        self._pages, self._step_rows = pages, step_rows
        self._rope = self._rope_table(context)
        self._shared_buffers: dict[str, Buffers] = {}

    def build(self, pool: AdapterPool, logit_rows: int) -> Decoder:
        spec, kernels = self._spec, self._kernels
        head_spans = self._spans([spec.head])
        head_buffers = kernels.buffers(logit_rows, spec.width, head_spans, logits=True)
        head_weight = self._pack([spec.head], exact=spec.large_logits)
        head = Linear(head_weight, self._bias([spec.head]), head_spans, head_buffers)
        tokens = self._embedding(spec.tokens, head.weight if self._checkpoint.tied else None)
        blocks = [self._block(block) for block in spec.blocks]
        output = blocks[-1].output
        return Decoder(
            kernels=kernels,
            pool=pool,
            tokens=tokens,
            positions=self._embedding(spec.positions) if spec.positions else None,
            blocks=blocks,
            activation=Activation[spec.activation.upper()],
            final_norm=self._norm(spec.final_norm),
            head=head,
            stream=torch.zeros(self._step_rows, spec.width, device=kernels.device),
            kept_stream=torch.zeros(logit_rows, spec.width, device=kernels.device),
            kept_output=replace(output, buffers=kernels.buffers(logit_rows, output.weight.inputs, output.spans)),
        )

    def _block(self, block: BlockSpec) -> Block:
        spec, kernels = self._spec, self._kernels
        keys, values = torch.empty(
            2, self._pages, spec.kv_heads, PAGE * padded(spec.head_dim), dtype=kernels.dtype, device=kernels.device
        )
        return Block(
            attention_norm=self._norm(block.attention_norm),
            qkv=self._linear("qkv", block.qkv),
            attention=Attention(
                heads=spec.heads,
                kv_heads=spec.kv_heads,
                head_dim=spec.head_dim,
                scale=block.attention_scale,
                window=min(block.window or spec.context, spec.context),
                rope=self._rope,
                qk_norms=tuple(map(self._norm, block.qk_norms)),
                keys=keys,
                values=values,
            ),
            output=self._linear("output", [block.output]),
            mlp_norm=self._norm(block.mlp_norm),
            up=self._linear("up", block.up),
            down=self._linear("down", [block.down]),
        )

    def _linear(self, role: str, modules: Sequence[Module]) -> Linear:
        spans = self._spans(modules)
        if role not in self._shared_buffers:
            self._shared_buffers[role] = self._kernels.buffers(self._step_rows, modules[0].inputs, spans)
        return Linear(self._pack(modules), self._bias(modules), spans, self._shared_buffers[role])

    def _spans(self, modules: Sequence[Module]) -> tuple[Span, ...]:
        starts = accumulate((module.outputs for module in modules), initial=0)
        index = self._spec.module_index
        return tuple(Span(index[module.name], next(starts), module.outputs) for module in modules)

    def _pack(self, modules: Sequence[Module], exact: bool = False) -> Weight:
        weights = [as_tensor(self._checkpoint.weight(module)) for module in modules]
        return self._kernels.pack(torch.cat(weights) if len(weights) > 1 else weights[0], exact=exact)

    def _bias(self, modules: Sequence[Module]) -> Tensor | None:
        biases = [as_tensor(bias) for module in modules if (bias := self._checkpoint.bias(module)) is not None]
        return self._vector(torch.cat(biases)) if biases else None

    def _embedding(self, module: Module, tied: Weight | None = None) -> Embedding:
        return Embedding(tied or self._pack([module]), self._spec.module_index[module.name])

    def _norm(self, module: Module) -> Norm:
        spec, weight = self._spec, self._vector(as_tensor(self._checkpoint.weight(module)))
        centered = spec.norm == "layer"
        return Norm(weight, self._bias([module]), spec.module_index[module.name], spec.norm_epsilon, centered)

    def _vector(self, values: Tensor) -> Tensor:
        return values.to(self._kernels.device, torch.float32, copy=True)

    def _rope_table(self, context: int) -> Tensor | None:
        if (rope := self._spec.rope) is None:
            return None
        angles = torch.outer(torch.arange(context, dtype=torch.float32), torch.tensor(rope.frequencies))
        return self._vector(torch.cat([angles.cos(), angles.sin()], 1) * rope.amplitude)
