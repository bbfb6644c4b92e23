"""Seeded weights that make a parity check sensitive to kernel errors."""

from collections.abc import Callable

import torch
from torch import nn

_TOKENS = ("inducing_points", "inducing_vectors", "ind_vectors")
_ATTENTION_INPUTS = ("qkv_lin.weight", "in_proj_weight", "q_projection.weight", "k_projection.weight")


@torch.no_grad()
def build_seeded[Model: nn.Module](build: Callable[[], Model], seed: int = 0, sharpness: float = 2.0) -> Model:
    """Build a model in eval mode, with no parameter left constant.

    As initialized, these models have zero output projections and nearly uniform attention, so every row gets the
    same output and a wrong kernel would pass. `sharpness` scales attention's input projections.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = build()
        for name, parameter in model.named_parameters():
            if name.endswith(("inv_freq", "freqs")):
                continue
            if name.endswith(_TOKENS):
                parameter.normal_()
            elif name.endswith(_ATTENTION_INPUTS):
                parameter.mul_(sharpness)
            elif (parameter == parameter.flatten()[:1]).all():
                std = 0.3 / parameter.shape[-1] ** 0.5 if parameter.ndim > 1 else 0.05
                parameter.add_(std * torch.randn_like(parameter))
    return model.eval()
