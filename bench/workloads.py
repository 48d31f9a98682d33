"""What is asked of a server. Each client sends its next request as soon as it has the answer to the last."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

AdapterKind = Literal["a", "ranks", "dora", "labml", "check"]  # an adapter's name is its kind and a number
Route = Literal["/v1/completions", "/v1/chat/completions", "/generate", "/generate/stream"]

SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
OPTIONS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "untruncated": {"temperature": 0.8},
    "top-p": {"temperature": 0.8, "top_p": 0.95},
    "min-p": {"temperature": 0.8, "min_p": 0.05},
    "penalties": SAMPLING | {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    "logit-bias": SAMPLING | {"logit_bias": {str(token): -5 for token in range(1000, 1100)}},
    "stop": SAMPLING | {"stop": ["the end of part 8153", "\n\nQuestion 8153:"]},  # searched for, and never found
    "logprobs": SAMPLING | {"logprobs": 5},
}


@dataclass(frozen=True)
class Workload:
    clients: int
    adapters: int  # with none, the base model answers
    prompt_tokens: int
    new_tokens: int
    rounds: int  # requests from each client
    zipf: bool = False  # each request draws adapter i with weight 1 / (i + 1); otherwise a client keeps to one
    kind: AdapterKind = "a"
    route: Route = "/v1/completions"
    sampling: dict[str, Any] = field(default_factory=SAMPLING.copy)
    prefix_tokens: int = 0  # the same for all requests, and before each one's own prompt
    constrained: int = 0  # so many clients, the first ones, ask for JSON that fits a schema
    twin: str | None = None  # the workload that differs from this one in a single thing
    allowed_cost: float | None = None  # the share of the twin's throughput that this thing may take

    @property
    def adapter_weights(self) -> list[float]:
        return [1 / (index + 1) for index in range(self.adapters)]

    @property
    def counted_clients(self) -> range:
        """Where only some clients have a schema, the figure is that of their neighbours."""
        return range(self.constrained % self.clients, self.clients)

    @property
    def context(self) -> int:
        return self.prefix_tokens + self.prompt_tokens + self.new_tokens

    @property
    def is_plain(self) -> bool:
        """Whether any OpenAI-style server can run it."""
        return self.route == "/v1/completions" and self.kind == "a" and not self.constrained


def _variations(name: str, plain: Workload) -> dict[str, Workload]:
    twin = replace(plain, twin=name)
    variations = {
        "generate": replace(twin, route="/generate"),
        "stream": replace(twin, route="/generate/stream"),
        "chat": replace(twin, route="/v1/chat/completions"),
        **{option: replace(twin, sampling=fields, allowed_cost=0.25) for option, fields in OPTIONS.items()},
        **{kind: replace(twin, kind=kind) for kind in ("ranks", "dora", "labml")},
        "prefix": replace(twin, prefix_tokens=500),
    }
    return {name: plain} | {f"{name}-{ending}": each for ending, each in variations.items()}


def _structured(name: str, plain: Workload) -> dict[str, Workload]:
    twin = replace(plain, twin=f"{name}-none")
    return {
        f"{name}-none": plain,
        f"{name}-all": replace(twin, constrained=plain.clients, allowed_cost=0.3),
        f"{name}-neighbours": replace(twin, constrained=plain.clients // 2, allowed_cost=0.1),
    }


GROUPS: dict[str, dict[str, Workload]] = {
    "gpu": {
        "solo-base": Workload(1, 0, 128, 128, 6),
        "solo": Workload(1, 1, 128, 128, 6),
        "mixed-base": Workload(32, 0, 128, 128, 4),
        "mixed": Workload(32, 32, 128, 128, 4),
        "crowd-base": Workload(256, 0, 128, 128, 4),
        "crowd": Workload(256, 64, 128, 128, 4),
        "prefill": Workload(32, 32, 768, 8, 12),
        "churn": Workload(64, 512, 128, 64, 12, zipf=True),
    },
    "cpu": {
        "cpu-solo-base": Workload(1, 0, 64, 64, 3),
        "cpu-solo": Workload(1, 1, 64, 64, 3),
        "cpu-mixed-base": Workload(16, 0, 64, 64, 1),
        "cpu-mixed": Workload(16, 16, 64, 64, 1),
        "cpu-prefill": Workload(4, 4, 512, 4, 2),
    },
    "gpu-wide": {
        **_variations("batch", Workload(32, 32, 128, 128, 4)),
        **{f"clients-{count}": Workload(count, min(count, 64), 128, 128, 4) for count in (3, 47, 200)},
        "prompt-5": Workload(32, 32, 5, 128, 4),
        "prompt-1900": Workload(32, 32, 1900, 32, 2),
    },
    "cpu-wide": {
        **_variations("cpu-batch", Workload(16, 16, 16, 32, 1)),
        "cpu-clients-3": Workload(3, 3, 16, 32, 1),
        "cpu-clients-47": Workload(47, 16, 8, 12, 1),
        "cpu-clients-200": Workload(200, 16, 5, 8, 1),
        "cpu-prompt-5": Workload(16, 16, 5, 32, 1),
        "cpu-prompt-1900": Workload(2, 2, 1900, 4, 1),
    },
    "gpu-structured": _structured("schema", Workload(32, 32, 128, 128, 4)),
    "cpu-structured": _structured("cpu-schema", Workload(16, 16, 16, 64, 1)),
}
WORKLOADS = {name: workload for group in GROUPS.values() for name, workload in group.items()}
SCALED_GROUPS = ("standard", "wide", "structured")  # each stands for the group of the server's device


def select(names: list[str], scale: Literal["cpu", "gpu"]) -> dict[str, Workload]:
    """The workloads that these names stand for, each after its twin."""
    chosen = {}
    for name in names:
        group = f"{scale}-{name}".removesuffix("-standard") if name in SCALED_GROUPS else name
        for member in GROUPS.get(group, [name]):
            chosen |= {each: WORKLOADS[each] for each in (WORKLOADS[member].twin, member) if each}
    return chosen
