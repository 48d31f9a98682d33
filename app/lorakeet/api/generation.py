"""A request while the engine works on it. Every route reads its answer from here.

`Choice.on_output` runs once a token, straight from the engine's socket. It only appends, and wakes the request's task,
which takes all that has gathered by the time it runs.
"""

import asyncio
from dataclasses import dataclass, field
from time import monotonic

from msgspec.structs import replace

from lorakeet.api.metrics import Metrics
from lorakeet.api.turns import Turns
from lorakeet.engine.client import EngineClient
from lorakeet.errors import InvalidInputError, LorakeetError, UnavailableError
from lorakeet.messages import Generate, Output, Score
from lorakeet.text.incremental import Detokenizer, StopScanner


@dataclass(slots=True)
class Delta:
    """What a choice has gained since it was last asked."""

    text: str
    tokens: list[int]
    scores: list[Score]
    first: bool


class Choice:
    """One sequence: one of the `n` answers to one of the prompts."""

    def __init__(self, generation: "Generation", request: Generate, detokenizer: Detokenizer, stops: list[str]) -> None:
        self.index = len(generation.choices)
        self.request = request
        self.finish_reason: str | None = None
        self.completion_tokens = self.cached_tokens = 0
        self.prompt_scores: list[Score] = []
        self.followers: list[Choice] = []  # choices that wait for this one to score their prompt, and then share it
        self._generation, self._metrics = generation, generation.metrics
        self._detokenizer = detokenizer
        self._scanner = StopScanner(stops) if stops else None
        self._delta = Delta("", [], [], first=True)
        self._announced = self._open = False
        self._heard_at = 0.0

    def submit(self, request: Generate) -> None:
        self._generation.engine.submit(request, self)
        self._open = True
        self._metrics.count_open(self._generation.adapter_name, started=False, change=1)

    def take(self) -> Delta:
        delta, self._delta, self._announced = self._delta, Delta("", [], [], False), False
        return delta

    def on_output(self, output: Output) -> None:
        if output.error is not None:
            self.on_failure((UnavailableError if output.server_fault else InvalidInputError)(output.error))
            return
        now, token, reason, delta = monotonic(), output.token, output.finish_reason, self._delta
        if self._heard_at:
            self._metrics.between_tokens.observe(now - self._heard_at)
        else:
            self._begin(output, now)
        self._heard_at = now
        text = ""
        if token is not None:
            self.completion_tokens += 1
            self._metrics.generated_tokens += 1
            delta.tokens.append(token)
            if output.score is not None:
                delta.scores.append(output.score)
            if reason is None or token not in self.request.stop_tokens:
                text = self._detokenizer.add(token)
        if reason is not None:
            text += self._detokenizer.flush()
        if self._scanner is not None:
            text = self._scanner.add(text, last=reason is not None)
            reason = "stop" if self._scanner.stopped else reason
        delta.text += text
        if reason is not None:
            self.finish_reason = reason
            self._generation.unfinished -= 1
            self._generation.wake()
            self.close()
        if not self._announced:
            self._announced = True
            self._generation.news.append(self)
            if delta.first:
                self._generation.wake()
            else:
                self._generation.turns.join(self._generation.wake_for_news)

    def on_failure(self, error: LorakeetError) -> None:
        self._generation.fail(error)

    def close(self) -> None:
        if self._open:
            self._open = False
            self._generation.engine.cancel(self.request.id)
            self._metrics.count_open(self._generation.adapter_name, started=bool(self._heard_at), change=-1)

    def _begin(self, output: Output, now: float) -> None:
        self.cached_tokens = output.cached_tokens or 0
        self.prompt_scores = output.prompt_scores or self.prompt_scores
        for follower in self.followers:
            follower.prompt_scores = self.prompt_scores
            follower.submit(replace(follower.request, prompt_logprobs=None))
        self._metrics.prompt_tokens += len(self.request.prompt)
        self._metrics.cached_tokens += self.cached_tokens
        self._metrics.first_token.observe(now - self._generation.arrived_at)
        self._metrics.queue_wait.observe(output.queue_seconds or 0.0)
        self._metrics.count_open(self._generation.adapter_name, started=False, change=-1)
        self._metrics.count_open(self._generation.adapter_name, started=True, change=1)


@dataclass(eq=False)
class Generation:
    engine: EngineClient
    metrics: Metrics
    turns: Turns
    arrived_at: float
    adapter_name: str  # as the request gave it; empty for the base or a blend
    adapter_label: str | None  # with the versions that it got
    choices: list[Choice] = field(default_factory=list)
    news: list[Choice] = field(default_factory=list)  # the choices that have something to take
    unfinished: int = 0
    error: LorakeetError | None = None
    closed: bool = False
    _waiter: asyncio.Future[None] | None = None
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    def add(self, choice: Choice) -> None:
        self.choices.append(choice)
        self.unfinished += 1
        if (place := choice.request.sampling.choice) and choice.request.prompt_logprobs is not None:
            self.choices[-1 - place].followers.append(choice)
        else:
            choice.submit(choice.request)

    def woken(self) -> asyncio.Future[None]:
        self._waiter = self._loop.create_future()
        return self._waiter

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def wake_for_news(self) -> None:
        if self.news:  # or it was sent while the stream stood in line
            self.wake()

    def fail(self, error: LorakeetError) -> None:
        self.error = self.error or error
        self.close()

    def close(self) -> None:
        """Frees all that the engine still holds for the request."""
        self.closed = True
        for choice in self.choices:
            choice.close()
        self.wake()

    @property
    def outcome(self) -> str:
        if self.error is not None:
            return "error"
        if self.unfinished:
            return "cancelled"
        return "length" if any(choice.finish_reason == "length" for choice in self.choices) else "stop"

    def usage(self) -> dict[str, int]:
        firsts = [choice for choice in self.choices if choice.request.sampling.choice == 0]
        return {
            "prompt_tokens": sum(len(choice.request.prompt) for choice in firsts),
            "completion_tokens": sum(choice.completion_tokens for choice in self.choices),
            "cached_tokens": sum(choice.cached_tokens for choice in firsts),
        }
