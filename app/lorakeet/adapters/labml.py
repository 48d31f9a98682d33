"""Reads a checkpoint of labml-nn's GPT-2 with LoRA: its whole state dict, or only what was trained."""

from lorakeet.adapters.draft import WRONG_BASE, Draft, no_module
from lorakeet.adapters.peft_config import CONFIG_FILE
from lorakeet.adapters.stored import Recipe, Role, is_labml_base
from lorakeet.errors import InvalidInputError
from lorakeet.spec import ModelSpec, Module

ROLES: dict[str, Role] = {"lora_a": "down", "lora_b": "up", "weight": "weight", "bias": "bias"}


def read_labml(draft: Draft, alpha: float | None) -> Recipe:
    spec = draft.checkpoint.spec
    if not any(key.endswith((".lora_a", ".lora_b")) for key in draft.header.entries):
        raise InvalidInputError(
            f"There is no {CONFIG_FILE}, and the file is not a labml checkpoint. Upload a PEFT adapter with its config."
        )
    if not is_labml_base(spec):
        raise InvalidInputError("This is a labml checkpoint, which needs an ordinary GPT-2 as the base model.")
    modules, frozen = _modules(spec), set()
    for key in draft.header.entries:
        # DataParallel and torch.compile each wrap the model.
        name, _, ending = key.removeprefix("module.").removeprefix("_orig_mod.").rpartition(".")
        if name not in modules or ending not in ROLES:
            raise no_module(key)
        module, role = modules[name], ROLES[ending]
        if role in ("down", "up") or module.kind == "norm":  # labml trains the norms too
            draft.keep(key, module, role)
        elif draft.drop_if_copy(key, module, role, transposed=module.transposed and role == "weight"):
            frozen.add(name)
        else:
            raise InvalidInputError(f"{key!r} is frozen in training, yet differs from the base model's. {WRONG_BASE}")
    if frozen and (absent := [name for name, module in modules.items() if module.name not in draft.kept]):
        raise InvalidInputError(f"The file is a whole state dict, but it lacks {absent[0]}. {WRONG_BASE}")
    draft.scales = {name: 1.0 if alpha is None else alpha / rank for name, rank in draft.ranks().items()}
    return draft.finish("labml")


def _modules(spec: ModelSpec) -> dict[str, Module]:
    """By labml's names."""
    assert spec.positions is not None
    modules = {
        "token_embedding": spec.tokens,
        "position_embedding": spec.positions,
        "final_norm": spec.final_norm,
        "lm_head": spec.head,
    }
    for index, block in enumerate(spec.blocks):
        modules |= {
            f"blocks.{index}.attn_norm": block.attention_norm,
            f"blocks.{index}.attn.qkv_projection": block.qkv[0],
            f"blocks.{index}.attn.output_projection": block.output,
            f"blocks.{index}.ffn_norm": block.mlp_norm,
            f"blocks.{index}.ffn.linear_in": block.up[0],
            f"blocks.{index}.ffn.linear_out": block.down,
        }
    return modules
