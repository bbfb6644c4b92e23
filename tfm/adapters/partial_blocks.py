"""Blocks with an MLP or a norm that tfm does not know. Their attention is fused, and the user's modules do the rest."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tfm.adapters import single_calls
from tfm.runtime import Block
from tfm.runtime.extraction import UnsupportedModuleError
from tfm.runtime.spec_cache import cache_spec

Extractor = Callable[[Any], Block]


def chain_extractors(*extractors: Extractor) -> Callable[[Any], tuple[Block, Extractor]]:
    """Return a function that gives the result of the first extractor that accepts a module, and that extractor.

    Each covers less of the block than the one before. If all refuse, it raises the last one's error.
    """

    @cache_spec  # so that the refusals are not repeated in each call
    def extract_largest_part(module: Any) -> tuple[Block, Extractor]:
        for extract in extractors[:-1]:
            with contextlib.suppress(UnsupportedModuleError):
                return extract(module), extract
        return extractors[-1](module), extractors[-1]

    return extract_largest_part


def call_layer(layer: Callable[[Tensor], Tensor] | None, x: Tensor) -> Tensor:
    """Return `layer(x)`, or `x` without a layer. Its large linear calls run on tfm."""
    return x if layer is None else single_calls.call_routed(lambda *_: None, functools.partial(layer, x))
