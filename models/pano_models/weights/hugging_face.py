"""What a Hugging Face SegFormer keeps in JSON files beside its weights."""

from pano_models.labels import Classes
from pano_models.networks import mit
from pano_models.networks.segmenter import IMAGENET, Preprocessing
from pano_models.weights.reading import Stored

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


def classes(stored: Stored, count: int) -> Classes:
    names = stored.settings("config.json").get("id2label")
    if names is None:
        return Classes.numbered(count)
    if set(names) != {str(index) for index in range(count)}:
        raise ValueError(f"config.json's id2label does not number the weights' {count} classes")
    return Classes.named([names[str(index)] for index in range(count)])


def preprocessing(stored: Stored) -> Preprocessing:
    settings = stored.settings("preprocessor_config.json")
    mean, std = settings.get("image_mean", IMAGENET.mean), settings.get("image_std", IMAGENET.std)
    if not settings.get("do_normalize", True):
        mean, std = (0, 0, 0), (1, 1, 1)
    scale = 255 * (
        settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    )
    return Preprocessing(tuple(each / scale for each in mean), tuple(each / scale for each in std))
