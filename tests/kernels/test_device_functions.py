import pytest
import torch
import triton
import triton.language as tl

from tests.helpers import DEVICE
from tfm_kernels.gpu.device.elementary import cos_and_sin, gelu, one_plus_tanh


@triton.jit
def elementary_kernel(x, out, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    values = tl.load(x + index)
    cos, sin = cos_and_sin(values)
    tl.store(out + index, cos)
    tl.store(out + SIZE + index, sin)
    tl.store(out + 2 * SIZE + index, gelu(values, tl.float16))
    tl.store(out + 3 * SIZE + index, one_plus_tanh(values))


@pytest.mark.parametrize("max_input", [1, 8, 20_000])
def test_elementary_functions_have_float32_accuracy(max_input):
    x = torch.linspace(-max_input, max_input, 4096, device=DEVICE)
    out = x.new_empty(4, len(x))
    elementary_kernel[(1,)](x, out, len(x))
    x = x.double()
    exact = torch.stack([x.cos(), x.sin(), torch.nn.functional.gelu(x), 1 + x.tanh()])
    torch.testing.assert_close(out.double(), exact, atol=6e-7, rtol=2e-7)


def test_bounds_check_detects_out_of_bounds_load():
    x = torch.zeros(64)[:15]
    if DEVICE.type == "cpu":
        with pytest.raises(Exception, match="outside its arguments"):
            elementary_kernel[(1,)](x, torch.zeros(64), 16)
    else:
        with pytest.raises(ValueError, match="cpu tensor"):
            elementary_kernel[(1,)](x, torch.zeros(64), 16)
