"""The JSON bodies that the routes take."""

from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from lorakeet.errors import InvalidInputError
from lorakeet.messages import MAX_ALTERNATIVES, MAX_RANK
from lorakeet.text.grammar import Constraint

Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]  # one error, not one for each of a million items
Count = Annotated[int, Field(ge=0, le=2**31)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
TokenKey = Annotated[str, StringConstraints(pattern=r"^-?[0-9]{1,20}$")]
MAX_MAP_ENTRIES = 4096
MAX_MESSAGES = 4096


class Body(BaseModel):
    """Null stands for a field's default. No field that could change the answer is accepted and then ignored."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)

    bookkeeping: ClassVar[tuple[str, ...]] = ()  # accepted with any value
    unimplemented: ClassVar[dict[str, tuple[Any, ...]]] = {}  # accepted when null or one of these values

    @classmethod
    @cache
    def names(cls) -> frozenset[str]:
        return frozenset(field.alias or name for name, field in cls.model_fields.items())

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields = cls.names()
        for name, value in given.items():
            if name in cls.unimplemented:
                if value is not None and value not in cls.unimplemented[name]:
                    raise InvalidInputError(f"{name} is not supported by this server.", name)
            elif name not in fields and name not in cls.bookkeeping:
                raise InvalidInputError(f"Unknown field {name[:100]!r}.", name[:100])
        return {name: value for name, value in given.items() if name in fields and value is not None}

    def only_one_of(self, *names: str) -> str | None:
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) > 1:
            raise InvalidInputError(f"Give only one of {' and '.join(given)}.", given[-1])
        return given[0] if given else None


class Controls(Body):
    """The fields that every generating route shares."""

    temperature: float = Field(1.0, ge=0, le=1e4, description="0 is greedy.")
    top_k: int = Field(0, ge=-1, description="Keep the k likeliest tokens. 0 and -1 keep all.")
    top_p: float = Field(1.0, ge=0, le=1, description="Keep the fewest tokens whose probabilities reach this sum.")
    min_p: float = Field(0.0, ge=0, le=1, description="Drop tokens below this share of the top probability.")
    repetition_penalty: float = Field(1.0, ge=1e-3, le=1e3, description="As in transformers; the prompt counts.")
    presence_penalty: float = Field(0.0, ge=-2, le=2, description="Taken from each token already generated.")
    frequency_penalty: float = Field(0.0, ge=-2, le=2, description="The same, for every time it was generated.")
    logit_bias: dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, description="Added to the logits of these token ids.", max_length=MAX_MAP_ENTRIES
    )
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="Default: a random one.")
    stop: str | Many[str] = Field([], description="The text ends before the first of these.")
    ignore_eos: bool = Field(False, description="Go on past an end-of-text token.")

    @model_validator(mode="before")
    @classmethod
    def _small_maps(cls, given: Any) -> Any:
        # pydantic would check every entry first, and report each one that is wrong.
        for name in ("logit_bias", "adapter", "chat_template_kwargs") if isinstance(given, dict) else ():
            if isinstance(given.get(name), dict) and len(given[name]) > MAX_MAP_ENTRIES:
                raise InvalidInputError(
                    f"{name} has {len(given[name]):,} entries; the limit is {MAX_MAP_ENTRIES:,}.", name
                )
        return given


class GenerateRequest(Controls):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 32}]})

    prompt: str | Many[int] = Field(description="Text, or token ids that are used untouched.")
    adapter: str | Annotated[dict[str, float], Field(min_length=1, max_length=MAX_RANK)] | None = Field(
        None, description="A name, name@version, or a blend of names with their weights. Default: the base model."
    )
    max_tokens: Count | None = Field(None, description="New tokens. Default: 128, or what fits. 0 only scores.")
    max_new_tokens: Count | None = Field(None, description="Another name for max_tokens.")
    max_length: Count | None = Field(None, description="In place of max_tokens: the prompt and new tokens together.")
    logprobs: Alternatives | None = Field(None, description="Give log-probabilities, with this many alternatives.")
    prompt_logprobs: bool = Field(False, description="Give the log-probability of each prompt token.")
    json_schema: dict[str, Any] | None = Field(None, description="The text is JSON that fits this schema.")
    regex: str | None = Field(None, description="The whole text matches this.")
    choices: Annotated[Many[str], Field(min_length=1)] | None = Field(None, description="The text is one of these.")

    def constraint(self) -> Constraint | None:
        kind: Any = self.only_one_of("json_schema", "regex", "choices")
        return Constraint(kind, getattr(self, kind), kind) if kind else None


class StreamOptions(Body):
    bookkeeping = ("include_obfuscation",)

    include_usage: bool = False


class NamedSchema(Body):
    bookkeeping = ("name", "description", "strict")  # every schema is enforced strictly

    schema_: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _schema_fits_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InvalidInputError("response_format has json_schema exactly when that is its type.", "response_format")
        return self


class OpenAIRequest(Controls):
    bookkeeping = (
        *("user", "metadata", "store", "safety_identifier", "service_tier"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )

    model: str = Field(description="The base model's name, or an adapter's: name or name@version.")
    max_tokens: Count | None = None
    n: int = Field(1, ge=1, le=2**31, description="Answers to each prompt.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")

    def constraint(self) -> Constraint | None:
        if self.response_format.type == "text":
            return None
        named = self.response_format.json_schema
        return Constraint("json_schema", named.schema_ if named else {"type": "object"}, "response_format")


class CompletionRequest(OpenAIRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"model": "bard", "prompt": "Once upon a time"}]})

    unimplemented: ClassVar = {"suffix": ("",)}

    prompt: str | Many[int] | Many[str] | Many[Many[int]] = Field(description="Text or token ids, or a list of either.")
    echo: bool = Field(False, description="Begin the answer with the prompt, and score it too.")
    logprobs: Alternatives | None = None
    best_of: Count | None = Field(None, description="Only 1 or the value of n.")


class TextPart(Body):
    bookkeeping = ("prompt_cache_breakpoint",)

    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type", "text") != "text":
            raise InvalidInputError(f"messages can hold only text parts, not {given['type']!r:.100}.", "messages")
        return given


class Message(Body):
    bookkeeping = ("annotations", "parsed")
    unimplemented: ClassVar = {"tool_calls": ([],), "tool_call_id": (), "function_call": (), "audio": (), "refusal": ()}

    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[Many[TextPart], Field(max_length=MAX_MESSAGES)]
    name: str | None = None

    def plain(self) -> dict[str, str]:
        content = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


Messages = Annotated[Many[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class ChatRequest(OpenAIRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"model": "bard", "messages": [{"role": "user", "content": "Hello"}]}]}
    )

    unimplemented: ClassVar = {
        "tools": ([],),
        "tool_choice": ("none", "auto"),  # with no tools, these mean the same
        "parallel_tool_calls": (True, False),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        **dict.fromkeys(("audio", "moderation", "prediction", "reasoning_effort", "web_search_options"), ()),
    }

    messages: Messages
    max_completion_tokens: Count | None = Field(None, description="New tokens. Default: the rest of the context.")
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: dict[str, bool] = Field({}, description="The template's switches, such as enable_thinking.")


class TokenizeRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time"}]})

    bookkeeping = ("model",)  # every adapter has the base model's tokenizer

    prompt: str | None = None
    messages: Messages | None = Field(None, description="In place of prompt: a chat, put through the template.")
    add_special_tokens: bool = Field(True, description="Let the tokenizer add its BOS to a prompt, if it does so.")


class DetokenizeRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"tokens": [7454, 2402]}]})

    bookkeeping = ("model",)

    tokens: Many[int]


class Activation(Body):
    version: str = Field(description="One of the adapter's `versions`.")
