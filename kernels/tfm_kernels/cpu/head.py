"""The output head: a norm and an MLP. One job owns a panel of tokens."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tfm_kernels import layers
from tfm_kernels.cpu.arguments import Mlp, Norm, Packer, TensorView, Workspace
from tfm_kernels.cpu.lanes import Panel, routine
from tfm_kernels.cpu.launch import CpuKernel, Jobs, get_layer_job_tokens, launch
from tfm_kernels.cpu.layers import apply_mlp, normalize
from tfm_kernels.cpu.tokens import load_tokens, store_tokens
from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.kernel import Context


class HeadArguments(NamedTuple):
    x: TensorView
    out: TensorView
    token_count: int
    job_tokens: int
    norm: Norm
    mlp: Mlp
    source: Panel
    result: Panel
    workspace: Workspace


@routine
def head_kernel(arguments: HeadArguments, job: int) -> None:
    workspace, width, outputs = arguments.workspace, arguments.mlp.up.inputs, arguments.mlp.down.outputs
    start = job * arguments.job_tokens
    tokens = min(arguments.job_tokens, arguments.token_count - start)
    load_tokens(arguments.x, 0, start, tokens, width, arguments.source, workspace)
    normalize(arguments.norm, arguments.source, width, tokens, arguments.source)
    apply_mlp(arguments.mlp, arguments.source, tokens, arguments.result, workspace, outputs)
    store_tokens(arguments.out, 0, start, tokens, outputs, arguments.result, workspace)


def launch_head(
    head: layers.Head,
    x: Tensor,  # [..., tokens, width]
    out: Tensor,  # [..., tokens, outputs]
    dtype: torch.dtype,
) -> None:
    def plan_jobs(packer: Packer) -> Jobs:
        shape, width = packer.views["out"].shape[:3], x.shape[-1]
        tokens = shape.numel()
        job_tokens = get_layer_job_tokens(tokens, width)
        arguments = HeadArguments(
            x=packer.pack_tensor("x", *shape, width),
            out=packer.pack_tensor("out", *shape, head.outputs),
            token_count=tokens,
            job_tokens=job_tokens,
            norm=packer.pack_norm(head.norm, width),
            mlp=packer.pack_mlp(head.mlp, head.outputs, width, tokens),
            source=packer.allocate_panel(width, job_tokens),
            result=packer.allocate_panel(head.outputs, job_tokens),
            workspace=packer.allocate_workspace(tokens, job_tokens, width, head.mlp),
        )
        flops = 2 * tokens * head.mlp.hidden * (width + head.outputs)
        return Jobs(head_kernel, arguments, math.ceil(tokens / job_tokens), flops)

    launch(plan_jobs, {"x": x, "out": out}, x.ndim - 2, dtype)


class HeadKernel(CpuKernel):
    name = "head"

    def check_support(self, context: Context, out: Tensor, **_: Any) -> FallbackReason | None:
        return check_condition(out.numel(), Cause.UNSUPPORTED_SHAPE, "at least one token")

    def launch(self, context: Context, head: layers.Head, x: Tensor, out: Tensor) -> None:
        launch_head(head, x, out, context.dtype)
