"""Text to token ids, and each id to the bytes that it stands for."""

import hashlib
import re
from collections.abc import Callable, Sequence

import tiktoken
import tokenizers
from tiktoken_ext.openai_public import r50k_pat_str

from lorakeet.errors import InvalidInputError
from lorakeet.families import Config
from lorakeet.text.files import END_OF_TEXT, TokenizerFiles

GPT2_END_OF_TEXT = 50256
GPT2_VOCABULARY_SHA256 = "c5b6d0dd3a8e7a88e5ccd1053ee40e63047a280d04bc29e2f9340d847f013b90"

# Byte-level vocabularies write each byte as a printable character: itself, or one from U+0100 on.
_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_BYTE_OF_CHARACTER = {0x100 + index: byte for index, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    """Encodes as transformers does by default. Encoding releases the GIL, so long texts can go to a thread."""

    pieces: list[bytes]  # by id; empty for an id that the model has and the tokenizer lacks
    pads_start = False  # SentencePiece and WordPiece put a space before the first word, which decoding takes off
    _encode: Callable[[str, bool], list[int]]

    def __init__(self, files: TokenizerFiles, vocab_size: int) -> None:
        if _is_gpt2(files.description):
            self._use_tiktoken(files.description["model"]["vocab"])
        else:
            self._use_tokenizers(files.load())
        self.size = len(self.pieces)
        self.pieces += [b""] * (vocab_size - self.size)
        self.longest_piece = max(map(len, self.pieces))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            return self._encode(text, add_special_tokens)
        except ValueError as error:  # tiktoken's pattern gives up on a million spaces
            raise InvalidInputError(f"The text cannot be tokenized: {error}", "prompt") from error

    def decode(self, tokens: Sequence[int]) -> str:
        text = b"".join([self.pieces[token] for token in tokens]).decode(errors="replace")
        return text.removeprefix(" ") if self.pads_start else text

    def spell(self, token: int) -> str:
        """One token's text. Part of a character is written out as bytes, as OpenAI does."""
        try:
            return self.pieces[token].decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.pieces[token])

    def _use_tiktoken(self, vocabulary: dict[str, int]) -> None:
        self.pieces = [_byte_level(text) for text in sorted(vocabulary, key=vocabulary.__getitem__)]
        ranks = {piece: token for token, piece in enumerate(self.pieces[:GPT2_END_OF_TEXT])}
        encoding = tiktoken.Encoding(
            "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={END_OF_TEXT: GPT2_END_OF_TEXT}
        )
        self._encode = lambda text, _: encoding.encode(text, allowed_special="all")

    def _use_tokenizers(self, backend: tokenizers.Tokenizer) -> None:
        vocabulary = {token: text for text, token in backend.get_vocab().items()}
        if "ByteLevel" in repr(backend.decoder):
            pieces = {token: _byte_level(text) for token, text in vocabulary.items()}
            pieces |= {token: added.content.encode() for token, added in backend.get_added_tokens_decoder().items()}
        else:
            pieces = _pieces_in_context(backend, vocabulary)
            spaced = min((token for token, piece in pieces.items() if re.match(rb" \w", piece)), default=None)
            self.pads_start = spaced is not None and not backend.decode([spaced]).startswith(" ")
        self.pieces = [pieces.get(token, b"") for token in range(max(pieces) + 1)]
        self._encode = lambda text, special: backend.encode_batch_fast([text], add_special_tokens=special)[0].ids


def _is_gpt2(description: Config) -> bool:
    """Only GPT-2's own vocabulary, used in GPT-2's own way, is known to give the same ids in tiktoken."""
    splitter, finisher = description.get("pre_tokenizer") or {}, description.get("post_processor") or {}
    vocabulary = description["model"]["vocab"]
    return (
        len(vocabulary) == GPT2_END_OF_TEXT + 1
        and isinstance(vocabulary, dict)
        and not description.get("normalizer")
        and splitter.get("type") == "ByteLevel"
        and splitter.get("use_regex", True)
        and not splitter["add_prefix_space"]
        and finisher.get("type") != "Sequence"
        and not finisher.get("special_tokens")
        and [(t["content"], t["lstrip"], t["rstrip"]) for t in description["added_tokens"]]
        == [(END_OF_TEXT, False, False)]
        and hashlib.sha256(" ".join(sorted(vocabulary, key=vocabulary.__getitem__)).encode()).hexdigest()
        == GPT2_VOCABULARY_SHA256
    )


def _byte_level(text: str) -> bytes:
    try:
        return text.translate(_BYTE_OF_CHARACTER).encode("latin-1")
    except UnicodeEncodeError:  # a token written in plain text
        return text.encode()


def _pieces_in_context(backend: tokenizers.Tokenizer, vocabulary: dict[int, str]) -> dict[int, bytes]:
    """What each token adds after a word. Decoded alone, it would lose its leading space."""
    word = min(token for token, text in vocabulary.items() if text[-1:].isalpha())
    start = len(backend.decode([word]))
    texts = backend.decode_batch([[word, token] for token in vocabulary], skip_special_tokens=False)
    return {
        token: bytes.fromhex(byte[1]) if (byte := _FALLBACK_BYTE.fullmatch(name)) else text[start:].encode()
        for (token, name), text in zip(vocabulary.items(), texts, strict=True)
    }
