"""Renames a state dict by a key mapping, and loads it only if everything fits."""

import re
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor, nn

from pano_models.weights.reader import State

# Each (pattern, replacement) is applied to each key in turn. None drops the key. Keys that differ
# only in a mark such as "[0]" or "[1]" are joined along their first axis, in that order.
KeyMapping = Sequence[tuple[str, str | Callable[[re.Match[str]], str] | None]]


def _renamed(key: str, mapping: KeyMapping) -> str | None:
    for pattern, replacement in mapping:
        if replacement is not None:
            key = re.sub(pattern, replacement, key)
        elif re.search(pattern, key):
            return None
    return key


def translate(state: State, mapping: KeyMapping) -> State:
    parts: dict[str, dict[str, Tensor]] = {}
    for key, tensor in state.items():
        if (marked := _renamed(key, mapping)) is not None:
            same = parts.setdefault(re.sub(r"\[\d\]", "", marked), {})
            if marked in same:
                raise ValueError(f"{key} repeats another key")
            same[marked] = tensor
    return {key: _joined(key, [same[each] for each in sorted(same)]) for key, same in parts.items()}


def _joined(key: str, parts: list[Tensor]) -> Tensor:
    if len(parts) > 1 and (
        len({part.shape[1:] for part in parts}) > 1 or not all(part.dim() for part in parts)
    ):
        raise ValueError(
            f"the parts of {key} do not fit together: {[list(part.shape) for part in parts]}"
        )
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _sample(faults: Collection[str]) -> str:
    shown = sorted(faults)[:4]
    return ", ".join(shown) + (
        f" and {len(faults) - len(shown)} more" if len(faults) > len(shown) else ""
    )


def _as_linear(shape: torch.Size) -> torch.Size:
    return shape[:2] if shape[2:] == (1, 1) else shape


def check_fit(module: nn.Module, state: State, name: str, optional: str = "(?!)") -> None:
    """Only BatchNorm's counters, and keys that match `optional`, may be absent."""
    own = module.state_dict()
    both = own.keys() & state.keys()
    faults = {
        "missing": [
            key
            for key in own.keys() - both
            if not re.search(f"num_batches_tracked$|{optional}", key)
        ],
        "unexpected": list(state.keys() - both),
        "of the wrong shape": [
            f"{key} ({list(state[key].shape)}, not {list(own[key].shape)})"
            for key in both
            if _as_linear(state[key].shape) != _as_linear(own[key].shape)
        ],
        "not finite": [key for key in both if not state[key].isfinite().all()],
        "negative": [key for key in both if key.endswith("running_var") and (state[key] < 0).any()],
    }
    if found := [f"{kind}: {_sample(keys)}" for kind, keys in faults.items() if keys]:
        raise ValueError(f"its weights do not fit {name}; " + "; ".join(found))


def load_strictly(module: nn.Module, state: State, name: str, optional: str = "(?!)") -> None:
    check_fit(module, state, name, optional)
    own = module.state_dict()
    module.load_state_dict(own | {key: each.reshape(own[key].shape) for key, each in state.items()})
