"""Ties a context to the weights that encoded it.

A context holds their SHA-256 fingerprint, which takes about 50 ms. So each call compares a fast checksum of the weights
with the last one seen for that fingerprint, and rehashes only on a mismatch. Version counters and addresses would miss
a fused optimizer, an edit through `.data` and inference mode.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tfm import storage
from tfm.engine.lru_cache import LruCache
from tfm.ops import flattening

MAX_CHECKSUM_COUNT = 64


class Weights(NamedTuple):
    """The inputs of a fingerprint."""

    config: tuple[tuple[str, Any], ...]
    names: tuple[str, ...]
    tensors: tuple[Tensor, ...]

    @classmethod
    def from_module(cls, model: nn.Module, config: dict[str, Any]) -> "Weights":
        named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        return cls(tuple(config.items()), tuple(name for name, _ in named), tuple(tensor for _, tensor in named))

    def compute_fingerprint(self) -> str:
        """Return a device-independent SHA-256 digest."""
        return storage.compute_digest(dict(zip(self.names, self.tensors, strict=True)), dict(self.config))


flattening.register(Weights)

_checksums = LruCache(MAX_CHECKSUM_COUNT)  # by fingerprint, configuration and device


def store_checksum(fingerprint: str, weights: Weights, checksum: Tensor) -> None:
    _checksums.get_entry((fingerprint, weights.config, checksum.device))[:] = [checksum]


def get_known_checksum(fingerprint: str, weights: Weights, device: torch.device) -> Tensor | None:
    """Return the last checksum stored for `fingerprint`, or None."""
    return next(iter(_checksums.get_entry((fingerprint, weights.config, device))), None)


def require_fingerprint(fingerprint: str, weights: Weights, checksum: Tensor) -> None:
    if weights.compute_fingerprint() != fingerprint:
        raise ValueError("context was encoded with other weights than this model's; encode it again")
    store_checksum(fingerprint, weights, checksum)
