"""Follows each constrained request through its grammar."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

from lorakeet.errors import InvalidInputError


class Grammar:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def fill_mask(self, mask: memoryview) -> None:
        mask[:] = self._matcher.compute_bitmask()[: len(mask)]

    def consume(self, token: int) -> bool:
        """Whether the text is now complete."""
        self._matcher.consume_token(token)
        self.check()
        return self._matcher.is_stopped()

    def check(self) -> None:
        if self._matcher.is_error():
            raise InvalidInputError(f"The grammar cannot be followed: {self._matcher.get_error().splitlines()[0]}")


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
