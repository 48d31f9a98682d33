import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorakeet.errors import InvalidInputError
from lorakeet.text.files import TokenizerFiles
from lorakeet.text.tokenizer import Tokenizer, _is_gpt2

FRAGMENTS = [
    "hello",
    " world",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "1",
    "2024",
    "'s",
    "é",
    "🦜",
    "한국어",
    "مرحبا",
    "\x04",
    ".",
]
CONTROLS = ["<|endoftext|>", "<|im_end|>", "<s>", "</s>"]
texts = st.lists(st.sampled_from(FRAGMENTS + CONTROLS) | st.text(max_size=4), max_size=12).map("".join)


@given(text=texts)
def test_encodes_as_transformers_does(pair, text):
    assert pair.ours.encode(text) == pair.theirs.encode(text)
    assert pair.ours.encode(text, add_special_tokens=False) == pair.theirs.encode(text, add_special_tokens=False)


@given(text=st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
def test_decodes_as_transformers_does(pair, text):
    tokens = pair.theirs.encode("hello " + text, add_special_tokens=False)
    assert pair.ours.decode(tokens) == pair.theirs.decode(tokens)


def test_tiktoken_serves_gpt2s_vocabulary_and_no_other(load_pair):
    description = load_pair("gpt2").files.description
    assert _is_gpt2(description)
    assert _is_gpt2(load_pair("gpt2-old-files").files.description)
    assert not _is_gpt2(load_pair("smollm2").files.description)
    swapped = description["model"]["vocab"] | {"Ġthe": 257, "Ġa": 262}
    assert not _is_gpt2(description | {"model": {"vocab": swapped}})
    assert not _is_gpt2(description | {"pre_tokenizer": description["pre_tokenizer"] | {"add_prefix_space": True}})


def test_text_that_tiktoken_gives_up_on_is_refused(load_pair):
    with pytest.raises(InvalidInputError, match="cannot be tokenized"):
        load_pair("gpt2").ours.encode(" " * 2_000_000 + "x")


def test_an_id_beyond_the_tokenizer_has_no_text(load_pair):
    pair = load_pair("sentencepiece")
    padded = Tokenizer(pair.files, vocab_size=1000)
    assert padded.decode([*pair.ours.encode("hello", add_special_tokens=False), 999]) == "hello"


def test_part_of_a_character_is_spelled_as_bytes(load_pair):
    tokenizer = load_pair("gpt2").ours
    assert [tokenizer.spell(token) for token in tokenizer.encode("a😀")] == ["a", r"bytes:\xf0\x9f\x98", r"bytes:\x80"]


@pytest.mark.parametrize(
    ("generation", "config", "vocab_size", "expected"),
    [
        ({"eos_token_id": [7, 9]}, {"eos_token_id": 3}, 50257, (7, 9)),
        ({"eos_token_id": None}, {"eos_token_id": 0}, 50257, (0,)),
        ({}, {}, 50257, (50256,)),
        ({}, {}, 30522, ()),
    ],
)
def test_end_of_text_ids(load_pair, tmp_path, generation, config, vocab_size, expected):
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert load_pair("gpt2").files.edge_tokens(tmp_path, "eos", vocab_size) == expected


def test_a_template_file_wins_over_the_config(tmp_path):
    (tmp_path / "tokenizer.json").touch()
    templates = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "from the config"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates}))
    assert TokenizerFiles.open(tmp_path, tmp_path).chat_template == "from the config"
    (tmp_path / "chat_template.jinja").write_text("from the file")
    assert TokenizerFiles.open(tmp_path, tmp_path).chat_template == "from the file"
