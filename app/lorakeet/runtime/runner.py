"""Everything that lives on the device, put together."""

from collections.abc import Callable

import torch

from lorakeet.checkpoint.weights import Checkpoint
from lorakeet.messages import Ready
from lorakeet.models.build import DecoderBuilder
from lorakeet.runtime.adapter_loader import AdapterLoader
from lorakeet.runtime.device import choose_kernels, usable_cores
from lorakeet.runtime.forward import Forward
from lorakeet.runtime.memory import plan_memory, release_scraps, usable_memory
from lorakeet.runtime.sampler import Sampler
from lorakeet.scheduling.sequence import StepPlan
from lorakeet.settings import EngineSettings


class Runner:
    def __init__(self, settings: EngineSettings, checkpoint: Checkpoint, wake: Callable[[], None]) -> None:
        self.threads = settings.threads or usable_cores()
        self.kernels = kernels = choose_kernels(settings, checkpoint, self.threads)
        usable = usable_memory(kernels.device, settings.memory_share)
        self.memory = memory = plan_memory(settings, checkpoint, kernels, usable)
        limits, logit_rows = memory.limits, memory.logit_rows
        self.adapters = AdapterLoader(checkpoint, kernels, memory.adapter_bytes, settings.host_adapter_memory, wake)
        builder = DecoderBuilder(checkpoint, kernels, limits.context, memory.pages, limits.step_tokens)
        decoder = builder.build(self.adapters.pool, logit_rows)
        self.sampler = Sampler(kernels, decoder.logits, checkpoint.spec.vocab_size, limits.seats, logit_rows)
        self._forward = Forward(decoder, limits, logit_rows, self.sampler.last_tokens)
        release_scraps()
        torch.set_num_threads(1)  # torch's workers spin after each use, on cores that the steps need

    def forward(self, plan: StepPlan) -> None:
        replaces_linear = self.adapters.replaces_linear
        self._forward.launch(plan, any(replaces_linear[chunk.sequence.slot] for chunk in plan.chunks))

    def describe(self) -> Ready:
        memory = self.memory
        return Ready(
            device=str(self.kernels.device),
            dtype=str(self.kernels.dtype).removeprefix("torch."),
            context=memory.limits.context,
            max_batch=memory.limits.seats,
            weight_bytes=memory.weight_bytes,
            kv_bytes=memory.pages * memory.page_bytes,
            kv_tokens=memory.pages * memory.limits.page_size,
            adapter_bytes=memory.adapter_bytes,
        )
