import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorakeet.text.incremental import Detokenizer, StopScanner

letters = st.text("ab🦜", min_size=1, max_size=4)


def streamed(tokenizer, tokens, strip_space=False):
    detokenizer = Detokenizer(tokenizer.pieces, strip_space)
    return "".join(map(detokenizer.add, tokens)) + detokenizer.flush()


@pytest.mark.parametrize("kind", ["gpt2", "smollm2"])
@given(tokens=st.lists(st.integers(0, 300) | st.integers(0, 49000), max_size=16))
def test_any_ids_stream_as_transformers_decodes_them(load_pair, kind, tokens):
    pair = load_pair(kind)
    assert streamed(pair.ours, tokens) == pair.theirs.decode(tokens)


@pytest.mark.parametrize("kind", ["gpt2", "smollm2", "sentencepiece"])
def test_a_text_cut_at_any_token_never_shows_a_broken_character(load_pair, kind):
    tokenizer, text = load_pair(kind).ours, "hello 🦜 안녕하세요 world"
    tokens = tokenizer.encode(text, add_special_tokens=False)
    detokenizer, shown = Detokenizer(tokenizer.pieces, tokenizer.pads_start), ""
    for count, token in enumerate(tokens, 1):
        shown += detokenizer.add(token)
        assert text.startswith(shown)
        assert shown + detokenizer.flush() == tokenizer.decode(tokens[:count])
    assert shown == text


@pytest.mark.parametrize("kind", ["sentencepiece", "wordpiece"])
def test_a_continuation_keeps_its_leading_space(load_pair, kind):
    tokenizer = load_pair(kind).ours
    word = tokenizer.encode("world", add_special_tokens=False)
    assert tokenizer.pads_start
    assert streamed(tokenizer, word) == " world"
    assert streamed(tokenizer, word, strip_space=True) == "world"


@settings(max_examples=500)
@given(pieces=st.lists(letters | st.just(""), min_size=1, max_size=8), stops=st.lists(letters, min_size=1, max_size=3))
def test_stop_strings_cut_where_a_search_of_the_whole_text_would(pieces, stops):
    scanner, seen, shown = StopScanner(stops), "", ""
    for index, piece in enumerate(pieces):
        last = index == len(pieces) - 1
        seen += piece
        shown += scanner.add(piece, last)
        matches = [seen.index(stop) for stop in stops if stop in seen]
        assert scanner.stopped == bool(matches)
        if matches:
            assert shown == seen[: min(matches)]
            return
        doubtful = min(at for at in range(len(seen) + 1) if any(stop.startswith(seen[at:]) for stop in stops))
        assert shown == (seen if last else seen[:doubtful])
