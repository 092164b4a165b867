"""What an adaptation recipe can say. docs/adaptation.md explains each key."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from pano_models.training.settings import Augment, Folders, Loss, Optimiser, Recipe, Settings, Share

MethodName = Literal[
    "source",
    "sdam",
    "adam",
    "rcdam",
    "fcdam",
    "self-training",
    "pseudo-labels",
    "mpa",
]


class Discriminators(Settings):
    lr: NonNegativeFloat = 4e-6
    stage_lrs: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    width: PositiveInt = 64
    spectral_norm: bool = True
    loss: Literal["cross_entropy", "least_squares"] = "cross_entropy"
    fresh_each_stage: bool = False


class Factors(Settings):
    """Of the losses."""

    main_with_rcdam: NonNegativeFloat = 1.5
    sdam: NonNegativeFloat = 0.001
    second_level: NonNegativeFloat = 0.0002  # SDAM on the aux head, or RCDAM on region logits
    adam: NonNegativeFloat = 0.0002
    fcdam: NonNegativeFloat = 0.001
    self_training: NonNegativeFloat = 1
    pseudo_labels: NonNegativeFloat = 1
    mpa: NonNegativeFloat = 0.001


class StageSettings(Settings):
    methods: tuple[MethodName, ...]
    share: PositiveFloat = 1  # of the steps, beside the other stages'
    batch_size: PositiveInt | None = None
    optimiser: Optimiser = Optimiser()  # over the recipe's


class AdaptRecipe(Recipe):
    target: Folders = ()
    target_split: str = "train"
    target_augment: Augment = Augment()
    optimiser: Optimiser = Optimiser()
    loss: Loss = Loss()
    stages: Annotated[dict[str, StageSettings], Field(min_length=1)]
    modules: tuple[MethodName, ...] | None = None
    factors: Factors = Factors()
    discriminators: Discriminators = Discriminators()
    region_width: PositiveInt = 512
    entropy_summed: bool = False
    threshold: Share | None = 0.9
    pseudo_label_scales: tuple[PositiveFloat, ...] = (0.5, 0.75, 1, 1.25, 1.5, 1.75)
    prototype_momentum: Share = 0.999
    prototype_every: PositiveInt = 100

    @pydantic.model_validator(mode="before")
    @classmethod
    def _inherit_optimiser(cls, values: Any) -> Any:
        try:
            shared = values.get("optimiser", {})
            stages = {
                name: each | {"optimiser": shared | each.get("optimiser", {})}
                for name, each in values["stages"].items()
            }
        except (AttributeError, KeyError, TypeError):  # The fields' own checks will name the fault.
            return values
        return values | {"stages": stages}
