"""Holds a server's log-probabilities against those of transformers with PEFT, in float32.

The server is asked first and then stopped, since it may have taken all of the GPU's memory.
"""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from lorakeet.cli.client import Client
from lorakeet.cli.verify import FLOAT32_TOLERANCE, Scores, load_peft, served_scores
from lorakeet.spec import ModelSpec

PROMPT, LENGTH = "The lighthouse keeper wrote in his diary:", 40
# Rounding weights to 8 bits is the main error on both sides, so that the two come out nearly equal.
INT8_ALLOWANCE = 1.5


def ask(url: str, adapter: str) -> dict[str, Scores]:
    client = Client(url, key=None)
    return {
        "base": served_scores(client, None, PROMPT, LENGTH),
        "adapter": served_scores(client, adapter, PROMPT, LENGTH),
    }


@torch.no_grad()
def check(
    served: dict[str, Scores], base: str, adapter: Path, spec: ModelSpec, engine: dict[str, Any]
) -> list[dict[str, Any]]:
    """In float32 no value may be off by more than 1e-3. In fewer bits the single worst value is a matter of luck, so
    the root mean square of the errors may be no more than that of transformers in the same type."""
    model_class = "custom_transformer:MainModel" if spec.family == "custom_transformer" else None
    model = load_peft(base, adapter, model_class).to(engine["device"])
    expected = {case: _logprobs(model, scores, case) for case, scores in served.items()}
    without_adapter = _logprobs(model, served["adapter"], "base")
    exact = engine["dtype"] == "float32" and not engine["int8"]
    size = _largest if exact else _root_mean_square
    _round_weights(model, spec, engine)
    verdicts = []
    for case, scores in served.items():
        errors = torch.tensor(scores.values) - expected[case]
        allowed = FLOAT32_TOLERANCE if exact else size(_logprobs(model, scores, case) - expected[case])
        allowed *= INT8_ALLOWANCE if engine["int8"] else 1
        effect = size(without_adapter - expected[case]) if case == "adapter" else None
        verdicts.append({
            "case": case,
            "values": len(errors),
            "measure": "largest" if exact else "root mean square",
            "error": size(errors),
            "largest_error": _largest(errors),
            "allowed": allowed,
            "adapter_effect": effect,
            # An adapter that hides within the tolerance could have been left out, and would prove nothing.
            "passed": size(errors) <= allowed and (effect is None or effect > allowed),
        })  # fmt: skip
    return verdicts


def _logprobs(model: Any, scores: Scores, case: str) -> torch.Tensor:
    with model.disable_adapter() if case == "base" else nullcontext():
        logits = model.base_model(input_ids=torch.tensor([scores.text], device=model.device)).logits[0]
    return logits.float().log_softmax(-1)[scores.positions, scores.tokens].cpu()


def _round_weights(model: Any, spec: ModelSpec, engine: dict[str, Any]) -> None:
    for module in spec.modules.values():
        if engine["int8"] and module.kind == "linear":
            weight = model.get_base_model().get_submodule(module.name).weight
            step = weight.abs().amax(0 if module.transposed else 1, keepdim=True).clamp(min=1e-30) / 127
            weight.div_(step).round_().mul_(step)
    for parameter in model.parameters():  # not buffers: transformers keeps RoPE's frequencies in float32
        parameter.data = parameter.data.to(getattr(torch, engine["dtype"]))


def _largest(errors: torch.Tensor) -> float:
    return errors.abs().max().item()


def _root_mean_square(errors: torch.Tensor) -> float:
    return errors.square().mean().sqrt().item()
