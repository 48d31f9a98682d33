"""What cannot be served exactly is refused, with the reason."""

import copy
import math

import pytest
import torch
from safetensors.torch import save_file

from lorakeet.adapters.convert import convert
from lorakeet.errors import InvalidInputError
from support.adapters import edited, make_labml, make_peft

BLOCK = "base_model.model.transformer.h.0"
A, B = f"{BLOCK}.attn.c_attn.lora_A.weight", f"{BLOCK}.attn.c_attn.lora_B.weight"
ALTERS_THE_BASE = ["pissa", "pissa_niter_4", "olora", "corda", "astra", "lora_ga", "next-year's"]


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        *(("peft_type", kind, "only 'LORA'") for kind in ("IA3", "ADALORA", "PREFIX_TUNING", "LOHA", "VERA")),
        ("peft_type", None, "lacks peft_type"),
        ("lora_alpha", None, "null.*lora_alpha"),
        ("task_type", "SEQ_CLS", "SEQ_CLS"),
        *(("init_lora_weights", name, "path_initial_model_for_weight_conversion") for name in ALTERS_THE_BASE),
        ("init_lora_weights", "loftq", "merge it"),
        ("kasa_config", {"beta": 0.1}, "kasa_config.*merge it"),
        ("kasa_config", {}, "kasa_config"),
        ("layer_replication", [[0, 2], [1, 2]], "layer_replication"),
        ("alora_invocation_tokens", [5], "alora_invocation_tokens"),
        ("target_parameters", ["mlp.c_fc.weight"], "target_parameters"),
        ("use_bdlora", {"nblocks": 2}, "use_bdlora"),
        ("arrow_config", {"top_k": 3}, "arrow_config"),
        ("use_qalora", True, "use_qalora"),
        ("megatron_config", {"tensor_model_parallel_size": 2}, "megatron_config"),
        ("enable_lora", [True, False, True], "enable_lora"),
        ("use_the_future", True, "use_the_future.*does not know"),
        ("r", 16, "has rank 8, but adapter_config.json says 16"),
        ("r", 0, "impossible rank"),
        ("r", "eight", r"\$\.r"),
        ("lora_alpha", math.nan, "not a finite number"),
        ("lora_alpha", 1e300, "not a finite number"),
        ("rank_pattern", {"c_fc": 4}, "c_fc.*says 4"),
        ("alpha_pattern", {"c_fc(": 4}, "not a regular expression"),
        ("alpha_pattern", {r"(.*)*(.*)*(.*)*\d{9}": 4}, "too long to match"),
        ("use_dora", True, "lacks the lora_magnitude_vector"),
        ("lora_bias", True, "lacks the lora_B.bias"),
        ("modules_to_save", ["lm_head"], "covers lm_head"),
        ("trainable_token_indices", [1], "lacks the trainable_tokens_delta"),
    ],
)
def test_config_fields(plain, version_of, tmp_path, field, value, reason):
    with pytest.raises(InvalidInputError, match=reason):
        version_of(edited(plain[0][0], tmp_path / "adapter", **{field: value}))


def without(tensors, *keys):
    return {key: value for key, value in tensors.items() if key not in keys}


