"""The gradients of the public operations on the kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F

import tfm
from tests.helpers import DTYPES, KERNELS, assert_parity, on_kernels
from tfm.benchmark.cases import AttentionCase

pytestmark = pytest.mark.usefixtures("kernels")

CASES = [
    AttentionCase("induced", 3, 9, 70, heads=2),
    AttentionCase("rope", 17, 6, 6, heads=2, layout="interleaved"),
    AttentionCase("context", 3, 70, 90, heads=4, head_dim=24, key_heads=2, per_table=True),
]


@torch.enable_grad()
def compute_gradients(function, module, q, k, v, *counts):
    """Return the gradients of the three inputs, and then those of all weights as one vector."""
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = function(module, leaves[0].expand(len(k), -1, -1, -1), *leaves[1:], *counts)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    grads = torch.autograd.grad(out, [*leaves, *module.parameters()], grad)
    return [*grads[:3], torch.cat([x.flatten() for x in grads[3:]])]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradients_meet_the_tolerance(case, dtype):
    module, (q, *others), run, *_ = case.build(KERNELS.device, KERNELS.get_dtype(dtype))
    inputs = [q[:1] if case.operation == "induced" else q, *others]
    with on_kernels("attention_backward"):
        actual = compute_gradients(run, module, *inputs)
    doubles = [x.double() if x.is_floating_point() else x for x in inputs]
    pytorch = compute_gradients(torch.nn.Module.__call__, module, *inputs)
    exact = compute_gradients(torch.nn.Module.__call__, copy.deepcopy(module).double(), *doubles)
    for results in zip(actual, pytorch, exact, strict=True):
        assert_parity(*results)


@torch.enable_grad()
@pytest.mark.parametrize("mode", ["eager", "compiled", "second derivative"])
def test_drop_in(mode):
    def differentiate(attend, x):
        (grad,) = torch.autograd.grad(attend(x, x, x).sin().sum(), x, create_graph=mode == "second derivative")
        return torch.autograd.grad(grad.square().sum(), x)[0] if grad.requires_grad else grad

    x = torch.randn(2, 2, 20, 16, device=KERNELS.device, requires_grad=True)
    attend = tfm.ops.scaled_dot_product_attention
    with on_kernels("attention_backward"):
        actual = differentiate(
            torch.compile(attend, fullgraph=True, backend="aot_eager") if mode == "compiled" else attend, x
        )
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        torch.testing.assert_close(actual, differentiate(F.scaled_dot_product_attention, x), rtol=1e-4, atol=1e-4)


@torch.enable_grad()
def test_table_without_keys_gets_zero_gradients_despite_nan_padding():
    q, k = (torch.randn(2, 5, 2, 16, device=KERNELS.device) for _ in range(2))
    k[0], k[1, 3:] = torch.nan, torch.nan
    with on_kernels("attention_backward"):
        out = tfm.ops.context_attention(q.requires_grad_(), k.requires_grad_(), k, torch.tensor([0, 3]).to(q.device))
        q_grad, k_grad = torch.autograd.grad(out.sum(), (q, k))
    assert not (q_grad[0].any() or k_grad[0].any() or k_grad[1, 3:].any())
    assert q_grad[1].isfinite().all() and k_grad[1, :3].isfinite().all() and k_grad[1].any()
