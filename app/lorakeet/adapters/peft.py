"""Reads PEFT's LoRA files, of any version, whether from `save_pretrained` or a raw `state_dict()`."""

import re

from lorakeet.adapters.draft import RESIZED, WRONG_BASE, Draft, no_module, same_place
from lorakeet.adapters.peft_config import CONFIG_FILE, PeftConfig
from lorakeet.adapters.stored import Recipe, Role
from lorakeet.errors import InvalidInputError
from lorakeet.spec import Module

# A raw state dict has the adapter's name, usually `default`, as one more part of each key.
NAME = r"(?:\.[^.]+)?"
ENDINGS: dict[Role, str] = {
    "down": rf"lora_A{NAME}\.weight|lora_embedding_A{NAME}",
    "up": rf"lora_B{NAME}\.weight|lora_embedding_B{NAME}",
    "up_bias": rf"lora_B{NAME}\.bias",
    "magnitude": rf"lora_magnitude_vector{NAME}(?:\.weight)?",
    "rows": rf"token_adapter\.trainable_tokens_delta{NAME}",
    "weight": r"(?:token_adapter\.)?(?:base_layer\.)?weight",
    "bias": r"(?:token_adapter\.)?(?:base_layer\.)?bias",
}
KEY = re.compile(r"(?P<module>.+?)\.(?:" + "|".join(f"(?P<{role}>{end})" for role, end in ENDINGS.items()) + ")")
SAVED_COPY = re.compile(r"\.modules_to_save(?:\.[^.]+(?=\.))?")
UNUSED = re.compile(
    r"\.(original_module|lora_velora_embed|lora_monteclora_sampler|trainable_tokens_original|tied_adapter)\b"
    r"|\.attn\.(bias|masked_bias|mask|cos|sin)$|\.rotary_emb\.inv_freq$"
)


def read_peft(draft: Draft, config: PeftConfig) -> Recipe:
    whole: dict[tuple[Module, Role], str] = {}  # the keys of weights and biases
    for key in draft.header.entries:
        if UNUSED.search(key):
            continue
        module, role = _place(draft, key)
        if role not in ("weight", "bias"):
            draft.keep(key, module, role)
        else:
            whole[module, role] = _trained_one(key, whole.get((module, role)))
    _read_whole_tensors(draft, config, whole)
    _read_scales(draft, config)
    _read_token_rows(draft, config)
    return draft.finish("peft")


def _place(draft: Draft, key: str) -> tuple[Module, Role]:
    match = KEY.fullmatch(SAVED_COPY.sub("", _bare(key)))
    module = match and draft.checkpoint.spec.find_module(match["module"])
    if not match or not module:
        raise no_module(key)
    role = next(role for role in ENDINGS if match[role])
    if role in ("down", "up") and ("lora_embedding" in match[role]) != (module.kind == "embedding"):
        raise InvalidInputError(f"{key!r} is not the kind of LoRA that {module.name} takes. {WRONG_BASE}")
    return module, role


def _trained_one(key: str, twin: str | None) -> str:
    """`weight` sometimes comes beside `modules_to_save.weight`."""
    if twin is None:
        return key
    if bool(SAVED_COPY.search(twin)) == bool(SAVED_COPY.search(key)):
        raise same_place(twin, key)
    return key if SAVED_COPY.search(key) else twin


def _read_whole_tensors(draft: Draft, config: PeftConfig, whole: dict[tuple[Module, Role], str]) -> None:
    spec, frozen = draft.checkpoint.spec, {}
    for (module, role), key in whole.items():
        if config.saves(module.name) or SAVED_COPY.search(key) or (role == "bias" and config.bias != "none"):
            draft.keep(key, module, role)
            continue
        frozen[module, role] = key
        if not draft.drop_if_copy(key, module, role):
            draft.keep(key, module, "base_weight" if role == "weight" else role)
    for module in spec.modules.values() if config.modules_to_save else ():
        if config.saves(module.name) and (module, "weight") not in whole:
            raise InvalidInputError(
                f"modules_to_save covers {module.name}, but the file lacks its weight. Save the adapter again."
            )
    tokens, head = frozen.get((spec.tokens, "weight")), frozen.get((spec.head, "weight"))
    replaced = any("base_weight" in draft.kept.get(end.name, ()) for end in (spec.tokens, spec.head))
    if draft.checkpoint.tied and replaced and tokens and head and not draft.are_equal(tokens, head):
        raise InvalidInputError(f"{tokens!r} and {head!r} differ, but the base model ties them. {WRONG_BASE}")


def _read_scales(draft: Draft, config: PeftConfig) -> None:
    ranks = draft.ranks()
    # Patterns were written against the names that training saw, which may lack the model's prefix.
    prefix = draft.checkpoint.spec.optional_prefix
    names = [name if _bare(draft.kept[name]["down"]).startswith(name) else name.removeprefix(prefix) for name in ranks]
    for (name, rank), (stated_rank, scale) in zip(ranks.items(), config.ranks_and_scales(names), strict=True):
        roles, linear = draft.kept[name], draft.checkpoint.spec.modules[name].kind == "linear"
        if rank != stated_rank:
            raise InvalidInputError(
                f"{roles['down']!r} has rank {rank}, but {CONFIG_FILE} says {stated_rank}. "
                "Upload the config that was saved with these weights."
            )
        _check_switch("use_dora", config.use_dora, "magnitude" in roles, f"lora_magnitude_vector of {name}")
        _check_switch("lora_bias", config.lora_bias and linear, "up_bias" in roles, f"lora_B.bias of {name}")
        draft.scales[name] = scale


def _bare(key: str) -> str:
    return key.removeprefix("base_model.model.")


def _read_token_rows(draft: Draft, config: PeftConfig) -> None:
    spec, listed = draft.checkpoint.spec, config.trainable_token_indices
    tables = listed if isinstance(listed, dict) else {spec.tokens.name: listed}
    for name, module in spec.modules.items():
        rows = next((rows for ending, rows in tables.items() if f".{name}".endswith(f".{ending}")), [])
        roles = draft.kept.get(name, {})
        if module is spec.head and draft.checkpoint.tied and spec.tokens.name in draft.rows:
            if not rows:
                roles.pop("rows", None)  # a raw state dict repeats the embedding's rows here
            if "rows" not in roles and rows in ([], draft.rows[spec.tokens.name]):
                continue
        _check_switch("trainable_token_indices", bool(rows), "rows" in roles, f"trainable_tokens_delta of {name}")
        if rows and not 0 <= min(rows) <= max(rows) < module.stored_shape[0]:
            raise InvalidInputError(
                f"trainable_token_indices runs from {min(rows)} to {max(rows)}, but {name} has "
                f"{module.stored_shape[0]} rows. {RESIZED}"
            )
        if rows:
            draft.rows[name] = rows


def _check_switch(field: str, promised: bool, present: bool, tensor: str) -> None:
    if promised != present:
        raise InvalidInputError(
            f"The file {'has' if present else 'lacks'} the {tensor}, which disagrees with {field} in {CONFIG_FILE}. "
            "Upload the config that was saved with these weights."
        )
