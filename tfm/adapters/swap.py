"""The names by which pickles of earlier releases refer to patched classes."""

from tfm.adapters.patching import allocate_patched as blank
from tfm.adapters.patching import get_patched_class as swapped_class

__all__ = ["blank", "swapped_class"]
