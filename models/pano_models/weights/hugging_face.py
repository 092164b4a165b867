"""What a Hugging Face SegFormer keeps in JSON files beside its weights."""

from dataclasses import replace

from pano_models.labels import Classes
from pano_models.networks import mit
from pano_models.networks.segmenter import IMAGENET, Preprocessing
from pano_models.weights.reader import Stored

# Settings that change the results but not the weights' shapes.
_ASSUMED = {
    "num_attention_heads": list(mit.HEADS),
    "strides": [4, 2, 2, 2],
    "hidden_act": "gelu",
}


def check_config(stored: Stored) -> None:
    config = stored.settings("config.json")
    for name, assumed in _ASSUMED.items():
        if config.get(name, assumed) != assumed:
            raise ValueError(
                f"config.json has {name} = {config[name]!r}, but SegFormer has {assumed!r}"
            )


def classes(stored: Stored, outputs: int) -> Classes:
    """One output is an object's logit, and stands for two classes."""
    names = stored.settings("config.json").get("id2label")
    if names is None:
        found = Classes.numbered(max(2, outputs))
    elif set(names) != {str(index) for index in range(outputs)}:
        raise ValueError(f"config.json's id2label does not number the weights' {outputs} classes")
    elif outputs == 1:
        found = Classes.named(["other" if names["0"] == "background" else "background", names["0"]])
    else:
        found = Classes.named([names[str(index)] for index in range(outputs)])
    settings = stored.settings("preprocessor_config.json")
    reduces = settings.get("do_reduce_labels", settings.get("reduce_labels"))  # its older name
    return replace(found, zero_is_void=reduces is True and outputs > 1)


def preprocessing(stored: Stored) -> Preprocessing:
    settings = stored.settings("preprocessor_config.json")
    mean, std = settings.get("image_mean", IMAGENET.mean), settings.get("image_std", IMAGENET.std)
    if not settings.get("do_normalize", True):
        mean, std = (0, 0, 0), (1, 1, 1)
    scale = 255 * (
        settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    )
    return Preprocessing(tuple(each / scale for each in mean), tuple(each / scale for each in std))
