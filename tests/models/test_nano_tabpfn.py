import pytest
import torch
import torch.nn.functional as F

import tfm
from tests import formulas
from tests.helpers import (
    DEVICE,
    DTYPES,
    assert_model_parity,
    assert_parity,
    assert_rows_vary,
    create_small_tabpfn,
    create_table,
    on_kernels,
)


def test_state_dict_keys_match_upstream():
    attention = ["in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias"]
    affine = ["feature_encoder.linear_layer", "target_encoder.linear_layer", "decoder.linear1", "decoder.linear2"]
    names = set()
    for block in (f"transformer_blocks.{index}" for index in range(3)):
        affine += [f"{block}.{name}" for name in ("linear1", "linear2", "norm1", "norm2", "norm3")]
        names |= {
            f"{block}.self_attention_between_{axis}.{x}" for axis in ("features", "datapoints") for x in attention
        }
    names |= {f"{layer}.{name}" for layer in affine for name in ("weight", "bias")}
    assert set(tfm.models.NanoTabPFN().state_dict()) == names


@pytest.mark.parametrize(
    ("encoding", "expected"),
    [
        ("index", [[0], [1], [1], [2 / 3]]),
        ("signed", [[-1], [1], [1], [0]]),
        ("one_hot", [[1, 0], [0, 1], [0, 1], [0, 0]]),
    ],
)
def test_label_encodings(encoding, expected):
    model = create_small_tabpfn(classes=2, label_encoding=encoding)
    torch.testing.assert_close(
        model.encode_labels(torch.tensor([[0, 1, 1]]))[0].float(), torch.tensor(expected).float()
    )
    assert_model_parity(model, *create_table(2, classes=2))


@pytest.mark.parametrize("dtype", DTYPES)
def test_parity_on_the_kernels_at_head_dim_24(dtype):
    model, (x, y) = create_small_tabpfn().to(DEVICE, dtype), create_table(rows=40, context_rows=25)
    x, y = x.to(DEVICE, dtype), y.to(DEVICE)
    with on_kernels("rope", "attention", "projection", "finish"):
        uncached, cached = model(x, y), model.predict(model.encode_context(x[:25], y), x[25:])
    assert_rows_vary(uncached)
    assert_model_parity(model, x, y, uncached)
    assert_model_parity(model, x, y, cached)


def compute_reference(weights, x, y, heads):
    """Compute the logits from the model's definition and state dict, sharing no code with tfm."""

    def apply_affine(x, name, function=F.linear):
        return function(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def apply_norm(x, name):
        return apply_affine(x, name, lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias))

    def attend(x, source, name):
        projections = zip(
            weights[f"{name}.in_proj_weight"].chunk(3), weights[f"{name}.in_proj_bias"].chunk(3), strict=True
        )
        q, k, v = (
            F.linear(z, *layer).unflatten(-1, (heads, -1))
            for z, layer in zip((x, source, source), projections, strict=True)
        )
        return apply_affine(formulas.compute_attention(q, k, v, x.dtype).flatten(-2), f"{name}.out_proj")

    context_rows, y = len(y), y.to(x.dtype)
    features = ((x - x[:context_rows].mean(0)) / x[:context_rows].std(0)).clamp(-100, 100)
    labels = torch.cat([y, y.mean().expand(len(x) - context_rows)])
    feature_cells = apply_affine(features[..., None], "feature_encoder.linear_layer")
    cells = torch.cat([feature_cells, apply_affine(labels[:, None, None], "target_encoder.linear_layer")], dim=1)
    for layer in ("transformer_blocks.0", "transformer_blocks.1"):
        cells = apply_norm(cells + attend(cells, cells, f"{layer}.self_attention_between_features"), f"{layer}.norm1")
        columns = cells.transpose(0, 1)
        attention_output = attend(columns, columns[:, :context_rows], f"{layer}.self_attention_between_datapoints")
        cells = apply_norm(columns + attention_output, f"{layer}.norm2").transpose(0, 1)
        cells = apply_norm(
            cells + apply_affine(F.gelu(apply_affine(cells, f"{layer}.linear1")), f"{layer}.linear2"), f"{layer}.norm3"
        )
    return apply_affine(F.gelu(apply_affine(cells[context_rows:, -1], "decoder.linear1")), "decoder.linear2")


@pytest.mark.parametrize("backend", ["reference", "torch", "numba"])
def test_matches_independent_reference(backend):
    model, (x, y) = create_small_tabpfn(), create_table(rows=60, context_rows=25)
    x = x * torch.tensor([0.01, 1, 30, 5]) + 1
    x[-1, 1] = 1e4  # beyond the clamp range
    weights = model.state_dict()
    exact = compute_reference({name: weight.double() for name, weight in weights.items()}, x.double(), y, heads=2)
    assert_rows_vary(exact)
    with tfm.backend(backend):
        for actual in (model(x, y), model.predict(model.encode_context(x[:25], y), x[25:])):
            assert_parity(actual, compute_reference(weights, x, y, heads=2), exact)


def test_columns_are_standardized_by_context_rows():
    model, (x, y) = create_small_tabpfn(), create_table()
    x[:, 0] = 0.1
    torch.testing.assert_close(
        model(x * torch.tensor([7e5, 1e-6, 1e12, 3]) + torch.tensor([1, 0, 0, 5]), y), model(x, y)
    )
    assert model(x, y[:1]).isfinite().all()
