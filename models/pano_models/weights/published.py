"""Recognises a published checkpoint by its keys, and works out which network it holds."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from pano_models import catalogue, labels
from pano_models.labels import Classes
from pano_models.networks import mit, resnet
from pano_models.networks.segmenter import Segmenter
from pano_models.weights import hugging_face, key_mappings
from pano_models.weights.reader import State, Stored
from pano_models.weights.translation import load_strictly, translate

# A family, a key that only this layout of it has, and the layout's mapping.
_LAYOUTS = (
    ("trans4pass", r"(dede|decode)_head\.head1\.sdp\.", key_mappings.TRANS4PASS),
    ("segformer", r"decode_head\.linear_(c|projections)\.0\.", key_mappings.SEGFORMER),
    ("segformer", r"decode_head\.linear_c1\.", key_mappings.NVLABS_SEGFORMER),
    ("danet", r"head\.pam\.", key_mappings.DANET),
    ("fanet", r"fam_32\.", key_mappings.FANET),
    ("erfnet", r"encoder\.initial_block\.", key_mappings.ERFNET),
    ("enet", r"downsample1_0\.", key_mappings.ENET),
)
_CITYSCAPES = tuple(labels.CITYSCAPES)
# What a family's published checkpoints mean by their number of outputs: names, and any void output.
# Trans4PASS's two sets of 13 classes, one indoor and one outdoor, cannot be told apart.
_PUBLISHED_CLASSES: dict[tuple[str, int], tuple[Sequence[str], int | None]] = {
    **{(family, 20): (_CITYSCAPES, 19) for family in ("danet", "fanet", "erfnet")},
    ("enet", 20): (_CITYSCAPES, 0),
    ("enet", 12): (labels.CAMVID, 11),
    ("trans4pass", 22): (labels.SYNPASS, None),
    ("trans4pass", 8): (labels.INDOOR, None),
}


def _recognised(state: State) -> tuple[str, State]:
    """The family, and its tensors under our names. A wrapper, as in Lightning, adds a prefix."""
    for family, mark, mapping in _LAYOUTS:
        prefixes = {found[1] for key in state if (found := re.match(rf"(|.*\.){mark}", key))}
        if len(prefixes) > 1:
            raise ValueError(
                f"it holds several networks, under {' and '.join(map(repr, sorted(prefixes)))}; "
                "save the state dict of one"
            )
        for prefix in prefixes:
            own = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
            return family, translate(own, mapping)
    raise ValueError(
        f"its keys, such as {list(state)[:2]}, are none of "
        f"{', '.join(dict.fromkeys(family for family, *_ in _LAYOUTS))}. "
        "An encoder alone goes to create_model(name, pretrained_encoder=...), "
        "and a state dict of ours to load_state_dict"
    )


def _size_of(state: State, key: str, axis: int = 0) -> int:
    if key not in state or state[key].dim() <= axis:
        raise ValueError(f"it lacks {key}")
    return state[key].shape[axis]


def _block_counts(state: State, pattern: str) -> tuple[int, ...]:
    """How many blocks each stage has, where `pattern` captures a key's stage and block."""
    blocks = {match.groups() for key in state if (match := re.match(pattern, key))}
    stages = [stage for stage, _ in blocks]
    return tuple(stages.count(stage) for stage in sorted(set(stages)))


def _variant(family: str, state: State) -> tuple[str, dict[str, Any]]:
    aux = {"aux": any(key.startswith("aux_classifier") for key in state)}
    if family in ("trans4pass", "segformer"):
        widths = tuple(_size_of(state, f"encoder.stage{i}.norm.weight") for i in (1, 2, 3, 4))
        size = mit.Size(widths, _block_counts(state, r"encoder\.stage(\d)\.blocks\.(\d+)"))
        names = {each: name for name, each in mit.SIZES.items()}
        if family == "trans4pass":
            plus = "plus_" if any(".token_mixer." in key for key in state) else ""
            names = {mit.SIZES["b1"]: f"{plus}tiny", mit.SIZES["b2"]: f"{plus}small"}
        if size not in names:
            raise ValueError(
                f"no {family} has an encoder of widths {size.widths} and depths {size.depths}"
            )
        return f"{family}_{names[size]}", {}
    if family in ("danet", "fanet"):
        blocks = _block_counts(state, r"encoder\.stages\.(\d)\.(\d+)")
        for depth in (50, 101) if family == "danet" else (34, 18):
            if resnet.BLOCKS[depth] == blocks:
                return family, {"depth": depth, **aux}
        raise ValueError(f"no {family} has a ResNet with {blocks} blocks")
    return family, aux if family == "erfnet" else {}


def _classes(family: str, outputs: int) -> Classes:
    if outputs == len(_CITYSCAPES):
        return Classes.named(_CITYSCAPES)
    published = _PUBLISHED_CLASSES.get((family, outputs))
    return Classes.named(*published) if published else Classes.numbered(max(2, outputs))


def _with_background(name: str, options: dict[str, Any], state: State) -> State:
    """Puts a logit of 0 before a lone one, which so wins wherever it is positive."""
    state = dict(state)
    for key, axis in catalogue.class_axes(name, options).items():
        if key in state and state[key].dim() > axis:
            state[key] = torch.cat([torch.zeros_like(state[key]), state[key]], axis)
    return state


def load(stored: Stored, options: dict[str, Any]) -> Segmenter:
    family, state = _recognised(stored.state)
    name, inferred = _variant(family, state)
    last_layer = "classifier.1.weight" if family == "fanet" else "classifier.weight"
    outputs = _size_of(state, last_layer, 1 if family in ("erfnet", "enet") else 0)
    if outputs == 1:
        state = _with_background(name, inferred | options, state)
    model = catalogue.build(name, max(2, outputs), inferred | options)
    if family == "fanet" and not inferred["aux"]:  # Only the auxiliary head reads this layer.
        state = translate(state, [(r"^smooth16\.", None)])
    load_strictly(model, state, name)
    if family == "segformer":
        hugging_face.check_config(stored)
        model.classes = hugging_face.classes(stored, outputs)
        model.preprocessing = hugging_face.preprocessing(stored)
    else:
        model.classes = _classes(family, outputs)
    return model
