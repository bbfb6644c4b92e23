"""An unfused linear layer on many fp32 tokens, with the operands swapped: outputs are in the lanes.

One job packs a few weight rows into a panel and multiplies a block of tokens by it. Inputs and outputs are accessed in
place, so their memory latency overlaps the arithmetic.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tfm_kernels import UnsupportedInputError, layers
from tfm_kernels.cpu.arguments import Packer, TensorView, Workspace
from tfm_kernels.cpu.gemm import PREFETCH_ROWS, gemm
from tfm_kernels.cpu.lanes import GEMM_TOKENS, LANES, Panel, make_panel, read_lanes, routine
from tfm_kernels.cpu.launch import CpuKernel, Jobs, get_job_tokens, launch
from tfm_kernels.cpu.linear import ROW_GROUP
from tfm_kernels.cpu.sizes import MAX_BLOCK_K, PANEL_ELEMENTS
from tfm_kernels.cpu.tokens import load_tokens
from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.kernel import Context

MIN_TOKENS = 256  # from this many, pack the weight into panels instead of the tokens
INPUT_COUNTS = range(1, MAX_BLOCK_K + 1)
OUTPUT_COUNTS = range(16, 1024 + 1, 16)  # whole vectors; longer output rows cause cache set conflicts
JOB_TOKENS = 1024  # amortizes packing the panel, yet the tokens stay in L3 for the next job


class TallLinearArguments(NamedTuple):
    x: TensorView
    out: TensorView
    weight: TensorView  # its rows are loaded as tokens
    bias: int
    inputs: int
    job_tokens: int
    job_outputs: int
    panel: Panel  # [inputs, job_outputs]
    workspace: Workspace


@routine
def tall_kernel(arguments: TallLinearArguments, job: int) -> None:
    x, out, inputs = arguments.x, arguments.out, arguments.inputs
    groups = (arguments.weight.length + arguments.job_outputs - 1) // arguments.job_outputs
    first_output, first_token = job % groups * arguments.job_outputs, job // groups * arguments.job_tokens
    outputs = min(arguments.job_outputs, arguments.weight.length - first_output)
    end = min(first_token + arguments.job_tokens, x.length)
    load_tokens(arguments.weight, 0, first_output, outputs, inputs, arguments.panel, arguments.workspace)
    for token in range(first_token, end, ROW_GROUP):
        tokens, source = min(ROW_GROUP, end - token), x.address + token * x.token_stride
        results = make_panel(out.address + token * out.token_stride + 4 * first_output, out.token_stride)
        gemm(
            matrix=source,
            x=arguments.panel,
            out=results,
            rows=tokens,
            depth=inputs,
            tokens=outputs,
            row_stride=x.token_stride,
            prefetch=source + PREFETCH_ROWS * x.token_stride,
        )
        for output in range(0, outputs if arguments.bias else 0, LANES):
            bias = read_lanes(arguments.bias + 4 * (first_output + output), 4)
            for row in range(tokens):
                results[row, output] += bias


def launch_tall_linear(
    layer: layers.Linear,
    x: Tensor,  # [tokens, inputs]
    out: Tensor,  # [tokens, outputs]
) -> None:
    def plan_jobs(packer: Packer) -> Jobs:
        (tokens, inputs), outputs = x.shape, len(layer.weight)
        if outputs % LANES or x.stride(1) != 1 or out.stride(1) != 1:
            raise UnsupportedInputError(
                f"expected x.stride(1) == out.stride(1) == 1 and outputs % {LANES} == 0, "
                f"got {x.stride(1)}, {out.stride(1)} and {outputs}"
            )
        job_outputs = min(outputs, max(1, PANEL_ELEMENTS // (inputs * GEMM_TOKENS)) * GEMM_TOKENS)
        groups = math.ceil(outputs / job_outputs)
        job_tokens = get_job_tokens(tokens, JOB_TOKENS, batch_size=groups)
        arguments = TallLinearArguments(
            x=packer.pack_tensor("x", 1, 1, tokens, inputs, dtypes=(torch.float32,)),
            out=packer.pack_tensor("out", 1, 1, tokens, outputs, dtypes=(torch.float32,)),
            weight=packer.pack_tensor("weight", 1, 1, outputs, inputs),
            bias=packer.pack_floats(layer.bias, outputs),
            inputs=inputs,
            job_tokens=job_tokens,
            job_outputs=job_outputs,
            panel=packer.allocate_panel(inputs, job_outputs),
            workspace=packer.allocate_workspace(tokens, job_outputs, inputs),
        )
        return Jobs(tall_kernel, arguments, groups * math.ceil(tokens / job_tokens), 2 * tokens * inputs * outputs)

    launch(plan_jobs, {"x": x, "out": out, "weight": layer.weight}, 0, torch.float32)


class TallLinearKernel(CpuKernel):
    name = "linear"
    is_fused = False

    def check_support(self, context: Context, x: Tensor, layer: layers.Linear) -> FallbackReason | None:
        outputs, inputs = layer.weight.shape
        is_dense = x.ndim == 2 and x.stride(1) == 1 and context.dtype == x.dtype == layer.weight.dtype == torch.float32
        is_tall = len(x) >= MIN_TOKENS and inputs in INPUT_COUNTS and outputs in OUTPUT_COUNTS
        return check_condition(is_dense and is_tall, Cause.UNSUPPORTED_SHAPE, "a tall row-major float32 matrix")

    def launch(self, context: Context, x: Tensor, layer: layers.Linear) -> Tensor:
        out = context.empty(len(x), len(layer.weight))
        launch_tall_linear(layer, x, out)
        return out
