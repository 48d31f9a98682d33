"""Compares a running server's log-probabilities with PEFT's, on the same tokens."""

import pkgutil
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel

from lorakeet.cli.client import Client, adapter_path
from lorakeet.errors import LorakeetError

FLOAT32_TOLERANCE = 1e-3
ALTERNATIVES = 5


@dataclass(frozen=True)
class Scores:
    """The server gave `tokens[i]` the log-probability `values[i]` after `text[: positions[i] + 1]`."""

    text: list[int]
    positions: list[int]
    tokens: list[int]
    values: list[float]


@dataclass(frozen=True)
class Comparison:
    count: int
    difference: float
    adapter_effect: float
    tolerance: float


@contextmanager
def temporary_upload(client: Client, files: list[Path]) -> Iterator[str]:
    name = f"verify-{secrets.token_hex(6)}"
    client.upload(name, files)
    try:
        yield name
    finally:
        client.call("DELETE", adapter_path(name))


def served_scores(client: Client, adapter: str, prompt: str, length: int) -> Scores:
    """Covers both prefill and decoding. The scored prompt is one that the server wrote, so no tokenizer is needed."""
    request = {"adapter": adapter, "max_tokens": length, "ignore_eos": True, "seed": 0}
    opening = client.call("POST", "/generate", json=request | {"prompt": prompt})["token_ids"]
    scoring = {"prompt": opening, "prompt_logprobs": True, "logprobs": ALTERNATIVES}
    answer = client.call("POST", "/generate", json=request | scoring)
    text = opening + answer["token_ids"]
    entries = list(zip(range(len(text) - 1), text[1:], answer["prompt_logprobs"][1:] + answer["logprobs"], strict=True))
    for position, alternatives in enumerate(answer["top_logprobs"], start=len(opening) - 1):
        entries += [(position, alternative["id"], alternative["logprob"]) for alternative in alternatives]
    return Scores(text, *map(list, zip(*entries, strict=True)))


def load_peft(base: str, adapter: Path, model_class: str | None) -> Any:
    transformers.logging.set_verbosity_error()
    try:
        if model_class:
            sys.path.append(str(Path.cwd()))
        loader = pkgutil.resolve_name(model_class) if model_class else transformers.AutoModelForCausalLM
        model = loader.from_pretrained(base, dtype=torch.float32, trust_remote_code=False)
    except (OSError, ValueError, ImportError, AttributeError) as error:
        advice = "Name the base with --model, and a class of your own with --model-class."
        raise LorakeetError(f"transformers cannot load {base}: {str(error).splitlines()[0]} {advice}") from error
    try:
        return PeftModel.from_pretrained(model, adapter, torch_device="cpu").eval()
    except (ValueError, RuntimeError) as error:
        raise LorakeetError(f"PEFT cannot load {adapter} on {base}: {str(error).splitlines()[0]}") from error


@torch.no_grad()
def compare(served: Scores, model: Any, dtype: str) -> Comparison:
    """The reference is PEFT in float32. A 16-bit server may stray from it by twice what PEFT does in that type."""

    def peft_values() -> torch.Tensor:
        logits: torch.Tensor = model(input_ids=torch.tensor([served.text])).logits[0]
        return logits.float().log_softmax(-1)[served.positions, served.tokens]

    def distance(values: torch.Tensor) -> float:
        return (values - reference).abs().max().item()

    reference, tolerance = peft_values(), FLOAT32_TOLERANCE
    with model.disable_adapter():
        adapter_effect = distance(peft_values())
    if dtype != "float32":
        # Parameters only: transformers keeps buffers such as RoPE's frequencies in float32.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(getattr(torch, dtype))
        tolerance = max(tolerance, 2 * distance(peft_values()))
    return Comparison(len(served.values), distance(torch.tensor(served.values)), adapter_effect, tolerance)
