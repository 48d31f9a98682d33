"""What the API tells of an adapter."""

from datetime import UTC, datetime

from pydantic import BaseModel, Field

from lorakeet.adapters.stored import Summary


class Description(BaseModel):
    name: str
    version: str = Field(description="A hash of all that affects the output. Without `@version`, the current one.")
    versions: list[str] = Field(description="Every stored version, oldest first.")
    rank: int = Field(description="The largest rank of any module.")
    targets: list[str] = Field(description="The last part of the name of each module that the adapter changes.")
    format: str = Field(description="What was uploaded: `peft` or `labml`.")
    size_bytes: int = Field(description="The size of this version as it is stored.")
    created_at: datetime = Field(description="When this version was uploaded.")
    preloaded: bool = Field(default=False, description="Served from the preload folder, and so read-only.")
    error: str | None = Field(default=None, description="Set if the stored file cannot be read.")


def describe(
    name: str, version: str, versions: list[str], summary: Summary | str, size: int, seconds: float
) -> Description:
    """`summary` is a message if the file is damaged."""
    known = Summary("unknown", 0, [], blendable=False) if isinstance(summary, str) else summary
    return Description(
        name=name,
        version=version,
        versions=versions,
        rank=known.rank,
        targets=known.targets,
        format=known.format,
        size_bytes=size,
        created_at=datetime.fromtimestamp(seconds, UTC),
        error=summary if isinstance(summary, str) else None,
    )
