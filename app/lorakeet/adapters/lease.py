"""A request's hold on the versions that it started with."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from lorakeet.adapters.convert import Converted
from lorakeet.errors import InvalidInputError
from lorakeet.messages import MAX_RANK, Adapter, AdapterPart


@dataclass
class Lease:
    adapter: Adapter = ()
    label: str = ""  # `name@version`, or for a blend `0.7*a@version + 0.3*b@version`
    releases: list[Callable[[], None]] = field(default_factory=list)

    def release(self) -> None:
        while self.releases:
            self.releases.pop()()


def check_weights(weights: Mapping[str, float]) -> None:
    if not 1 <= len(weights) <= MAX_RANK:
        raise InvalidInputError(f"A blend has from 1 to {MAX_RANK} adapters, not {len(weights)}.", "adapter")
    if not all(map(math.isfinite, weights.values())):
        raise InvalidInputError("The weights of a blend must be finite.", "adapter")


def blend(parts: list[tuple[str, Converted, float]]) -> tuple[Adapter, str]:
    """From each part's name, file and weight. Equal blends give equal adapters, which share the engine's caches."""
    files: dict[str, Converted] = {}
    weights: dict[str, float] = {}
    for name, file, weight in parts:
        if not file.summary.blendable:
            raise InvalidInputError(
                f"{name!r} cannot be blended: it is more than low-rank updates (DoRA, biases, saved modules, "
                "trained tokens or labml's model). Use it alone.",
                "adapter",
            )
        files[file.version], weights[file.version] = file, weights.get(file.version, 0) + weight
    if (rank := sum(file.summary.rank for file in files.values())) > MAX_RANK:
        raise InvalidInputError(f"The blend's ranks add up to {rank}, and the limit is {MAX_RANK}.", "adapter")
    label = " + ".join(f"{weight}*{name}@{file.version}" for name, file, weight in parts)
    used = sorted(version for version, weight in weights.items() if weight)
    return tuple(AdapterPart(version, str(files[version].path), weights[version]) for version in used), label
