"""One request as the scheduler sees it, and the share of a step that it gets."""

import hashlib
from array import array
from typing import NamedTuple

from lorakeet.messages import Adapter, Generate

# What an adapter is, whatever its name or path: each part's version and weight. Empty is the base model.
AdapterKey = tuple[tuple[str, float], ...]


def adapter_key(adapter: Adapter) -> AdapterKey:
    return tuple((part.version, part.weight) for part in adapter)


class Sequence:
    """Its counters move when a step is planned, and so may be one step ahead of `tokens`."""

    def __init__(self, request: Generate) -> None:
        self.request = request
        self.adapter = adapter_key(request.adapter)
        self.tokens = list(request.prompt)  # and each drawn token, once its step is collected
        self.length = len(request.prompt)  # counts a token that is drawn but not yet collected
        self.max_length = self.length + request.max_tokens
        self.scored = 0  # prompt positions whose next token has been scored
        self.to_score = 0 if request.prompt_logprobs is None else self.length - 1
        self.cached_tokens: int | None = None  # what the prefix cache gave at the first admission
        # The rest holds only while it runs.
        self.seat = 0  # its place in the sampler's state
        self.slot = 0  # its adapter's place in the pool
        self.pages = array("i")
        self.computed = 0  # positions that are in the KV cache
        self.published = 0  # pages that were offered to the prefix cache
        self._digests = [hashlib.sha256(repr(self.adapter).encode()).digest()]

    @property
    def goal(self) -> int:
        """The positions to compute before it must wait for a draw. The last token of all needs no computing."""
        if self.length < self.max_length:
            return self.length
        return self.to_score if self.scored < self.to_score else 0

    def digest(self, page: int, page_size: int) -> bytes:
        """Stands for the adapter and every token up to the end of that page."""
        for start in range((len(self._digests) - 1) * page_size, (page + 1) * page_size, page_size):
            tokens = array("i", self.tokens[start : start + page_size])
            self._digests.append(hashlib.sha256(self._digests[-1] + tokens).digest())
        return self._digests[page + 1]


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int  # positions from start up to end are computed
    scores: range  # those among them whose next prompt token is scored
    draws: bool  # whether the last draws a token


class StepPlan(NamedTuple):
    chunks: list[Chunk]  # those of one adapter are neighbours
    admitted: list[Sequence]  # those that took a seat for this step
