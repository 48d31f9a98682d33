"""Reads what a model's small files say about its text: the tokenizer, its named tokens and the chat template."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors

from lorakeet.errors import StartupError
from lorakeet.families import Config, read_config

TOKENIZER_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
)
END_OF_TEXT = "<|endoftext|>"
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() or all((folder / n).exists() for n in ("vocab.json", "merges.txt"))


@dataclass(frozen=True)
class TokenizerFiles:
    folder: Path
    file: Path  # a tokenizer.json: the folder's own, or one made from its vocab.json and merges.txt
    config: Config = field(repr=False)
    family: str  # the model_type in the folder's config.json

    @classmethod
    def open(cls, folder: Path, scratch: Path) -> "TokenizerFiles":
        config = _optional(folder / "special_tokens_map.json") | _optional(folder / "tokenizer_config.json")
        family = _optional(folder / "config.json").get("model_type", "")
        if (folder / "tokenizer.json").exists():
            return cls(folder, folder / "tokenizer.json", config, family)
        files = cls(folder, scratch / "tokenizer.json", config, family)
        files._assemble().save(str(files.file))
        return files

    @cached_property
    def kind(self) -> str:
        """The class that transformers' AutoTokenizer picks. Any but three runs tokenizer.json as it stands."""
        declared: str = (self.config.get("tokenizer_class") or "").removesuffix("Fast")
        if self.family == "qwen2":
            return "Qwen2Tokenizer"
        if self.family == "mistral":
            return "TokenizersBackend"
        return declared or {"gpt2": "GPT2Tokenizer", "qwen3": "Qwen2Tokenizer"}.get(self.family, "TokenizersBackend")

    @cached_property
    def description(self) -> Config:
        """tokenizer.json as transformers runs it, and so as adapters are trained: the class has the last word."""
        description: Config = read_config(self.file) | {"truncation": None, "padding": None}
        prefix_space = self.config.get("add_prefix_space")
        byte_level = {"type": "ByteLevel", "add_prefix_space": bool(prefix_space), "trim_offsets": True}
        is_byte_level = (description.get("decoder") or {}).get("type") == "ByteLevel"
        if self.kind == "GPT2Tokenizer" and is_byte_level:
            return description | {"normalizer": None, "pre_tokenizer": byte_level}
        if self.kind == "Qwen2Tokenizer" and is_byte_level:
            words = {"type": "Split", "pattern": {"Regex": QWEN_WORDS}, "behavior": "Isolated", "invert": False}
            splitter = {"type": "Sequence", "pretokenizers": [words, byte_level | {"use_regex": False}]}
            return description | {"normalizer": {"type": "NFC"}, "pre_tokenizer": splitter}
        if self.kind == "LlamaTokenizer" and description["model"].get("byte_fallback"):
            scheme = "never" if prefix_space is False else "always" if self.config.get("legacy") else "first"
            spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
            return description | {"normalizer": None, "pre_tokenizer": spaces}
        return description

    def load(self) -> tokenizers.Tokenizer:
        text = msgspec.json.encode(self.description).decode()
        try:
            tokenizer: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library has no class of its own
            raise StartupError(f"Cannot read the tokenizer in {self.folder}: {error}") from error
        return tokenizer

    @property
    def named_tokens(self) -> dict[str, str]:
        """bos_token, eos_token and the like."""
        spellings = {name: _spelling(token) for name, token in self.config.items() if name.endswith("_token")}
        named = {name: text for name, text in spellings.items() if isinstance(text, str)}
        if self.kind == "GPT2Tokenizer" or not named:
            return {name: END_OF_TEXT for name in ("bos_token", "eos_token") if name not in self.config} | named
        return named

    @property
    def chat_template(self) -> str | None:
        if (self.folder / "chat_template.jinja").exists():
            return (self.folder / "chat_template.jinja").read_text(encoding="utf-8")
        template: str | list[dict[str, str]] | None = self.config.get("chat_template")
        if isinstance(template, list):
            return next((each["template"] for each in template if each["name"] == "default"), None)
        return template

    def edge_tokens(self, model_folder: Path, role: str, vocab_size: int) -> tuple[int, ...]:
        """The ids of `role`, "bos" or "eos": those that transformers generates with, else the tokenizer's own."""
        for name in ("generation_config.json", "config.json"):
            found = _optional(model_folder / name).get(f"{role}_token_id")
            ids = found if isinstance(found, list) else [found]
            if usable := tuple(token for token in ids if token is not None and 0 <= token < vocab_size):
                return usable
        spelling = self.named_tokens.get(f"{role}_token")
        added = self.description["added_tokens"]
        return tuple(token["id"] for token in added if token["content"] == spelling and token["id"] < vocab_size)

    def _assemble(self) -> tokenizers.Tokenizer:
        """The byte-level BPE that GPT-2's older pair of files stands for."""
        try:
            model = models.BPE.from_file(str(self.folder / "vocab.json"), str(self.folder / "merges.txt"))
        except Exception as error:
            raise StartupError(f"Cannot read vocab.json and merges.txt in {self.folder}: {error}") from error
        tokenizer = tokenizers.Tokenizer(model)
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(self.config.get("add_prefix_space")))
        tokenizer.decoder = decoders.ByteLevel()
        added = {token: {"content": text} for text, token in _optional(self.folder / "added_tokens.json").items()}
        added |= {int(token): fields for token, fields in self.config.get("added_tokens_decoder", {}).items()}
        tokenizer.add_tokens([AddedToken(**added[token]) for token in sorted(added)])
        tokenizer.add_special_tokens(list(self.named_tokens.values()))
        if self.config.get("add_bos_token") and (bos := self.named_tokens.get("bos_token")):
            tokenizer.post_processor = processors.TemplateProcessing(
                single=[bos, "$A"], special_tokens=[(bos, tokenizer.token_to_id(bos))]
            )
        return tokenizer


def _optional(file: Path) -> Config:
    return read_config(file) if file.exists() else {}


def _spelling(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