def with_value(value, dtype):
    def change(tensors):
        tensor = tensors[B].to(dtype)
        tensor[-1, -1] = value
        return tensors | {B: tensor}

    return change


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda t: without(t, A) | {A.replace("c_attn", "q_attn"): t[A]}, "q_attn.lora_A.weight' belongs to no module"),
        (lambda t: t | {key.replace(".0.", ".99."): t[key] for key in (A, B)}, r"h\.99\.attn.*belongs to no module"),
        (lambda t: t | {f"{BLOCK}.attn.c_attn.lora_diag": t[A][:, 0]}, "lora_diag"),
        (lambda t: t | {f"base_model.model.{A}": t[A]}, "belongs to no module"),
        (lambda t: without(t, B), "c_attn.lora_A.weight' comes without its B"),
        (lambda t: without(t, A), "c_attn.lora_B.weight' comes without its A"),
        (lambda t: t | {B: t[B].T}, r"shape \[8, 144\], and the base model needs \[144, 8\]"),
        (lambda t: t | {B: t[B][..., None]}, "shape"),
        (lambda t: t | {A: torch.ones(257, 48)}, "rank 257"),
        (lambda t: t | {A: torch.ones(())}, "rank 0"),
        (lambda t: t | {B: t[B].to(torch.int8)}, "I8"),
        (lambda t: t | {A.replace("lora_A", "lora_A.second"): t[A]}, "same place"),
        (lambda t: t | {f"{BLOCK}.attn.c_attn.lora_magnitude_vector": t[B][:, 0]}, "disagrees with use_dora"),
        (lambda t: t | {f"{BLOCK}.attn.c_attn.lora_B.bias": t[B][:, 0]}, "disagrees with lora_bias"),
        (lambda t: t | {f"{BLOCK}.ln_1.lora_A.weight": t[A], f"{BLOCK}.ln_1.lora_B.weight": t[A].T}, "no place"),
        (lambda t: t | {"lm_head.bias": torch.ones(520)}, "no place"),
        (lambda t: t | {"lm_head.weight": torch.ones(520, 48), "wte.weight": torch.zeros(520, 48)}, "ties them"),
        (lambda t: {}, "no adapter tensors"),
        *(
            (with_value(value, dtype), "c_attn.lora_B.weight' holds NaN or infinity")
            for value in (math.nan, math.inf, -math.inf)
            for dtype in (torch.float32, torch.float16, torch.bfloat16)
        ),
    ],
)
def test_tensors(plain, version_of, tmp_path, change, reason):
    with pytest.raises(InvalidInputError, match=reason):
        version_of(edited(plain[0][0], tmp_path / "adapter", change))
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_largest_finite_values_are_not_refused(plain, version_of, tmp_path, dtype):
    values = (torch.finfo(dtype).min, torch.finfo(dtype).max)
    assert len({version_of(edited(plain[0][0], tmp_path / str(v), with_value(v, dtype))) for v in values}) == 2


@pytest.mark.parametrize(
    "options",
    [{"modules_to_save": ["wte", "lm_head"]}, {"target_modules": ["wte"]}, {"trainable_token_indices": [520, 521]}],
    ids=str,
)
def test_a_resized_vocabulary(base, version_of, tmp_path, options):
    model = copy.deepcopy(base.model)
    model.resize_token_embeddings(522, mean_resizing=False)
    model.config.name_or_path = model.name_or_path = ""
    make_peft(model, tmp_path / "adapter", **options)
    with pytest.raises(InvalidInputError, match="resized vocabulary"):
        version_of(tmp_path / "adapter")


def test_a_real_pissa_adapter(base, version_of, tmp_path):
    """Its tensors look like ordinary LoRA."""
    make_peft(base.model, tmp_path / "adapter", init_lora_weights="pissa")
    with pytest.raises(InvalidInputError, match="altered base weights"):
        version_of(tmp_path / "adapter")


def test_alpha_is_not_ignored_for_peft(plain, version_of):
    with pytest.raises(InvalidInputError, match="alpha is for labml"):
        version_of(plain[0][0], alpha=4)


def test_labml_files_of_other_bases(base, make_base, tmp_path):
    state = make_labml(base.model, tmp_path / "model.pt", full=True).model.state_dict()
    save_file(state, tmp_path / "full.safetensors")
    for other, reason in [
        (make_base("gpt2", seed=1), "frozen in training, yet differs"),
        (make_base("gpt2", activation_function="relu"), "ordinary GPT-2"),
        (make_base("gpt2", scale_attn_by_inverse_layer_idx=True), "ordinary GPT-2"),
        (make_base("llama"), "ordinary GPT-2"),
    ]:
        with pytest.raises(InvalidInputError, match=reason):
            convert(tmp_path / "full.safetensors", tmp_path / "target", other.checkpoint)
    save_file({key: value for key, value in state.items() if "blocks.1" not in key}, tmp_path / "short.safetensors")
    with pytest.raises(InvalidInputError, match=r"lacks blocks\.1"):
        convert(tmp_path / "short.safetensors", tmp_path / "target", base.checkpoint)
