"""The checksum that ties a context to its weights changes with every small edit."""

from unittest import mock

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tfm
from tests import bounds
from tests.helpers import DEVICE, create_small_tabpfn, create_table
from tfm import engine
from tfm.engine import torch_layers, triton_backend

INTEGER_TYPES = {2: torch.int16, 4: torch.int32}


def flip_bits(flat, indices, bit):
    """`bit` counts from the sign bit."""
    mask = torch.iinfo(INTEGER_TYPES[flat.itemsize]).min if bit == 0 else 1 << (8 * flat.itemsize - 1 - bit)
    flat.view(INTEGER_TYPES[flat.itemsize])[indices] ^= mask


def rotate_elements(flat, indices, _):
    flat[indices] = flat[indices].roll(1)


def transfer_ulp_between_elements(flat, indices, _):
    signs = torch.tensor([1, -1, -1, 1] * len(indices))[: len(indices)]
    flat.view(INTEGER_TYPES[flat.itemsize])[indices] += signs.to(flat.device, INTEGER_TYPES[flat.itemsize])


@pytest.mark.parametrize("name", ["torch", "numba"])
@settings(max_examples=400)
@given(
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    fill=st.sampled_from([None, 0.0, 1.0]),
    edit=st.sampled_from([flip_bits, flip_bits, rotate_elements, transfer_ulp_between_elements]),
    bit=st.sampled_from([0, 0, 1, 8, 15]),
    start=st.integers(0, 7),
    stride=st.sampled_from([1, 2, 4, 2048, 4096, 8192]),  # words, and whole blocks of either backend
    count=st.sampled_from([1, 2, 3, 4, 8]),
    split_index=st.sampled_from([3, 1000, 2**15]),
)
def test_small_edit_changes_the_checksum(name, dtype, fill, edit, bit, start, stride, count, split_index):
    device = DEVICE if name == "torch" else torch.device("cpu")
    backend = engine.create_backend(engine.Route(name), device, dtype)
    flat = torch.randn(2**16 + 5, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    original = flat.clone() if fill is None else flat.fill_(fill).clone()
    edit(flat, start + stride * torch.arange(count), bit)
    assume(not torch.equal(flat.view(torch.uint8), original.view(torch.uint8)))
    before, repeated, after = (
        backend.checksum([x[:split_index], x[split_index:]]) for x in (original, original.clone(), flat)
    )
    assert torch.equal(before, repeated) and not torch.equal(before, after)


@pytest.mark.parametrize(("name", "device"), [("torch", "cpu"), ("numba", "cpu"), ("triton", DEVICE)])
def test_context_is_rejected_after_two_sign_flips(name, device):
    model, (x, y) = create_small_tabpfn(layers=1).to(device), (tensor.to(device) for tensor in create_table(columns=1))
    with tfm.backend(name):
        context = model.encode_context(x[:20], y)
        model.transformer_blocks[0].linear1.weight.data[0, 1:4:2].neg_()
        with pytest.raises(ValueError, match="other weights"):
            model.predict(context, x[20:])


@given(
    sizes=st.lists(st.sampled_from([1, 2, 7, 8192, 8194, 70_000]), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    offset=st.integers(0, 2),
)
def test_gpu_kernel_matches_pytorch_and_covers_every_tensor(sizes, dtype, offset):
    backend = engine.create_backend(engine.Route("triton"), DEVICE, dtype)
    aligned = torch.randn(12_000, device=DEVICE)
    tensors = (aligned, *(torch.randn(size + offset, device=DEVICE).to(dtype)[offset:] for size in sizes))
    with mock.patch.object(bounds, "indirect_tensors", list(tensors)):
        before = backend.compute_checksum_in_one_pass(tensors)
        assert torch.equal(before[:3], torch_layers.compute_checksum([aligned, aligned.new_zeros(288)]))
        for tensor in tensors:
            tensor[-1].neg_()
            assert not torch.equal(backend.compute_checksum_in_one_pass(tensors), before)
            tensor[-1].neg_()
        assert torch.equal(backend.compute_checksum_in_one_pass(tensors), before)


def test_checksum_kernel_that_fails_its_self_test_is_not_used(empty_autotune_cache):
    selector = triton_backend.TritonBackend.get_selector(DEVICE)
    with pytest.warns(UserWarning, match="triton.checksum: it differs"):
        assert not selector.passes_test("triton.checksum", lambda: False)
    assert not selector.passes_test("triton.checksum", lambda: True)
