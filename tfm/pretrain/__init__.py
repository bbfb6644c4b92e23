"""Pretraining on synthetic tables."""

from tfm.pretrain.priors import PRIORS, Tables
from tfm.pretrain.recipes import PRESETS, Recipe
from tfm.pretrain.training import Report, train

__all__ = ["PRESETS", "PRIORS", "Recipe", "Report", "Tables", "train"]
