"""What the OpenAPI document says about the routes that read and write their own JSON."""

from functools import cache
from typing import Any, Literal

from fastapi import FastAPI
from pydantic import BaseModel, Field
from pydantic.json_schema import models_json_schema

from lorakeet.api import requests

SCHEMAS = "#/components/schemas/{model}"
BODIES = (
    requests.Activation,
    requests.GenerateRequest,
    requests.CompletionRequest,
    requests.ChatRequest,
    requests.TokenizeRequest,
    requests.DetokenizeRequest,
)


class Problem(BaseModel):
    message: str
    type: str
    param: str | None


class Error(BaseModel):
    error: Problem


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class Alternative(BaseModel):
    id: int
    text: str
    logprob: float


class Answer(BaseModel):
    text: str = Field(description="The new text only.")
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    adapter: str | None = Field(description="The adapter or blend, with the versions that answered.")
    seed: int
    usage: Usage
    tokens: list[str] | None = Field(None, description="With logprobs: the text that each token adds.")
    logprobs: list[float] | None = Field(None, description="The model's own, before temperature and penalties.")
    top_logprobs: list[list[Alternative]] | None = None
    prompt_logprobs: list[float | None] | None = None


class Tokens(BaseModel):
    tokens: list[int]
    count: int
    max_model_len: int


class Text(BaseModel):
    prompt: str


class Health(BaseModel):
    status: Literal["ok"]
    model: str
    device: str
    dtype: str
    context: int


def takes(body: type[requests.Body], *media_types: str) -> dict[str, Any]:
    """A route's `openapi_extra`: its body, and what it can answer with besides JSON."""
    schema = {"$ref": SCHEMAS.format(model=body.__name__)}
    return {
        "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}},
        "responses": {"200": {"content": {media_type: {} for media_type in media_types}}},
    }


def complete_openapi(app: FastAPI) -> None:
    """Adds the bodies, the one shape of errors and the key. The work is done when the document is first asked for."""
    from_routes = app.openapi

    def openapi() -> dict[str, Any]:
        document = from_routes()
        _, definitions = models_json_schema([(kind, "validation") for kind in (*BODIES, Error)], ref_template=SCHEMAS)
        schemas = document["components"]["schemas"]
        schemas.update(definitions["$defs"])
        for name in ("HTTPValidationError", "ValidationError"):
            schemas.pop(name, None)
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}, {}]
        error = {"application/json": {"schema": {"$ref": SCHEMAS.format(model="Error")}}}
        for path in document["paths"].values():
            for operation in path.values():
                operation["responses"].pop("422", None)
                operation["responses"]["4XX"] = {"description": "The request is refused.", "content": error}
                operation["responses"]["503"] = {"description": "The server is full or stopping.", "content": error}
        return document

    app.openapi = cache(openapi)  # type: ignore[method-assign]
