"""Recognises a published checkpoint by its keys, and works out which network it holds."""

import re
from typing import Any

from pano_models import catalogue, labels
from pano_models.labels import Classes
from pano_models.networks import mit, resnet
from pano_models.networks.segmenter import Segmenter
from pano_models.weights import hugging_face, key_tables
from pano_models.weights.reading import State, Stored
from pano_models.weights.translation import load_strictly, translate

# A key that only this family has, and its table.
_FAMILIES = {
    "trans4pass": (r"(dede|decode)_head\.head1\.sdp\.", key_tables.TRANS4PASS),
    "segformer": (r"decode_head\.linear_c\.0\.", key_tables.SEGFORMER),
    "danet": (r"head\.pam\.", key_tables.DANET),
    "fanet": (r"fam_32\.", key_tables.FANET),
    "erfnet": (r"encoder\.initial_block\.", key_tables.ERFNET),
    "enet": (r"downsample1_0\.", key_tables.ENET),
}
# Trans4PASS's two sets of 13 classes, one indoor and one outdoor, cannot be told apart.
_TRANS4PASS_CLASSES = {len(names): names for names in (labels.SYNPASS, labels.INDOOR)}
_VOID_OUTPUT = {"danet": 19, "fanet": 19, "erfnet": 19, "enet": 0}


def _family(state: State) -> str:
    for family, (mark, _) in _FAMILIES.items():
        if any(re.match(mark, key) for key in state):
            return family
    raise ValueError(
        f"its keys, such as {list(state)[:2]}, are none of {', '.join(_FAMILIES)}. "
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
    if outputs == len(labels.CITYSCAPES):
        return Classes.named(list(labels.CITYSCAPES))
    if outputs == len(labels.CITYSCAPES) + 1 and family in _VOID_OUTPUT:
        return Classes.named(list(labels.CITYSCAPES), _VOID_OUTPUT[family])
    if family == "trans4pass" and outputs in _TRANS4PASS_CLASSES:
        return Classes.named(_TRANS4PASS_CLASSES[outputs])
    return Classes.numbered(outputs)


def load(stored: Stored, options: dict[str, Any]) -> Segmenter:
    family = _family(stored.state)
    state = translate(stored.state, _FAMILIES[family][1])
    name, inferred = _variant(family, state)
    last_layer = "classifier.1.weight" if family == "fanet" else "classifier.weight"
    outputs = _size_of(state, last_layer, 1 if family in ("erfnet", "enet") else 0)
    model = catalogue.build(name, outputs, inferred | options)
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
