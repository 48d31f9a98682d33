import shutil
from functools import cache

import pytest
from transformers import AutoTokenizer

from lorakeet.checkpoint.locate import fetch
from lorakeet.text.files import TOKENIZER_FILES, TokenizerFiles
from lorakeet.text.tokenizer import Tokenizer
from support.models import GPT2, SMOL, tiny_config
from support.vocabularies import save_sentencepiece, save_wordpiece


class Pair:
    def __init__(self, files):
        self.files = files
        self.ours = Tokenizer(files, vocab_size=0)
        self.theirs = AutoTokenizer.from_pretrained(files.folder)


def _copy(source, *names):
    def save(folder):
        for name in ("config.json", *names):
            shutil.copyfile(fetch(source, TOKENIZER_FILES) / name, folder / name)

    return save


def _under(family, save):
    def save_with_config(folder):
        save(folder)
        tiny_config(family).save_pretrained(folder)

    return save_with_config


KINDS = {
    "gpt2": _copy(GPT2, "tokenizer.json", "tokenizer_config.json"),
    "gpt2-old-files": _copy(GPT2, "vocab.json", "merges.txt"),
    "smollm2": _copy(SMOL, "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    "smollm2-old-files": _copy(SMOL, "vocab.json", "merges.txt", "tokenizer_config.json"),
    "sentencepiece": save_sentencepiece,
    "sentencepiece-legacy": lambda folder: save_sentencepiece(folder, legacy=True),
    "sentencepiece-under-mistral": _under("mistral", save_sentencepiece),
    "byte-level-under-qwen2": _under("qwen2", _copy(SMOL, "tokenizer.json", "tokenizer_config.json")),
    "wordpiece": save_wordpiece,
}


@pytest.fixture(scope="session")
def load_pair(tmp_path_factory):
    """Our tokenizer and transformers', from the same files."""

    @cache
    def load(kind):
        folder = tmp_path_factory.mktemp("tokenizer")
        KINDS[kind](folder)
        return Pair(TokenizerFiles.open(folder, tmp_path_factory.mktemp("scratch")))

    return load


@pytest.fixture(scope="session", params=KINDS)
def pair(request, load_pair):
    return load_pair(request.param)
