"""From stored files and the base model to the updates that the engine applies."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from lorakeet.adapters.canonical import ResolvedAdapter, Update
from lorakeet.adapters.stored import load, misfits, read_manifest, wrong_base
from lorakeet.checkpoint.weights import Checkpoint
from lorakeet.messages import MAX_RANK, Adapter, AdapterPart
from lorakeet.spec import Module

Tensors = dict[str, np.ndarray]  # one module's, by role
NORM_BLOCK_VALUES = 1 << 22


def resolve(adapter: Adapter, checkpoint: Checkpoint) -> ResolvedAdapter:
    """Raises a LorakeetError if a file is damaged or does not fit. The catalog has checked that a blend may be one."""
    parts = [_resolve_part(part, checkpoint) for part in adapter]
    if len(parts) == 1:
        return parts[0]
    names = dict.fromkeys(name for part in parts for name in part.updates)
    return ResolvedAdapter(
        {name: _summed([part.updates[name] for part in parts if name in part.updates]) for name in names}
    )


def _resolve_part(part: AdapterPart, checkpoint: Checkpoint) -> ResolvedAdapter:
    header, tensors = load(Path(part.path), part.version)
    manifest, spec = read_manifest(header), checkpoint.spec
    for misfit in misfits(manifest, header.entries, spec):
        raise wrong_base(part.version, misfit)
    modules: dict[str, Tensors] = {}
    for key, tensor in tensors.items():
        name, _, role = key.rpartition(".")
        modules.setdefault(name, {})[role] = tensor
    rows = dict(manifest.rows)
    if checkpoint.tied:
        _tie(modules, rows, spec.tokens.name, spec.head.name)
    updates = {
        name: _update(spec.modules[name], roles, manifest.scales.get(name, 1) * part.weight, rows.get(name), checkpoint)
        for name, roles in modules.items()
    }
    return ResolvedAdapter(updates, exact_gelu=manifest.format == "labml" and spec.activation == "gelu_tanh")


def _tie(modules: dict[str, Tensors], rows: dict[str, list[int]], tokens: str, head: str) -> None:
    """What PEFT writes into a shared matrix reaches both of its ends. LoRA and saved modules stay on their own."""
    for end, other in ((tokens, head), (head, tokens)):
        if "base_weight" in modules.get(end, ()):
            modules.setdefault(other, {}).setdefault("base_weight", modules[end]["base_weight"])
    if tokens in rows and head not in rows:
        rows[head] = rows[tokens]
        modules.setdefault(head, {})["rows"] = modules[tokens]["rows"]


def _update(module: Module, roles: Tensors, scale: float, rows: list[int] | None, checkpoint: Checkpoint) -> Update:
    weight = roles.get("weight", roles.get("base_weight"))
    if weight is not None and module.transposed:
        weight = weight.T
    update = Update(roles.get("down"), roles.get("up"), scale, bias=roles.get("bias"), weight=weight)
    if "up_bias" in roles:
        bias = checkpoint.bias(module) if update.bias is None else update.bias
        update = replace(update, bias=scale * _float(roles["up_bias"]) + (0 if bias is None else _float(bias)))
    if rows:
        update = _with_rows(update, module, rows, roles["rows"], _weight(update, module, checkpoint))
    if "magnitude" in roles:
        norms = _row_norms(update, module, _weight(update, module, checkpoint))
        with np.errstate(all="ignore"):  # a row of zeros gives NaN, as in PEFT, and the request fails
            update = replace(update, gain=_float(roles["magnitude"]) / norms)
    return update


def _with_rows(update: Update, module: Module, rows: list[int], values: np.ndarray, table: np.ndarray) -> Update:
    """Replacing n rows is an update of rank n: a one-hot factor picks the rows, and the other holds their changes."""
    places = {row: place for place, row in enumerate(rows)}  # of a repeated row, the last counts
    rows, values = list(places), _float(values[list(places.values())])
    if len(rows) + (0 if update.down is None else len(update.down)) > MAX_RANK:
        table = table.astype(np.float32)
        table[rows] = values
        return replace(update, weight=table)
    picks = np.zeros((len(rows), len(table)), np.float32)
    picks[np.arange(len(rows)), rows] = 1
    changes = values - _float(table[rows])
    factors = Update(picks, changes.T) if module.kind == "embedding" else Update(changes, picks.T)
    total = _summed([update, factors])
    return replace(update, down=total.down, up=total.up, scale=total.scale)


def _row_norms(update: Update, module: Module, weight: np.ndarray) -> np.ndarray:
    """Of W + scale * up @ down, which is formed a block at a time."""
    assert update.down is not None and update.up is not None
    matrix = weight.T if module.kind == "embedding" else weight
    down, step = update.scale * _float(update.down), max(1, NORM_BLOCK_VALUES // module.inputs)
    norms = np.empty(module.outputs, np.float32)
    for start in range(0, module.outputs, step):
        block = slice(start, start + step)
        norms[block] = np.linalg.norm(_float(update.up[block]) @ down + _float(matrix[block]), axis=1)
    return norms


def _summed(updates: Sequence[Update]) -> Update:
    """A sum of low-rank updates is one whose factors are theirs side by side."""
    factors = [(item.down, item.up, item.scale) for item in updates if item.down is not None and item.up is not None]
    return Update(
        down=np.concatenate([_float(down) for down, _, _ in factors]),
        up=np.concatenate([scale * _float(up) for _, up, scale in factors], axis=1),
    )


def _weight(update: Update, module: Module, checkpoint: Checkpoint) -> np.ndarray:
    return checkpoint.weight(module) if update.weight is None else update.weight


def _float(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32, copy=False)
