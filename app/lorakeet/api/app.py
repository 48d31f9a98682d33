"""The FastAPI application: its routes, and the one shape of its errors."""

from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from starlette.exceptions import HTTPException

from lorakeet.api.access import Access
from lorakeet.api.adapter_routes import adapter_router
from lorakeet.api.bodies import error_body, error_response, explain, json_response
from lorakeet.api.documentation import Health, complete_openapi
from lorakeet.api.generator import Generator
from lorakeet.api.middleware import Gate
from lorakeet.api.native_routes import native_router
from lorakeet.api.openai_routes import openai_router
from lorakeet.api.playground import mount_playground
from lorakeet.api.watchdog import Watchdog
from lorakeet.errors import InvalidInputError, LorakeetError, NotFoundError, UnavailableError


def build_app(generator: Generator, access: Access, watchdog: Watchdog) -> FastAPI:
    app = FastAPI(
        title="Lorakeet",
        summary="Many LoRA adapters on one base model.",
        version=version("lorakeet"),
        docs_url=None,
        redoc_url=None,
        exception_handlers={HTTPException: _on_routing_error, RequestValidationError: _on_invalid_request},
    )
    app.include_router(native_router(generator))
    app.include_router(openai_router(generator))
    app.include_router(adapter_router(generator.catalog, generator.settings))
    app.include_router(_operations_router(generator, watchdog))
    mount_playground(app)
    complete_openapi(app)
    app.add_middleware(Gate, access=access, metrics=generator.metrics, max_body=generator.settings.max_body)
    return app


def _operations_router(generator: Generator, watchdog: Watchdog) -> APIRouter:
    router = APIRouter(tags=["Operations"])

    @router.get("/health", response_model=Health)
    async def health() -> Response:
        """200 only while the engine can generate."""
        if (trouble := watchdog.trouble()) is not None:
            raise UnavailableError(trouble)
        ready = generator.engine.ready
        engine = {"device": ready.device, "dtype": ready.dtype, "context": ready.context}
        return json_response({"status": "ok", "model": generator.model_name} | engine)

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Prometheus text."""
        return Response(generator.metrics.render(), media_type="text/plain; version=0.0.4; charset=utf-8")

    return router


async def _on_routing_error(request: Request, error: HTTPException) -> Response:
    if isinstance(error.__cause__, LorakeetError):  # raised while FastAPI was reading a body
        return error_response(error.__cause__)
    kind = NotFoundError if error.status_code == 404 else InvalidInputError
    body = error_body(kind(f"{error.detail}: {request.method} {request.scope['path'][:200]}"))
    return json_response(body, error.status_code, error.headers)


async def _on_invalid_request(request: Request, error: RequestValidationError) -> Response:
    # FastAPI starts each location with where the value came from: body, path or query.
    return error_response(explain([each | {"loc": each["loc"][1:]} for each in error.errors()]))
