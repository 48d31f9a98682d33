"""Follows each constrained request through its grammar."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

from lorakeet.errors import InvalidInputError

MAX_MASK_THREADS = 16


class Grammar:
    def __init__(self, matcher: LLMatcher) -> None:
        self.matcher = matcher

    def consume(self, token: int) -> bool:
        """Whether the text is now complete."""
        self.matcher.consume_token(token)
        self.check()
        return self.matcher.is_stopped()

    def check(self) -> None:
        if self.matcher.is_error():
            raise InvalidInputError(f"The grammar cannot be followed: {self.matcher.get_error().splitlines()[0]}")


class MaskMaker:
    """A mask can take half a millisecond, so those of a step are made side by side."""

    def __init__(self, threads: int) -> None:
        self._executor = LLExecutor(min(threads, MAX_MASK_THREADS))

    def fill(self, masks: np.ndarray, rows: list[tuple[Grammar, int]]) -> None:
        """Writes the tokens that each grammar allows next into its row."""
        if rows:
            fill_next_token_bitmask_par(self._executor, [(grammar.matcher, row) for grammar, row in rows], masks)


class GrammarCompiler:
    """Compiles on a thread of its own, so that no running stream waits."""

    def __init__(self, tokenizer_file: Path, vocab_size: int, eos_tokens: tuple[int, ...]) -> None:
        self._thread = ThreadPoolExecutor(1, "grammars")
        # Building this holds the GIL, so it must be over before the first step. If it fails, only grammars do.
        self.tokenizer = self._thread.submit(
            lambda: LLTokenizer(tokenizer_file.read_text(encoding="utf-8"), vocab_size, list(eos_tokens))
        )

    def compile(self, grammar: str) -> Future[Grammar]:
        return self._thread.submit(self._compile, grammar)

    def _compile(self, source: str) -> Grammar:
        grammar = Grammar(LLMatcher(self.tokenizer.result(), source, log_level=0))
        grammar.check()
        return grammar
