"""One request from its arrival to its last output."""

import time
from typing import Literal

from lorakeet.engine.grammars import Grammar
from lorakeet.errors import InvalidInputError
from lorakeet.kernels.layout import FAILED
from lorakeet.messages import Generate, Output, Score
from lorakeet.runtime.sampler import Results
from lorakeet.scheduling.sequence import Chunk, Sequence


class Job:
    def __init__(self, request: Generate) -> None:
        self.request = request
        self.sequence = Sequence(request)
        self.grammar: Grammar | None = None
        self._arrived = time.monotonic()
        self._queue_seconds: float | None = None
        self._prompt_scores: list[Score] = []

    def note_admission(self) -> None:
        if self._queue_seconds is None:
            self._queue_seconds = time.monotonic() - self._arrived

    def take(self, chunk: Chunk, results: Results, tokens: list[int], row: int) -> Output | None:
        """Takes the rows of `results` that belong to its chunk, which begin at `row`."""
        request, sequence, last_row = self.request, self.sequence, row + len(chunk.scores)
        if FAILED in tokens[row : last_row + chunk.draws]:
            culprit = "adapter" if request.adapter else "model"
            raise InvalidInputError(f"The {culprit} overflowed on this input: its logits hold NaN or infinity.")
        if chunk.scores:
            self._prompt_scores += (results.score(at, request.prompt_logprobs or 0) for at in range(row, last_row))
        if not chunk.draws:
            return self.scores_only() if request.max_tokens == 0 and chunk.end == sequence.to_score else None
        token = tokens[last_row]
        sequence.tokens.append(token)
        score = None if request.logprobs is None else results.score(last_row, request.logprobs)
        output = Output(request.id, token, self._finish_reason(token), score)
        return self._as_first(output) if len(sequence.tokens) == len(request.prompt) + 1 else output

    def scores_only(self) -> Output:
        return self._as_first(Output(self.request.id, finish_reason="length"))

    def _finish_reason(self, token: int) -> Literal["stop", "length"] | None:
        if (self.grammar and self.grammar.consume(token)) or token in self.request.stop_tokens:
            return "stop"
        return "length" if len(self.sequence.tokens) == self.sequence.max_length else None

    def _as_first(self, output: Output) -> Output:
        output.cached_tokens, output.queue_seconds = self.sequence.cached_tokens or 0, self._queue_seconds or 0.0
        output.prompt_scores = None if self.request.prompt_logprobs is None else self._prompt_scores
        return output
