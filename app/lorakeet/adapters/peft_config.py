"""adapter_config.json: the fields that change inference, those that do not, and those that are refused."""

import itertools
import json
import math
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from lorakeet.errors import InvalidInputError, TooLargeError

CONFIG_FILE = "adapter_config.json"
MAX_CONFIG_BYTES = 4 << 20

# Bookkeeping, training settings, and lists of modules, which the tensors tell better.
IGNORED = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("lora_dropout", "inference_mode", "peft_version", "auto_mapping", "revision", "base_model_name_or_path"),
    *("megatron_core", "qalora_group_size", "runtime_config", "merge_weights", "ensure_weight_tying"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
    *("velora_config", "monteclora_config"),
}
REFUSED = {
    "kasa_config": "KaSA truncates the base model's weights",
    "layer_replication": "it changes the base model's stack of layers",
    "alora_invocation_tokens": "aLoRA is active for only a part of the prompt",
    "target_parameters": "it adapts bare parameters, not modules",
    "use_bdlora": "BD-LoRA has block-diagonal factors",
    "arrow_config": "Arrow routes among several adapters",
    "use_qalora": "QA-LoRA pools its input for a quantized base model",
    "megatron_config": "its layers are Megatron's parallel ones",
    "enable_lora": "it groups its factors as only PEFT 0.2 did",
}
HARMLESS_INITIALISERS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
MERGE = "Train it as plain LoRA, or merge it into the base model and serve that."


class PeftConfig(msgspec.Struct, frozen=True):
    peft_type: str = ""
    task_type: str = "CAUSAL_LM"
    init_lora_weights: bool | str = True
    r: int = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, int] = {}
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    bias: str = "none"
    modules_to_save: frozenset[str] = frozenset()
    trainable_token_indices: list[int] | Annotated[dict[str, list[int]], msgspec.Meta(max_length=64)] = []

    def ranks_and_scales(self, names: Sequence[str]) -> list[tuple[int, float]]:
        ranks, alphas = [*self.rank_pattern.values(), self.r], [*self.alpha_pattern.values(), self.lora_alpha]
        rank_places, alpha_places = _first_matches([list(self.rank_pattern), list(self.alpha_pattern)], names)
        return [
            (ranks[rank], alphas[alpha] / (math.sqrt(ranks[rank]) if self.use_rslora else ranks[rank]))
            for rank, alpha in zip(rank_places, alpha_places, strict=True)
        ]

    def saves(self, name: str) -> bool:
        """Whether the module, or one around it, is trained whole."""
        parts = name.split(".")
        runs = (".".join(parts[start:stop]) for start, stop in itertools.combinations(range(len(parts) + 1), 2))
        return bool(self.modules_to_save) and not self.modules_to_save.isdisjoint(runs)


def read_peft_config(path: Path) -> PeftConfig:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise TooLargeError(f"{CONFIG_FILE} is larger than {MAX_CONFIG_BYTES:,} bytes.")
    try:
        fields = msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
        # Null means off, but a number that is null is lost, and no default can stand in for it.
        fields = {field: value for field, value in fields.items() if value is not None or field in ("r", "lora_alpha")}
        config = msgspec.convert(fields, PeftConfig, strict=False)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InvalidInputError(f"{CONFIG_FILE} is not valid: {error}.") from error
    _check_method(config)
    for field, value in fields.items():
        # An empty table of options still switches on a method that has defaults for all of them.
        if field in REFUSED and (value or (value == {} and field in ("kasa_config", "arrow_config", "use_bdlora"))):
            raise InvalidInputError(f"{CONFIG_FILE} sets {field}, which is not served: {REFUSED[field]}. {MERGE}")
        if value and field not in IGNORED and field not in PeftConfig.__struct_fields__:
            raise InvalidInputError(
                f"{CONFIG_FILE} sets {field!r:.100}, which this server does not know. "
                "Remove the field if it has no effect on inference."
            )
    return config


def _check_method(config: PeftConfig) -> None:
    if not config.peft_type:
        raise InvalidInputError(f"{CONFIG_FILE} lacks peft_type. Upload the config that PEFT saved with the weights.")
    if config.peft_type != "LORA":
        raise InvalidInputError(f"peft_type is {config.peft_type!r:.100}, and only 'LORA' is served. {MERGE}")
    if config.task_type != "CAUSAL_LM":
        raise InvalidInputError(f"task_type is {config.task_type!r:.100}. Only 'CAUSAL_LM' adapters generate text.")
    initialiser = config.init_lora_weights
    if (initialiser.lower() if isinstance(initialiser, str) else initialiser) not in HARMLESS_INITIALISERS:
        convert = "Save it as plain LoRA with save_pretrained(path_initial_model_for_weight_conversion=...)."
        raise InvalidInputError(
            f"init_lora_weights is {initialiser!r:.100}, so the adapter may have been trained on altered base weights. "
            + (MERGE if initialiser == "loftq" else convert)
        )
    if not all(0 < rank < 1 << 32 for rank in (config.r, *config.rank_pattern.values())):
        raise InvalidInputError(f"{CONFIG_FILE} has an impossible rank in r or rank_pattern.")
    if config.use_dora and config.lora_bias:
        raise InvalidInputError(f"{CONFIG_FILE} sets both use_dora and lora_bias, which PEFT forbids.")


def _first_matches(tables: list[list[str]], names: Sequence[str]) -> list[list[int]]:
    """For each table and name, the place of the first pattern that applies, or -1."""
    if not any(tables):
        return [[-1] * len(names) for _ in tables]
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("match_patterns.py"))]
    child = subprocess.run(command, input=json.dumps([tables, names]), capture_output=True, text=True, check=False)
    if child.returncode != 0:
        reason = child.stdout.strip() or "it takes too long to match"
        raise InvalidInputError(f"A key of rank_pattern or alpha_pattern is refused: {reason}. Use modules' names.")
    places: list[list[int]] = json.loads(child.stdout)
    return places
