"""Handlers of tabicl's calls that need gradients: TabICLv2's whole network, and any TabICL's blocks."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tfm.adapters.patch_types import require_compatible_input, require_valid_labels
from tfm.adapters.source_guard import SourceGuard, qualify_names
from tfm.adapters.tabicl import modules
from tfm.adapters.tabicl.specs import extract_block_spec, extract_network_spec
from tfm.adapters.tabicl.stages import require_no_skip_value
from tfm.adapters.training import count_unpadded_keys, train_block
from tfm.engine import modes, routes
from tfm.runtime import training_networks
from tfm.runtime.extraction import get_first_weight, require, require_argument, require_no_fallback
from tfm_kernels.fallback import Cause

# Besides the code of the column and row stages, which the network's patch guards.
_NETWORK_GUARD = SourceGuard(
    __file__,
    [*qualify_names(modules.tabicl, "TabICL._train_forward"), *qualify_names(modules.learning, "ICLearning.forward")],
)


def train_network(model: Any, X: Tensor, y_train: Tensor, d: Any = None, embed_with_test: bool = False) -> Tensor:
    """Skip what tabicl computes and discards: the CLS tokens' columns, and the last ICL block's context rows."""
    weight, columns = get_first_weight(model), model.col_embedder
    dtype = require_compatible_input(weight, X)
    route = routes.find_training_route(X.device, dtype)
    require_no_fallback(route.fallback or _NETWORK_GUARD.check_source())
    has_rows = X.ndim == y_train.ndim + 1 == 3 and X.numel() and len(X) == len(y_train)
    require(has_rows and 0 < y_train.shape[1] < X.shape[1], Cause.UNSUPPORTED_SHAPE, "context rows and query rows")
    require_argument(y_train.device == X.device and modes.can_read_values(X), "X or y_train cannot be checked")
    require_argument(d is None or (d.numel() and (d == X.shape[2]).all()), "the tables differ in their column counts")
    require_argument(not embed_with_test, "embed_with_test is set")
    stages = columns, model.row_interactor, model.icl_predictor
    require_argument(all(stage.training for stage in stages), "a stage is in eval mode")
    checkpointed = columns.tf_col, model.row_interactor, model.icl_predictor.tf_icl
    require_argument(not any(module.recompute for module in checkpointed), "recompute is set")
    require_no_skip_value(columns, X)
    network = extract_network_spec(model)
    if not network.encoder.classes:
        require_compatible_input(weight, y_train)
    require_valid_labels(y_train, network.encoder.classes)
    out = training_networks.run_network(routes.create_backend(route, X.device, dtype, X.numel()), network, X, y_train)
    context_rows = y_train.shape[1]
    return F.pad(out, (0, 0, context_rows, 0))[:, context_rows:]  # with the strides of tabicl's slice


def require_one_source(k: Tensor | None, v: Tensor | None, train_size: int | None) -> None:
    same_view = k is v or (k is not None and v is not None and k.is_set_to(v))
    require_argument(same_view and (train_size is None or k is None), "k and v differ, or k comes with train_size")


def train_attention_block(
    module: Any,
    q: Tensor,
    k: Any = None,
    v: Any = None,
    cached_kv: Any = None,
    key_padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    train_size: int | None = None,
    rope: Any = None,
    need_kv: bool = False,
) -> Tensor:
    require(attn_mask is None, Cause.MASK)
    require(cached_kv is None and not need_kv, Cause.GRADIENTS)
    require_one_source(k, v, train_size)
    # Two equal slices of one tensor pass their gradients on alike. A detached alias does not.
    has_one_gradient = k is v or (k._base is not None and k._base is v._base and k.requires_grad == v.requires_grad)
    require_argument(has_one_gradient, "k and v differ")
    source = q[..., :train_size, :] if k is None else k
    key_counts = count_unpadded_keys(key_padding_mask, source)
    block = extract_block_spec(module, rope)
    require(key_counts is None or block.scaling is None, Cause.MASK)  # tabicl's scaling also counts the padding
    return train_block(block, q, source.shape[-2] if k is None else k, key_counts)
