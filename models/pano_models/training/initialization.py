"""The model and the validation data that training starts from."""

from collections.abc import Sequence

import torch
from torch import nn

from pano_models import catalogue
from pano_models.data.dataset import Dataset, open_for_model
from pano_models.io import provenance
from pano_models.labels import Classes
from pano_models.networks.segmenter import Segmenter
from pano_models.training.settings import Recipe


def open_validation(folders: Sequence[str], recipe: Recipe, classes: Classes) -> Dataset | None:
    """Scored as `pano evaluate` would, or None without folders."""
    if not folders:
        return None
    return open_for_model(
        classes, folders, recipe.val_split, classes=recipe.classes, class_map=recipe.class_map
    )


def digest(module: nn.Module) -> str:
    """Of its weights' values."""
    values = (each.detach().cpu().reshape(-1) for each in module.state_dict().values())
    return provenance.digest(
        each.contiguous().view(torch.uint8).numpy().tobytes() for each in values
    )


def with_classes(trained: Segmenter, names: tuple[str, ...]) -> Segmenter:
    """The same network for other classes. Those that it knows by name keep their outputs."""
    old = trained.classes
    if old.names == names:
        return trained
    if old.names == Classes.numbered(len(names)).names:
        trained.classes = Classes.named(names, old.void_output)
        return trained
    if trained.architecture is None:
        raise ValueError(
            f"the model's classes are {', '.join(old.names)}, and the data's {', '.join(names)}"
        )
    name, options = trained.architecture
    model = catalogue.build(name, len(names), options)
    model.classes, model.preprocessing = Classes.named(names), trained.preprocessing
    places = torch.tensor(
        [index for index, each in enumerate(names) if each in old.names], dtype=torch.int64
    )
    sources = trained.as_outputs(
        places.new_tensor([old.names.index(names[index]) for index in places])
    )
    state, learnt = model.state_dict(), trained.state_dict()
    axes = catalogue.class_axes(name, options)
    for key, value in state.items():
        if key in axes:
            value.index_copy_(axes[key], places, learnt[key].index_select(axes[key], sources))
        elif key in learnt and value.shape == learnt[key].shape:  # Any other starts afresh.
            value.copy_(learnt[key])
    return model


def start_training(model: nn.Module) -> None:
    """Puts it in training mode, but for the parts that were frozen.

    In a model that is in training mode, those are the parts that are not. In any other, they are
    those whose parameters all need no gradient.
    """
    if model.training:
        return
    model.train()
    for part in model.modules():
        if (parameters := list(part.parameters())) and not any(p.requires_grad for p in parameters):
            part.eval()
