"""Extracts specs from standard PyTorch modules, and rejects any whose behavior a spec cannot represent."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from tfm.engine import modes, patch_detection
from tfm_kernels.fallback import Cause, FallbackReason
from tfm_kernels.layers import Activation, Block, Linear, Mlp, Norm, Norms, QueryScaling, split_linear


class UnsupportedModuleError(Exception):
    """The module must fall back to its original code."""

    def __init__(self, cause: Cause, *values: object) -> None:
        super().__init__(cause, *values)
        self.reason = FallbackReason(cause, values)

    def __str__(self) -> str:
        return str(self.reason)


def require(condition: object, cause: Cause, *values: object) -> None:
    if not condition:
        raise UnsupportedModuleError(cause, *values)


def require_layer(condition: object, message: str) -> None:
    if not condition:
        raise UnsupportedModuleError(Cause.UNSUPPORTED_LAYER, message)


def require_argument(condition: object, message: str) -> None:
    if not condition:
        raise UnsupportedModuleError(Cause.UNSUPPORTED_ARGUMENT, message)


def require_no_fallback(reason: FallbackReason | None) -> None:
    if reason is not None:
        raise UnsupportedModuleError(reason.cause, *reason.values)


def get_original_class(instance: Any) -> Any:
    """Return the class of `instance` before `tfm.accelerate` patched it."""
    cls = type(instance)
    return cls.__bases__[0] if "_tfm_patched" in cls.__dict__ else cls


def get_first_weight(module: nn.Module) -> Any:
    """Return `next(module.parameters(), None)`, five times faster."""
    for weight in module._parameters.values():
        if weight is not None:
            return weight
    for child in module._modules.values():
        if child is not None and (weight := get_first_weight(child)) is not None:
            return weight
    return None


def find_module_tensors(module: nn.Module) -> Iterator[Tensor]:
    """Yield all parameters, buffers and plain tensor attributes. Any of them can serve as a weight."""
    for child in module.modules():
        attributes = () if torch.compiler.is_compiling() else child.__dict__.values()  # PyTorch 2.11 cannot trace it
        values = (*child._parameters.values(), *child._buffers.values(), *attributes)
        yield from [value for value in values if isinstance(value, Tensor)]


def find_own_attributes(module: Any) -> list[str]:
    """Return the names that the user has set on the instance, or on the subclass that `tfm.accelerate` gave it."""
    names, members = list(vars(module)), type(module).__dict__
    if "_tfm_patched" in members:
        installed = members["_tfm_patched"]
        names += [name for name, value in members.items() if installed.get(name) is not value]
    return names


def _overrides_call(module: nn.Module) -> bool:
    if "forward" in module.__dict__ or type(module).__call__ is not nn.Module.__call__:
        return True
    return get_original_class(module) is not type(module) and "forward" in find_own_attributes(module)


def require_original_methods(module: nn.Module) -> None:
    """Raise if the PyTorch or tfm class of any submodule has a patched method."""
    for attribute in patch_detection.METHODS.find_patched():
        require(
            not any(isinstance(child, attribute.owner) for child in module.modules()), Cause.PATCHED, str(attribute)
        )


def require_unmodified(module: Any, *classes: type[nn.Module]) -> Any:
    """Return `module` if a call runs only the `forward` of one of `classes`; otherwise raise."""
    forward = getattr(get_original_class(module), "forward", None)
    for cls in classes:
        if isinstance(module, cls) and forward is cls.forward and not _overrides_call(module):
            if module._forward_hooks or module._forward_pre_hooks:
                raise UnsupportedModuleError(Cause.FORWARD_HOOK, f"a {type(module).__name__}")
            return module
    raise UnsupportedModuleError(
        Cause.UNKNOWN_MODULE, type(module).__name__, " or ".join(cls.__name__ for cls in classes)
    )


def require_no_global_hooks() -> None:
    hooks = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
    require(not hooks, Cause.FORWARD_HOOK, "all modules")


def require_no_backward_hooks(module: nn.Module) -> None:
    """The hooks of `module` itself still run."""
    hooks = torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks
    require(not hooks, Cause.BACKWARD_HOOK, "all modules")
    for child in list(module.modules())[1:]:
        if child._backward_hooks or child._backward_pre_hooks:
            raise UnsupportedModuleError(Cause.BACKWARD_HOOK, f"a {type(child).__name__}")


def extract_sequence(module: Any, length: int) -> list[Any]:
    layers = list(require_unmodified(module, nn.Sequential))
    require_layer(len(layers) == length, f"a Sequential has {len(layers)} layers instead of {length}")
    return layers


def create_linear_spec(weight: Tensor, bias: Tensor | None) -> Linear:
    """Check the tensor types here too, because a view of a tensor subclass may be a plain tensor."""
    require(modes.is_plain(weight) and (bias is None or modes.is_plain(bias)), Cause.TENSOR_TYPE)
    require_layer(weight.is_floating_point(), "a weight is quantized")
    return Linear(weight, bias)


def extract_linear(module: Any, *classes: type[nn.Module]) -> Linear:
    """`classes` are other classes that are equivalent to `nn.Linear`."""
    return create_linear_spec(require_unmodified(module, nn.Linear, *classes).weight, module.bias)


def extract_embedding(module: Any) -> Linear:
    """Return an embedding table as a linear layer over one-hot vectors."""
    require_layer(require_unmodified(module, nn.Embedding).max_norm is None, "an Embedding has max_norm")
    return Linear(create_linear_spec(module.weight, None).weight.T)


def extract_norm(module: Any, *rms_classes: type[nn.Module]) -> Norm:
    require_layer(
        len(require_unmodified(module, nn.LayerNorm, nn.RMSNorm, *rms_classes).normalized_shape) == 1,
        "a norm spans several dimensions",
    )
    if isinstance(module, nn.LayerNorm):
        return Norm(module.weight, module.bias, module.eps)
    # PyTorch's default is the epsilon of the dtype that it computes in.
    is_double = module.weight is not None and module.weight.dtype == torch.float64
    default = torch.finfo(torch.float64 if is_double else torch.float32).eps
    return Norm(module.weight, None, default if module.eps is None else module.eps, centered=False)


def extract_activation(activation: Any) -> Activation:
    if not isinstance(activation, nn.Module):
        require_layer(activation is F.relu or activation is F.gelu, "the activation is neither ReLU nor GELU")
        return "relu" if activation is F.relu else "gelu"
    if isinstance(require_unmodified(activation, nn.ReLU, nn.GELU), nn.ReLU):
        return "relu"
    require_layer(activation.approximate in ("none", "tanh"), "a GELU has an unknown approximation")
    return "gelu" if activation.approximate == "none" else "gelu_tanh"


def extract_block_mlp(up: Any, activation: Any, down: Any, extract: Callable[[Any], Linear] = extract_linear) -> Mlp:
    return Mlp(extract(up), extract(down), activation=extract_activation(activation))


def extract_mlp(up: Any, activation: Any, down: Any, extract: Callable[[Any], Linear] = extract_linear) -> Mlp:
    """Extract the MLP of a head or a query scaling, whose kernels have only the exact GELU."""
    mlp = extract_block_mlp(up, activation, down, extract)
    require_layer(mlp.activation == "gelu", "the activation of a head or a query scaling is not the exact GELU")
    return mlp


def extract_qassmax(scale: Any, gate: Any) -> QueryScaling:
    return QueryScaling(extract_mlp(*extract_sequence(scale, 3)), extract_mlp(*extract_sequence(gate, 3)))


def extract_multihead(module: Any) -> Block:
    """Extract the projections of an `nn.MultiheadAttention`."""
    require(not (module.training and module.dropout), Cause.DROPOUT)
    has_extra_keys = module.bias_k is not None or module.add_zero_attn
    require_layer(
        module.in_proj_weight is not None and not has_extra_keys, "attention uses bias_k, add_zero_attn, kdim or vdim"
    )
    query, key, value = split_linear(
        create_linear_spec(module.in_proj_weight, module.in_proj_bias), [module.embed_dim] * 3
    )
    return Block(module.num_heads, query, key, value, create_linear_spec(module.out_proj.weight, module.out_proj.bias))


def _require_no_dropout(*modules: Any) -> None:
    dropouts = [require_unmodified(module, nn.Dropout) for module in modules]
    require(not any(dropout.training and dropout.p for dropout in dropouts), Cause.DROPOUT)


def _create_layer_norms(module: Any, norm: Norm, block: Block) -> tuple[Norms, bool]:
    """Return the norms of one half of an encoder layer, and whether the residual is upcast up to there."""
    if module.norm_first:
        return Norms(before=norm), False
    return Norms(after=norm), block.upcasts_residual or modes.norms_upcast(block.query.weight, norm.centered)


def extract_attention_half(module: Any, attention: Any) -> Block:
    """Extract a module with the submodules of `nn.TransformerEncoderLayer`, without its MLP."""
    _require_no_dropout(module.dropout1)
    block = extract_multihead(attention)
    norms, upcasts = _create_layer_norms(module, extract_norm(module.norm1), block)
    return block._replace(attention_norms=norms, source_norm=norms.before, upcasts_residual=upcasts)


def extract_encoder_layer(module: Any, attention: Any) -> Block:
    _require_no_dropout(module.dropout, module.dropout2)
    block = extract_attention_half(module, attention)
    norms, upcasts = _create_layer_norms(module, extract_norm(module.norm2), block)
    mlp = extract_block_mlp(module.linear1, module.activation, module.linear2)
    return block._replace(mlp=mlp, mlp_norms=norms, upcasts_residual=upcasts)
