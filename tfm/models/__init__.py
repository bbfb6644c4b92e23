"""Small, readable tabular foundation models that run on the runtime."""

from tfm.models.base import TabularModel
from tfm.models.checkpoint import MODELS, Checkpoint
from tfm.models.nano_tabicl import NanoTabICL
from tfm.models.nano_tabpfn import NanoTabPFN

__all__ = ["MODELS", "Checkpoint", "NanoTabICL", "NanoTabPFN", "TabularModel"]
