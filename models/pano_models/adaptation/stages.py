"""Turns a recipe's names into stages of methods."""

import functools
from collections.abc import Sequence

from pano_models.adaptation.adversarial import Adversarial
from pano_models.adaptation.confidence import FeatureEntropy, SelfTraining
from pano_models.adaptation.prototypes import Prototypes
from pano_models.adaptation.pseudo_labels import PseudoLabels
from pano_models.adaptation.region_branch import RegionBranch
from pano_models.adaptation.settings import AdaptRecipe
from pano_models.training.method import Method, Stage
from pano_models.training.supervised import Supervised, class_weights


def _names_by_stage(recipe: AdaptRecipe) -> dict[str, list[str]]:
    listed = {name for stage in recipe.stages.values() for name in stage.methods}
    if absent := set(recipe.modules or ()) - listed:
        raise ValueError(
            f"no stage of this recipe has {', '.join(sorted(absent))}; it has "
            f"{', '.join(sorted(listed))}"
        )
    if stray := set(recipe.discriminators.stage_lrs) - set(recipe.stages):
        raise ValueError(f"discriminators.stage_lrs names {min(stray)}, which is no stage")
    kept = listed if recipe.modules is None else {"source", *recipe.modules}
    chosen: dict[str, list[str]] = {
        name: [each for each in dict.fromkeys(stage.methods) if each in kept]
        for name, stage in recipe.stages.items()
    }
    for name, methods in chosen.items():
        if "mpa" in methods and "pseudo-labels" not in methods[: methods.index("mpa")]:
            raise ValueError(f"in stage {name}, mpa needs pseudo-labels before it")
    # A stage that the filter has left without panoramas would undo the others' work.
    if recipe.modules and (
        adapting := {name: each for name, each in chosen.items() if set(each) - {"source"}}
    ):
        return adapting
    return {name: methods for name, methods in chosen.items() if methods}


def build(
    recipe: AdaptRecipe, steps: int, pixel_counts: Sequence[int], has_aux: bool
) -> list[Stage]:
    factors, names = recipe.factors, _names_by_stage(recipe)
    branch = RegionBranch(recipe.region_width)

    @functools.cache
    def adversary(tap: str, factor: float, owner: str | None) -> Method:
        return Adversarial(tap, factor, recipe.discriminators)  # type: ignore[arg-type]

    def methods(name: str, stage: str) -> list[Method]:
        owner, with_regions = (
            stage if recipe.discriminators.fresh_each_stage else None,
            "rcdam" in names[stage],
        )
        match name:
            case "source":
                loss = recipe.loss.model_copy(
                    update={"main": factors.main_with_rcdam} if with_regions else {}
                )
                return [Supervised(loss, pixel_counts)]
            case "sdam":
                second = (
                    [adversary("aux", factors.second_level, owner)]
                    if has_aux and not with_regions
                    else []
                )
                return [adversary("main", factors.sdam, owner), *second]
            case "adam":
                return [adversary("feature", factors.adam, owner)]
            case "rcdam":
                return [branch, adversary("aux", factors.second_level, owner)]
            case "fcdam":
                return [FeatureEntropy(factors.fcdam, recipe.entropy_summed)]
            case "self-training":
                # The region branch still gives the second opinion where its own losses have ended.
                trained = not with_regions and any("rcdam" in each for each in names.values())
                return [
                    *[branch][:trained],
                    SelfTraining(
                        factors.self_training,
                        recipe.threshold,
                        class_weights(recipe.loss, pixel_counts),
                    ),
                ]
            case "pseudo-labels":
                return [PseudoLabels(factors.pseudo_labels, recipe.pseudo_label_scales)]
            case _:
                return [Prototypes(factors.mpa, recipe.prototype_momentum, recipe.prototype_every)]

    if not 0 < len(names) <= steps:
        raise ValueError(f"{steps} steps cannot be shared among {len(names)} stages")
    stages, shares = [], sum(recipe.stages[name].share for name in names)
    for later, (name, listed) in zip(reversed(range(len(names))), names.items()):
        settings = recipe.stages[name]
        own = min(max(1, round(steps * settings.share / shares)), steps - later)
        steps, shares = steps - own, shares - settings.share
        found = [method for each in listed for method in methods(each, name)]
        stages.append(
            Stage(name, own, found, settings.batch_size or recipe.batch_size, settings.optimiser)
        )
    return stages
