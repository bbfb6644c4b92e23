"""SwiGLU's activation in one pass, for blocks whose matmuls run on cuBLAS. One program owns a range of elements."""

import triton
import triton.language as tl
from torch import Tensor

from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.gpu.device.elementary import activate
from tfm_kernels.gpu.launch import GpuKernel, launch
from tfm_kernels.kernel import Context
from tfm_kernels.recorder import make_contiguous

BLOCK = 2048


@triton.jit
def swiglu_kernel(up, gate, out, element_count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < element_count
    gates = activate(tl.load(gate + offsets, mask, 0.0).to(tl.float32), "silu", out.dtype.element_ty)
    tl.store(out + offsets, (tl.load(up + offsets, mask, 0.0).to(tl.float32) * gates).to(out.dtype.element_ty), mask)


class SwigluKernel(GpuKernel):
    name = "activation"

    def check_support(self, context: Context, up: Tensor, gate: Tensor) -> FallbackReason | None:
        return check_condition(up.numel(), Cause.UNSUPPORTED_SHAPE, "at least one token")

    def launch(self, context: Context, up: Tensor, gate: Tensor) -> Tensor:
        out = context.empty(*up.shape)
        launch(
            swiglu_kernel,
            triton.cdiv(up.numel(), BLOCK),
            up.device,
            {},
            up=make_contiguous(up),
            gate=make_contiguous(gate),
            out=out,
            element_count=up.numel(),
            BLOCK=BLOCK,
        )
        return out
