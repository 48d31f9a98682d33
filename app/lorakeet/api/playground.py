"""Serves the playground and the API reference: static files that load nothing from another host."""

from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

PAGES = {"/": "index.html", "/docs": "docs.html"}
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    # Revalidated on every load, so that a browser never mixes the modules of two releases.
    "Cache-Control": "no-cache",
}


class GuardedFiles(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(HEADERS)
        return response


def mount_playground(app: FastAPI) -> None:
    files = GuardedFiles(directory=Path(__file__).with_name("static"))

    def add_page(path: str, name: str) -> None:
        async def page(request: Request) -> Response:
            return await files.get_response(name, request.scope)

        app.add_route(path, page, include_in_schema=False)

    for path, name in PAGES.items():
        add_page(path, name)
    app.mount("/static", files)
