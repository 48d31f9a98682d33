"""/v1: OpenAI's routes, translated. `model` names the base model or an adapter."""

import time
from collections.abc import Sequence
from typing import Any, cast

from fastapi import APIRouter, Request, Response

from lorakeet.api.bodies import json_response, read_body
from lorakeet.api.documentation import takes
from lorakeet.api.generator import Conversation, Generator, Job
from lorakeet.api.openai_formats import ChatFormat, CompletionFormat
from lorakeet.api.replies import Reply
from lorakeet.api.requests import ChatRequest, CompletionRequest, OpenAIRequest
from lorakeet.errors import InvalidInputError, NotFoundError

DEFAULT_COMPLETION_TOKENS = 16


def openai_router(generator: Generator) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI-compatible"])
    started_at = int(time.time())

    def adapter_of(body: OpenAIRequest) -> str | None:
        return None if body.model == generator.model_name else body.model

    async def model_cards() -> list[dict[str, Any]]:
        base, context = generator.model_name, generator.engine.ready.context
        adapters = [each for each in await generator.catalog.list() if each.error is None and each.name != base]
        cards = [{"id": base, "parent": None, "created": started_at}]
        cards += [{"id": each.name, "parent": base, "created": int(each.created_at.timestamp())} for each in adapters]
        return [card | {"object": "model", "owned_by": "lorakeet", "max_model_len": context} for card in cards]

    @router.post("/completions", openapi_extra=takes(CompletionRequest, "text/event-stream"))
    async def create_completion(request: Request) -> Response:
        """Continues one prompt or several."""
        body = await read_body(request, CompletionRequest, generator.settings)
        if body.best_of not in (None, 1, body.n):
            raise InvalidInputError("best_of is not supported, except as 1 or the value of n.", "best_of")
        several = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
        prompts = cast(Sequence[str | list[int]], body.prompt if several else [body.prompt])
        job = Job(
            prompts=prompts,
            controls=body,
            adapter=adapter_of(body),
            adapter_param="model",
            max_tokens=body.max_tokens,
            default_max_tokens=DEFAULT_COMPLETION_TOKENS,
            n=body.n,
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
            constraint=body.constraint(),
        )
        return Reply(generator, job, CompletionFormat(body, prompts, generator.tokenizer), body.stream)

    @router.post("/chat/completions", openapi_extra=takes(ChatRequest, "text/event-stream"))
    async def create_chat_completion(request: Request) -> Response:
        """Answers a chat, through the model's chat template."""
        body = await read_body(request, ChatRequest, generator.settings)
        if body.max_tokens != body.max_completion_tokens:
            body.only_one_of("max_completion_tokens", "max_tokens")
        if body.top_logprobs and not body.logprobs:
            raise InvalidInputError("top_logprobs needs logprobs to be true.", "top_logprobs")
        job = Job(
            prompts=[Conversation([message.plain() for message in body.messages], body.chat_template_kwargs)],
            controls=body,
            adapter=adapter_of(body),
            adapter_param="model",
            max_tokens=body.max_completion_tokens if body.max_tokens is None else body.max_tokens,
            default_max_tokens=generator.engine.ready.context,
            n=body.n,
            logprobs=body.top_logprobs if body.logprobs else None,
            constraint=body.constraint(),
        )
        return Reply(generator, job, ChatFormat(body, generator.tokenizer), body.stream)

    @router.get("/models")
    async def list_models() -> Response:
        """The base model, and each adapter with the base as its `parent`."""
        return json_response({"object": "list", "data": await model_cards()})

    @router.get("/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        """One entry of that list."""
        for card in await model_cards():
            if card["id"] == name:
                return json_response(card)
        raise NotFoundError(f"There is no model or adapter named {name[:200]!r}.", "model")

    return router
