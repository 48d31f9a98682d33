"""/generate, /generate/stream, /tokenize and /detokenize."""

from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import Raw
from starlette.responses import StreamingResponse

from lorakeet.api.bodies import json_response, read_body
from lorakeet.api.documentation import Answer, Text, Tokens, takes
from lorakeet.api.generation import Choice, Delta, Generation
from lorakeet.api.generator import Conversation, Generator, Job
from lorakeet.api.replies import Format, Reply
from lorakeet.api.requests import DetokenizeRequest, GenerateRequest, TokenizeRequest
from lorakeet.errors import InvalidInputError
from lorakeet.text.incremental import Detokenizer
from lorakeet.text.tokenizer import Tokenizer

DEFAULT_MAX_TOKENS = 128


class NativeFormat(Format):
    def __init__(self, body: GenerateRequest, tokenizer: Tokenizer) -> None:
        self._spell, self._detokenizer = tokenizer.spell, Detokenizer(tokenizer.pieces)
        self._logprobs, self._prompt_logprobs, self._seed = body.logprobs is not None, body.prompt_logprobs, body.seed

    def part(self, generation: Generation, choice: Choice, delta: Delta) -> dict[str, Any]:
        part: dict[str, Any] = {"text": delta.text, "token_ids": delta.tokens}
        if self._logprobs:
            part["tokens"] = [*map(self._detokenizer.add, delta.tokens)]
            part["logprobs"] = [score.logprob for score in delta.scores]
            part["top_logprobs"] = [
                [
                    {"id": token, "text": self._spell(token), "logprob": logprob}
                    for token, logprob in zip(score.top_ids, score.top_logprobs, strict=True)
                ]
                for score in delta.scores
            ]
        if self._prompt_logprobs and delta.first:
            part["prompt_logprobs"] = [None, *(score.logprob for score in choice.prompt_scores)]
        if choice.finish_reason is not None:
            part["finish_reason"] = choice.finish_reason
            part["adapter"] = generation.adapter_label
            part["seed"] = choice.request.sampling.seed if self._seed is None else self._seed
            part["usage"] = generation.usage()
        return part

    def whole(self, generation: Generation, parts: list[Raw]) -> Raw:
        return parts[0]


def native_router(generator: Generator) -> APIRouter:
    router = APIRouter(tags=["Generation"])

    async def reply(request: Request, stream: bool) -> Reply:
        body = await read_body(request, GenerateRequest, generator.settings)
        body.only_one_of("max_tokens", "max_new_tokens", "max_length")
        job = Job(
            prompts=[body.prompt],
            controls=body,
            adapter=body.adapter,
            max_tokens=body.max_new_tokens if body.max_tokens is None else body.max_tokens,
            default_max_tokens=DEFAULT_MAX_TOKENS,
            max_length=body.max_length,
            logprobs=body.logprobs,
            prompt_logprobs=0 if body.prompt_logprobs else None,
            constraint=body.constraint(),
        )
        return Reply(generator, job, NativeFormat(body, generator.tokenizer), stream)

    @router.post("/generate", response_model=Answer, openapi_extra=takes(GenerateRequest))
    async def generate(request: Request) -> Response:
        """Continues a prompt, with the base model or an adapter."""
        return await reply(request, stream=False)

    @router.post(
        "/generate/stream", response_class=StreamingResponse, openapi_extra=takes(GenerateRequest, "text/event-stream")
    )
    async def generate_stream(request: Request) -> Response:
        """The same as events. Each has new `text` and `token_ids`; the last has the other fields too, or `error`."""
        return await reply(request, stream=True)

    @router.post("/tokenize", response_model=Tokens, openapi_extra=takes(TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        """The token ids of a prompt or a chat."""
        body = await read_body(request, TokenizeRequest, generator.settings)
        if body.only_one_of("prompt", "messages") is None:
            raise InvalidInputError("Give prompt or messages.", "prompt")
        prompt = Conversation([message.plain() for message in body.messages], {}) if body.messages else body.prompt
        tokens = await generator.tokenize(prompt or "", body.add_special_tokens)
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": generator.engine.ready.context})

    @router.post("/detokenize", response_model=Text, openapi_extra=takes(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        """The text of token ids."""
        body = await read_body(request, DetokenizeRequest, generator.settings)
        generator.check_ids(body.tokens, "tokens", size=len(generator.tokenizer.pieces))
        return json_response({"prompt": generator.tokenizer.decode(body.tokens)})

    return router
