"""Makes models and adapters with random weights, and keeps them in a cache folder."""

import hashlib
import json
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import serving  # noqa: F401  (puts examples/ on the path)
from custom_transformer import CustomConfig, MainModel
from lorakeet.checkpoint.locate import fetch, open_checkpoint
from lorakeet.spec import ModelSpec, Module
from workloads import AdapterKind

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # only for drawing numbers quickly
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 16
MIXED_RANKS = (4, 8, 16, 32, 64, 128)
B_DEVIATION = 0.002  # small, so that a real model still writes much as it did
CHECKED_B_DEVIATION = 0.02  # the adapter that is checked must stand far out of any rounding


def _llama(width: int, hidden: int, layers: int, heads: int, kv_heads: int, tied: bool) -> transformers.LlamaConfig:
    config = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers}
    config |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "tie_word_embeddings": tied}
    return transformers.LlamaConfig(**config, vocab_size=49152, max_position_embeddings=2048)


# Each with the model whose tokenizer it takes. 1b and 8b have the blocks of Llama-3.2-1B and Llama-3-8B.
GEOMETRIES = {
    "tiny": (transformers.GPT2Config(n_embd=64, n_head=4, n_layer=2, n_positions=2048), GPT2),
    "gpt2": (transformers.GPT2Config(), GPT2),
    "custom_transformer": (CustomConfig(vocab_size=50257), GPT2),
    "smol": (_llama(576, 1536, 30, 9, 3, tied=True), SMOL),
    "1b": (_llama(2048, 8192, 16, 32, 8, tied=True), SMOL),
    "8b": (_llama(4096, 14336, 32, 32, 8, tied=False), SMOL),
}


def make_model(geometry: str, cache: Path, tokenizer: str | None) -> Path:
    config, usual_tokenizer = GEOMETRIES[geometry]
    tokenizer_folder, folder = fetch(tokenizer or usual_tokenizer, ["tokenizer*.json"]), cache / "models" / geometry
    if not folder.exists():
        torch.manual_seed(0)
        with torch.device(DEVICE), _whole_or_absent(folder) as draft:
            if isinstance(config, CustomConfig):
                MainModel(config).bfloat16().save_pretrained(draft)
            else:
                transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(draft)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer_folder / name, folder / name)
    return folder


def rank_of(kind: AdapterKind, index: int) -> int:
    return MIXED_RANKS[index % len(MIXED_RANKS)] if kind == "ranks" else RANK


def block_linears(spec: ModelSpec) -> list[Module]:
    return [module for block in spec.blocks for module in block.modules if module.kind == "linear"]


def adapter_parameters(spec: ModelSpec, kind: AdapterKind, index: int) -> int:
    """Those in the blocks, which every token passes through."""
    return rank_of(kind, index) * sum(module.inputs + module.outputs for module in block_linears(spec))


class Adapters:
    """The adapters of one model, each made when it is first wanted."""

    def __init__(self, model: str, cache: Path) -> None:
        self._checkpoint = open_checkpoint(model)[1]
        self.spec = self._checkpoint.spec
        identity = hashlib.sha256(f"{model} {self.spec}".encode()).hexdigest()[:8]
        self.folder = cache / "adapters" / f"{Path(model).name}-{identity}"
        self._row_norms: dict[str, torch.Tensor] = {}

    def make(self, kind: AdapterKind, count: int) -> list[Path]:
        folders = [self.folder / f"{kind}{index}" for index in range(count)]
        for index, folder in enumerate(folders):
            if not folder.exists():
                torch.manual_seed(zlib.crc32(folder.name.encode()))
                with _whole_or_absent(folder) as draft:
                    self._write_labml(draft) if kind == "labml" else self._write_peft(draft, kind, rank_of(kind, index))
        return folders

    def _write_peft(self, folder: Path, kind: AdapterKind, rank: int) -> None:
        linears, tensors = block_linears(self.spec), {}
        for module in linears:
            key = f"base_model.model.{module.name}.lora_"
            factors = _factors(module, rank, CHECKED_B_DEVIATION if kind == "check" else B_DEVIATION)
            tensors[f"{key}A.weight"], tensors[f"{key}B.weight"] = factors
            if kind == "dora":
                tensors[f"{key}magnitude_vector"] = self._row_norm(module) * (1 + 0.01 * torch.randn(module.outputs))
        _save(tensors.items(), folder / "adapter_model.safetensors")
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "r": rank,
            "lora_alpha": 2 * rank,
            "use_dora": kind == "dora",
            "target_modules": sorted({module.name.rpartition(".")[2] for module in linears}),
            "fan_in_fan_out": linears[0].transposed,
        }
        (folder / "adapter_config.json").write_text(json.dumps(config))

    def _write_labml(self, folder: Path) -> None:
        """As labml trains them: on both tables and the head too."""
        spec, tensors = self.spec, {}
        modules = {"token_embedding": spec.tokens, "position_embedding": spec.positions, "lm_head": spec.head}
        names = ("attn.qkv_projection", "attn.output_projection", "ffn.linear_in", "ffn.linear_out")
        paths = [f"blocks.{layer}.{name}" for layer in range(len(spec.blocks)) for name in names]
        for path, module in (modules | dict(zip(paths, block_linears(spec), strict=True))).items():
            tensors[f"{path}.lora_a"], tensors[f"{path}.lora_b"] = _factors(module, RANK, B_DEVIATION)
        _save(tensors.items(), folder / "labml.safetensors")

    def _row_norm(self, module: Module) -> torch.Tensor:
        if module.name not in self._row_norms:
            weight = torch.from_numpy(self._checkpoint.weight(module).astype("float32"))
            self._row_norms[module.name] = weight.norm(dim=1)
        return self._row_norms[module.name]


def _factors(module: Module, rank: int, deviation: float) -> tuple[torch.Tensor, torch.Tensor]:
    a = torch.randn(rank, module.inputs, device=DEVICE) * module.inputs**-0.5
    return a, torch.randn(module.outputs, rank, device=DEVICE) * deviation


def _save(tensors: Iterable[tuple[str, torch.Tensor]], file: Path) -> None:
    save_file({key: tensor.to("cpu", torch.bfloat16) for key, tensor in tensors}, file)


@contextmanager
def _whole_or_absent(folder: Path) -> Iterator[Path]:
    """An interrupted run must not leave half a folder for the next to trust."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as parent:
        draft = Path(parent, folder.name)
        draft.mkdir()
        yield draft
        draft.rename(folder)
