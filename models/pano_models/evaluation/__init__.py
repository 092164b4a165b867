"""Scoring a model on labelled pictures."""

from pano_models.evaluation.predicting import Protocol, evaluate
from pano_models.evaluation.scores import Scores

__all__ = ["Protocol", "Scores", "evaluate"]
