"""The one path from a request to the engine. All that can be refused is refused here."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from lorakeet.adapters.catalog import Catalog, Lease
from lorakeet.api.generation import Choice, Generation
from lorakeet.api.metrics import Metrics
from lorakeet.api.requests import Controls
from lorakeet.api.turns import Turns
from lorakeet.engine.client import EngineClient
from lorakeet.errors import InvalidInputError, NotFoundError, UnavailableError
from lorakeet.messages import Generate, Sampling
from lorakeet.settings import Settings
from lorakeet.text.chat import ChatTemplate
from lorakeet.text.grammar import Constraint, GrammarCompiler
from lorakeet.text.incremental import Detokenizer
from lorakeet.text.tokenizer import Tokenizer

Result = TypeVar("Result")

SHORT_TEXT = 2000  # characters that take less time to encode than to hand to a thread
COLDEST_TEMPERATURE = 1e-6  # below these two, float32 overflows or rounds to zero
SMALLEST_TOP_P = 1e-9


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, str]]
    switches: dict[str, bool]


Prompt = str | list[int] | Conversation


@dataclass(frozen=True)
class Job:
    """A request, in terms that no route owns."""

    prompts: Sequence[Prompt]
    controls: Controls
    adapter: str | dict[str, float] | None
    max_tokens: int | None
    default_max_tokens: int  # taken if it fits
    adapter_param: str = "adapter"
    max_length: int | None = None
    n: int = 1
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    constraint: Constraint | None = None


@dataclass(eq=False)
class Generator:
    settings: Settings
    engine: EngineClient
    catalog: Catalog
    metrics: Metrics
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    grammars: GrammarCompiler
    vocab_size: int
    bos_tokens: tuple[int, ...]
    eos_tokens: tuple[int, ...]
    _ids: "itertools.count[int]" = field(default_factory=itertools.count)
    _turns: Turns = field(default_factory=Turns)
    _preparing: int = 0  # sequences that have a place in the queue, and are not yet with the engine
    # One thread, so that long prompts cannot take the engine's cores.
    _encoder: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "tokenizer"))

    @property
    def model_name(self) -> str:
        return self.settings.served_name or self.settings.model

    @asynccontextmanager
    async def run(self, job: Job, arrived_at: float) -> AsyncIterator[Generation]:
        """Submits the job. On leaving, whatever of it is still running is cancelled."""
        stops, sampling = self._stop_strings(job.controls), self._sampling(job.controls)
        places = self._take_places(job)
        try:
            prompts = await self._encode_prompts(job.prompts)
            lengths = [self._new_tokens(job, len(prompt)) for prompt in prompts]
            self._check_scoring(job, prompts)
            grammar = await self._grammar(job.constraint) if job.constraint else None
            lease = None if job.adapter is None else await self._lease(job.adapter, job.adapter_param)
        finally:
            self._preparing -= places
        name = job.adapter if isinstance(job.adapter, str) else ""
        generation = Generation(
            self.engine, self.metrics, self._turns, arrived_at, name, lease.label if lease else None
        )
        try:
            for given, prompt, max_tokens in zip(job.prompts, prompts, lengths, strict=True):
                seed = secrets.randbits(48) if job.controls.seed is None else job.controls.seed % 2**64
                # A grammar counts every byte, so its text keeps even the tokenizer's own space.
                strip_space = (
                    self.tokenizer.pads_start and not grammar and (isinstance(given, Conversation) or not given)
                )
                for choice in range(job.n):
                    request = Generate(
                        id=next(self._ids),
                        prompt=prompt,
                        max_tokens=max_tokens,
                        sampling=replace(sampling, seed=seed, choice=choice),
                        adapter=lease.adapter if lease else (),
                        stop_tokens=() if job.controls.ignore_eos and not grammar else self.eos_tokens,
                        logprobs=job.logprobs,
                        prompt_logprobs=job.prompt_logprobs,
                        grammar=grammar,
                    )
                    generation.add(Choice(generation, request, Detokenizer(self.tokenizer.pieces, strip_space), stops))
            yield generation
        finally:
            generation.close()
            if lease:
                lease.release()

    async def tokenize(self, prompt: str | Conversation, add_special_tokens: bool = True) -> list[int]:
        return await self._off_loop_if_long(self._size(prompt), lambda: self._encode(prompt, add_special_tokens))

    def check_ids(self, tokens: Sequence[int], param: str, size: int | None = None) -> None:
        size = size or self.vocab_size
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < size:
                raise InvalidInputError(f"{param} holds the token id {token}; ids run from 0 to {size - 1}.", param)

    def _take_places(self, job: Job) -> int:
        wanted, room = len(job.prompts) * job.n, self.settings.max_waiting + self.engine.ready.max_batch
        if wanted > (limit := min(self.settings.max_choices, room)):
            raise InvalidInputError(
                f"n times the number of prompts is {wanted:,}; the limit is {limit:,} (--max-choices).",
                "n" if job.n > 1 else "prompt",
            )
        if self.engine.open_requests + self._preparing + wanted > room:
            raise UnavailableError(f"The queue is full: it holds {self.settings.max_waiting:,} requests. Try again.")
        self._preparing += wanted
        return wanted

    def _check_scoring(self, job: Job, prompts: list[list[int]]) -> None:
        wanted = 0 if job.prompt_logprobs is None else job.n * sum(map(len, prompts)) * (1 + job.prompt_logprobs)
        if wanted > (limit := self.settings.max_prompt_logprobs):
            raise InvalidInputError(
                f"The answer would hold {wanted:,} log-probabilities of prompt tokens, counting every choice and "
                f"alternative; the limit is {limit:,} (--max-prompt-logprobs).",
                "prompt",
            )

    async def _encode_prompts(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        return await self._off_loop_if_long(sum(map(self._size, prompts)), lambda: [*map(self._prompt_ids, prompts)])

    async def _off_loop_if_long(self, size: int, work: Callable[[], Result]) -> Result:
        return work() if size <= SHORT_TEXT else await asyncio.get_running_loop().run_in_executor(self._encoder, work)

    def _size(self, prompt: Prompt) -> int:
        """Its length before encoding, which is refused if no tokens could be long enough to make it fit."""
        if isinstance(prompt, Conversation):
            size = sum(len(text) for message in prompt.messages for text in message.values())
        else:
            size = len(prompt)
        if not isinstance(prompt, list) and size > self.engine.ready.context * self.tokenizer.longest_piece:
            raise InvalidInputError(
                f"The text has {size:,} characters, too many for the context of {self.engine.ready.context} tokens.",
                _param(prompt),
            )
        return size

    def _encode(self, prompt: str | Conversation, add_special_tokens: bool = True) -> list[int]:
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt, add_special_tokens)
        if self.chat_template is None:
            raise InvalidInputError(
                f"{self.model_name} has no chat template. Send a plain prompt to /v1/completions, "
                "or start the server with --chat-template FILE.",
                "messages",
            )
        return self.chat_template.encode(prompt.messages, prompt.switches)

    def _prompt_ids(self, prompt: Prompt) -> list[int]:
        param, context = _param(prompt), self.engine.ready.context
        tokens = prompt if isinstance(prompt, list) else self._encode(prompt) or list(self.bos_tokens[:1])
        if not tokens:
            why = (
                "give at least one token id" if isinstance(prompt, list) else "the model has no BOS token to start from"
            )
            raise InvalidInputError(f"The prompt is empty: {why}.", param)
        if len(tokens) > context:
            raise InvalidInputError(f"The prompt has {len(tokens)} tokens; the context holds {context}.", param)
        self.check_ids(tokens, param)
        return tokens

    def _new_tokens(self, job: Job, prompt_tokens: int) -> int:
        context = self.engine.ready.context
        if job.max_length is not None:
            if not prompt_tokens <= job.max_length <= context:
                raise InvalidInputError(
                    f"max_length is {job.max_length}; it must be from the prompt's {prompt_tokens} tokens "
                    f"to the context's {context}.",
                    "max_length",
                )
            return job.max_length - prompt_tokens
        if job.max_tokens is None:
            return min(job.default_max_tokens, context - prompt_tokens)
        if prompt_tokens + job.max_tokens > context:
            raise InvalidInputError(
                f"The prompt's {prompt_tokens} tokens and {job.max_tokens} new ones make "
                f"{prompt_tokens + job.max_tokens}; the context holds {context}.",
                "max_tokens",
            )
        return job.max_tokens

    def _stop_strings(self, controls: Controls) -> list[str]:
        stops = [controls.stop] if isinstance(controls.stop, str) else controls.stop
        most, longest = self.settings.max_stop_strings, self.settings.max_stop_length
        if len(stops) > most:
            raise InvalidInputError(f"stop has {len(stops):,} strings; the limit is {most}.", "stop")
        for stop in stops:
            if not 1 <= len(stop) <= longest:
                raise InvalidInputError(f"A stop string has {len(stop):,} characters, not 1 to {longest}.", "stop")
        return stops

    def _sampling(self, controls: Controls) -> Sampling:
        logit_bias = {int(token): bias for token, bias in controls.logit_bias.items()}
        self.check_ids(list(logit_bias), "logit_bias")
        return Sampling(
            temperature=controls.temperature if controls.temperature >= COLDEST_TEMPERATURE else 0.0,
            top_k=controls.top_k if 0 < controls.top_k < self.vocab_size else 0,
            top_p=max(controls.top_p, SMALLEST_TOP_P),
            min_p=controls.min_p,
            repetition_penalty=controls.repetition_penalty,
            presence_penalty=controls.presence_penalty,
            frequency_penalty=controls.frequency_penalty,
            logit_bias=logit_bias,
        )

    async def _lease(self, adapter: str | dict[str, float], param: str) -> Lease:
        try:
            return await self.catalog.lease(adapter)
        except NotFoundError as error:
            hint = f" The base model's name is {self.model_name!r}." if param == "model" else ""
            raise NotFoundError(error.message + hint, param) from None

    async def _grammar(self, constraint: Constraint) -> str:
        if not self.eos_tokens or self.tokenizer.size > self.vocab_size:
            raise InvalidInputError(
                f"{constraint.param} needs a model that has an end-of-text token and all of its tokenizer's ids. "
                f"This one has {self.vocab_size} of {self.tokenizer.size} ids and {len(self.eos_tokens)} such tokens.",
                constraint.param,
            )
        return await self.grammars.compile(constraint)


def _param(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Conversation) else "prompt"
