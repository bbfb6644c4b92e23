"""The sdm attention backend named `tfm`. Importing `tfm.adapters.sdm` registers it."""

from typing import Any

from sdm.nn.attention_backend import AttentionBackend, TorchAttentionBackend
from torch import Tensor

from tfm import ops
from tfm.engine.routes import check_device_type


@AttentionBackend.register("tfm")
class TfmAttentionBackend(TorchAttentionBackend):
    """sdm raises if a backend rejects a call, so unsupported calls go to sdm's default backend."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        scale = options["scale"]
        use_default = options["attn_mask"] is not None or any(
            options[x] for x in ("is_causal", "dropout_p", "return_lse")
        )
        use_default = use_default or check_device_type(query.device) is not None
        if use_default or key.shape != value.shape or (scale is not None and scale <= 0):
            return super().forward(query, key, value, **options)
        return ops.context_attention(query, key, value, _clamp_counts(options["seqused_key_value"], key), scale=scale)


def _clamp_counts(counts: Tensor | None, key: Tensor) -> Tensor | None:
    """In sdm, a count above the key length means all keys."""
    return None if counts is None else counts.clamp(0, key.shape[-3])
