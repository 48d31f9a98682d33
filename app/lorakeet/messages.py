"""What the HTTP process and the engine say to each other."""

from typing import Literal

from msgspec import Struct

MAX_RANK = 256
MAX_ALTERNATIVES = 20


class AdapterPart(Struct, frozen=True):
    version: str  # the hash of the content
    path: str  # a local canonical file, which the sender keeps readable until the request ends
    weight: float = 1.0


# One adapter, or the parts of a blend. Empty is the base model.
Adapter = tuple[AdapterPart, ...]


class Sampling(Struct, frozen=True, omit_defaults=True):
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off; at most the vocabulary's size
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    seed: int = 0  # from 0 to 2^64 - 1
    choice: int = 0  # tells apart the choices of one request, which share a seed


class Generate(Struct, frozen=True, tag=True, omit_defaults=True):
    """One sequence. The sender has checked all of it: ids are in range, and it fits the context."""

    id: int
    prompt: list[int]  # never empty
    max_tokens: int  # 0 only scores the prompt
    sampling: Sampling = Sampling()
    adapter: Adapter = ()
    stop_tokens: tuple[int, ...] = ()
    logprobs: int | None = None  # None for no log-probabilities, else the number of alternatives
    prompt_logprobs: int | None = None  # the same for the prompt's tokens
    grammar: str | None = None  # in llguidance's form


class Cancel(Struct, frozen=True, tag=True):
    id: int


class Warm(Struct, frozen=True, tag=True):
    """Load this adapter ahead of its first request, if there is free room."""

    adapter: Adapter


class Forget(Struct, frozen=True, tag=True):
    """This version was deleted: free what is cached for it once no request uses it."""

    version: str


class Score(Struct, frozen=True, array_like=True):
    """The model's own log-probability of a token, and of the likeliest tokens in its place."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


class Output(Struct, array_like=True, omit_defaults=True, gc=False):
    """What one step gave one request. Its last output has `finish_reason` or `error`; a cancelled one has no last."""

    id: int
    token: int | None = None
    finish_reason: Literal["stop", "length"] | None = None
    score: Score | None = None
    # The next three come with the first output only.
    cached_tokens: int | None = None
    queue_seconds: float | None = None
    prompt_scores: list[Score] | None = None  # one for each prompt token but the first
    error: str | None = None
    server_fault: bool = False  # or else the request's own, such as an adapter that overflows


class Stats(Struct, frozen=True, array_like=True):
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0  # the share of pages that live requests hold
    batch_size: int = 0  # requests in the step that this report ends; 0 if it ends none
    adapters_resident: int = 0
    adapter_bytes: int = 0
    adapter_loads: int = 0  # since the start, as is the next
    preemptions: int = 0


class Report(Struct, frozen=True, tag=True):
    """Sent after every step, and whenever the figures change without one."""

    outputs: list[Output]
    stats: Stats


class Ready(Struct, frozen=True, tag=True):
    device: str
    dtype: str
    context: int
    max_batch: int
    weight_bytes: int
    kv_bytes: int
    kv_tokens: int
    adapter_bytes: int


class Failed(Struct, frozen=True, tag=True):
    message: str


class Start(Struct, frozen=True, tag=True):
    """The first message."""

    settings: str  # EngineSettings as JSON
    model_folder: str
    weight_files: list[str]
    tokenizer_file: str  # a tokenizer.json, for grammars
    eos_tokens: tuple[int, ...]  # what ends a grammar


Command = Generate | Cancel | Warm | Forget
Reply = Ready | Failed | Report
