"""The one form in which adapters are stored, and in which the engine sees them."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Update:
    """What an adapter does to one module. Arrays may be float32, float16 or bfloat16.

    With W' = (weight or the base's) + scale * up @ down, a linear gives gain * (W' x) + (bias or the base's).
    An embedding is a linear of a one-hot x. A norm has only `weight` and `bias`.
    """

    down: np.ndarray | None = None  # A: [rank, inputs]
    up: np.ndarray | None = None  # B: [outputs, rank]
    scale: float = 1.0
    gain: np.ndarray | None = None  # [outputs]: DoRA's magnitude over the norm of each row of W'
    bias: np.ndarray | None = None  # [outputs]
    weight: np.ndarray | None = None  # shaped as Checkpoint.weight gives it


@dataclass(frozen=True)
class ResolvedAdapter:
    updates: dict[str, Update]  # by module name
    exact_gelu: bool = False  # use erf GELU where the base uses the tanh form
