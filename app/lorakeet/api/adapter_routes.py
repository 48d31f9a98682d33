"""The routes under /adapters. Keys and origins are checked before them."""

from typing import Annotated, Any

from fastapi import APIRouter, Path, Request, Response
from pydantic import BaseModel

from lorakeet.adapters.catalog import Catalog, Description
from lorakeet.adapters.store import NAME
from lorakeet.api.bodies import read_body
from lorakeet.api.documentation import takes
from lorakeet.api.multipart import read_form
from lorakeet.api.requests import Activation
from lorakeet.settings import Settings

# The catalog checks names, and words the refusal.
Name = Annotated[str, Path(examples=["bard"], json_schema_extra={"pattern": f"^{NAME.pattern}$"})]
Selector = Annotated[str, Path(description="A name, or `name@version`.", examples=["bard"])]

UPLOAD_FORM = {
    "type": "object",
    "required": ["files"],
    "additionalProperties": False,
    "properties": {
        "files": {
            "type": "array",
            "items": {"type": "string", "format": "binary"},
            "description": "A PEFT folder's files, one .zip or .tar.gz of such a folder, or one labml checkpoint.",
        },
        "alpha": {
            "type": "number",
            "description": "For a labml checkpoint that was trained with an alpha other than r.",
        },
    },
}
UPLOAD_BODY = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": UPLOAD_FORM}}}}
REFUSALS = {
    400: "The input is not valid, or the adapter cannot be served exactly. The message gives the remedy.",
    404: "There is no such adapter or version.",
    409: "The adapter is preloaded, or the version is current, damaged or made for another base model.",
    413: "The upload is over the limit, packed or unpacked.",
    503: "The store is full or cannot be reached.",
}


class AdapterList(BaseModel):
    adapters: list[Description]


def adapter_router(catalog: Catalog, settings: Settings) -> APIRouter:
    router = APIRouter(prefix="/adapters", tags=["Adapters"])

    @router.get("", responses=_refusals(503))
    async def list_adapters() -> AdapterList:
        """Every adapter, by name, with its current version."""
        return AdapterList(adapters=await catalog.list())

    @router.post("/{name}", status_code=201, openapi_extra=UPLOAD_BODY, responses=_refusals(400, 409, 413, 503))
    async def upload_adapter(name: Name, request: Request) -> Description:
        """Answers once the adapter is durable and usable. A name that exists gains a version, which becomes current."""
        catalog.check_writable(name)
        async with catalog.workspace() as folder:
            form = await read_form(request, folder, settings.max_upload)
            return await catalog.add(name, form.files, form.alpha)

    @router.get("/{name}", responses=_refusals(404, 503))
    async def describe_adapter(name: Selector) -> Description:
        """The current version, or the one named."""
        return await catalog.describe(name)

    @router.post("/{name}/activate", openapi_extra=takes(Activation), responses=_refusals(400, 404, 409, 503))
    async def activate_version(name: Name, request: Request) -> Description:
        """Makes an older version current. Running requests keep the version that they started with."""
        activation = await read_body(request, Activation, settings)
        return await catalog.activate(name, activation.version)

    @router.delete("/{name}", status_code=204, response_class=Response, responses=_refusals(404, 409, 503))
    async def delete_adapter(name: Selector) -> None:
        """Deletes every version of a name, or with `name@version` one that is not current. Running requests finish."""
        await catalog.delete(name)

    return router


def _refusals(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"description": REFUSALS[status]} for status in statuses}
