"""Scoring a model on labelled images."""

from pano_models.evaluation.evaluator import Protocol, evaluate
from pano_models.evaluation.scores import Scores

__all__ = ["Protocol", "Scores", "evaluate"]
