"""Training through `tfm.accelerate` and through our models, against the original code's gradients in float64."""

import copy
import functools
import sys
from unittest import mock

import pytest
import sdm.nn
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tfm
from tests.helpers import (
    assert_parity,
    create_small_tabicl,
    create_small_tabpfn,
    create_table,
    get_torchrun_arguments,
    load_real_table,
    run_python,
)
from tfm.benchmark import libraries
from tfm.benchmark.weights import build_seeded
from tfm.engine import Backend, profitability, torch_gradients
from tfm.engine.plans import FELL_BACK, SECOND_DERIVATIVE
from tfm.runtime import training

SMALL_TABICL = dict(
    embed_dim=32, col_nhead=2, row_nhead=2, icl_nhead=2, col_num_blocks=1, row_num_blocks=2, icl_num_blocks=2
)


@pytest.fixture(autouse=True)
def train_at_any_size(seed_and_disable_gradients, monkeypatch, request):
    if "real_thresholds" not in request.fixturenames:
        monkeypatch.setattr(profitability, "MIN_RECOMPUTED_ELEMENTS", 0)
    with torch.enable_grad():
        yield


def is_trained_on_kernels(steps):
    return steps["numba.finish_backward"] + steps["numba.block_backward"] > 0


def compute_gradients(model, call, x):
    """Return the output, and the gradients of `x` and of every weight that gets one."""
    x = x.detach().to(next(model.parameters()).dtype).requires_grad_()
    model.zero_grad()
    out = call(model, x * 1)  # tabicl writes to its input
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out))
    return out, {name: value.grad for name, value in [("x", x), *model.named_parameters()] if value.grad is not None}


def check_gradients(model, call, x, is_fused=True, has_float64=True):
    accelerated = tfm.accelerate(copy.deepcopy(model.train()))
    with tfm.ops.trace() as steps:
        out, actual = compute_gradients(accelerated, call, x)
    assert is_trained_on_kernels(steps) == is_fused, tfm.explain(accelerated)
    with tfm.backend("reference"):
        expected_out, expected = compute_gradients(model, call, x)
    assert out.stride() == expected_out.stride() or 1 in out.shape
    assert actual.keys() == expected.keys()
    floor = 1e-5 * max(grad.norm() for grad in expected.values())
    for name, grad in expected.items():  # the largest gradient would hide a missing small one
        assert (actual[name] - grad).norm() <= 1e-3 * grad.norm() + floor, name
    if has_float64:
        with tfm.backend("reference"):
            exact_out, exact = compute_gradients(copy.deepcopy(model).double(), call, x)
        assert_parity(out.detach(), expected_out.detach(), exact_out.detach())
        assert_parity(*(torch.cat([grad.flatten() for grad in grads.values()]) for grads in (actual, expected, exact)))
    return steps


def create_layer(**options):
    return build_seeded(
        lambda: nn.TransformerEncoderLayer(32, 2, 48, **{"dropout": 0.0, "batch_first": True} | options)
    )


def call_module(model, x):
    return model(x)


@pytest.mark.parametrize("create_model", [create_small_tabicl, create_small_tabpfn])
def test_our_models(create_model):
    x, y = create_table(2)
    check_gradients(create_model(), lambda model, x: model(x, y), x)


@pytest.mark.parametrize(("cls", "size"), [(tfm.nn.InducedBlock, 5), (tfm.nn.TwoWayBlock, 48)])
def test_our_blocks(cls, size):
    check_gradients(build_seeded(lambda: cls(32, 2, size)), lambda model, x: model(x, 6), torch.randn(2, 9, 10, 32))


@pytest.mark.parametrize("library", ["sdm", "kumo", "tabpfn-v2", "tabpfn-v2_6", "tabpfn-v3", "tabpfn-v3_5"])
def test_library_networks(library):
    x, y = create_table(rows=24, context_rows=17, columns=3)
    network = libraries.create_network(library.replace("kumo", "kumo-small"), is_shallow=True)
    has_float64 = not library.startswith("tabpfn")  # its embeddings depend on the dtype
    check_gradients(network, lambda model, x: libraries.call_network(library, model, x, y), x, has_float64=has_float64)


@pytest.mark.parametrize("classification", [True, False])
@pytest.mark.parametrize("has_feature_groups", [True, False])
def test_tabicl_trains_as_a_whole_network(classification, has_feature_groups):
    x, y = create_table(2)
    options = {} if has_feature_groups else {"col_feature_group": False}
    network = libraries.create_tabicl_network(classification, **SMALL_TABICL | options)
    steps = check_gradients(network, lambda model, x: model(x, y.to(x), torch.tensor([4, 4])), x, has_float64=False)
    assert not steps[FELL_BACK]
    with mock.patch.object(training._BlockFunction, "apply", wraps=training._BlockFunction.apply) as apply:
        tfm.accelerate(network)(x, y.float())
    token_shapes = [call.args[2].shape[1:-1] for call in apply.call_args_list]
    assert token_shapes[1] == (4, 30) and token_shapes[-1] == (10,)  # no CLS columns; only the query rows


def test_tabicl_network_under_autocast():
    x, y = create_table(2)
    network = libraries.create_tabicl_network(**SMALL_TABICL).train()
    _, exact = compute_gradients(network, lambda model, x: model(x, y.float()), x)
    call = torch.autocast("cpu", torch.bfloat16)(lambda model, x: model(x, y.float()))
    expected_out, expected = compute_gradients(copy.deepcopy(network), call, x)
    with tfm.ops.trace() as steps:
        out, actual = compute_gradients(tfm.accelerate(copy.deepcopy(network)), call, x)
    assert is_trained_on_kernels(steps) and not steps[FELL_BACK]
    assert out.dtype == expected_out.dtype
    assert_parity(*(torch.cat([grad.flatten() for grad in grads.values()]) for grads in (actual, expected, exact)))


@pytest.mark.parametrize(
    "case", ["column counts", "recompute", "recompute with column counts", "embed_with_test", "skip_value", "hook"]
)
def test_tabicl_network_falls_back_to_blocks(case):
    x, y = create_table(2)
    network = libraries.create_tabicl_network(**SMALL_TABICL, col_feature_group=False, recompute="recompute" in case)
    counts = torch.tensor([4, 2]) if "column counts" in case else None
    options = {"d": counts, "embed_with_test": case == "embed_with_test"}
    if case == "skip_value":
        x[0, 0, 0] = -100
    if case == "hook":
        network.col_embedder.register_forward_hook(lambda module, inputs, cells: 2 * cells)
    steps = check_gradients(network, lambda model, x: model(x, y.to(x), **options), x, has_float64=False)
    assert steps[FELL_BACK] == 1


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_encoder_layer_with_padding(norm_first, batch_first):
    layer, padding = create_layer(norm_first=norm_first, batch_first=batch_first), torch.ones(7, 7).triu(1).bool()
    check_gradients(layer, lambda model, x: model(x, src_key_padding_mask=padding), torch.randn(7, 7, 32))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    "use", ["output", "padding", "detached value", "no batch", "weights", "checkpointed weights", "function of weights"]
)
def test_multihead_attention(use, batch_first, monkeypatch):
    monkeypatch.setattr(profitability, "MIN_ATTENTION_GRADIENT_FLOPS", 0)
    monkeypatch.setitem(profitability.MIN_CALL_FLOPS, "cpu", 0)

    def call(model, x):
        x = x[0] if use == "no batch" else x
        options = dict(key_padding_mask=torch.ones(7, 7).triu(1).bool(), need_weights=False) if use == "padding" else {}
        attend = functools.partial(checkpoint, model, use_reentrant=True) if use == "checkpointed weights" else model
        out, weights = attend(x.sin(), x, x.detach() if use == "detached value" else x, **options)
        if not use.endswith("weights"):
            return out
        if use == "function of weights":
            return out * checkpoint(torch.sin, weights, use_reentrant=True)[..., :1]
        with torch.no_grad():
            assert weights.sum().item() == pytest.approx(49)
        return out * weights[..., :1]

    attention = build_seeded(lambda: nn.MultiheadAttention(32, 2, batch_first=batch_first))
    assert check_gradients(attention, call, torch.randn(7, 7, 32), is_fused=False)["numba.attention_backward"] == 1


def test_sdm_block_broadcasts_queries_and_takes_key_counts():
    block, counts = build_seeded(lambda: sdm.nn.TransformerBlock(32, 2, None)), torch.tensor([9, 3], dtype=torch.int32)
    check_gradients(block, lambda model, x: model(x[0, :4], x, counts), torch.randn(2, 9, 32))


def add_backward_hook(layer):
    layer.linear1.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],))
    return layer


def call_seeded(model, x, **options):
    torch.manual_seed(0)
    return model(x, **options)


@pytest.mark.parametrize(
    ("create_model", "options", "reason"),
    [
        (functools.partial(create_layer, dropout=0.5), {}, "dropout is active"),
        (create_layer, {"src_key_padding_mask": torch.eye(2, 9).bool()}, "attention has a mask"),
        (lambda: add_backward_hook(create_layer()), {}, "a backward hook is registered for a Linear"),
    ],
)
def test_unsupported_call_gives_pytorchs_gradients_and_the_reason(create_model, options, reason):
    model, x, call = create_model().train(), torch.randn(2, 9, 32), functools.partial(call_seeded, **options)
    accelerated = tfm.accelerate(copy.deepcopy(model))
    torch.testing.assert_close(*(compute_gradients(m, call, x) for m in (accelerated, model)), rtol=0, atol=0)
    assert reason in str(tfm.explain(accelerated))


def test_small_call_runs_the_original_code(real_thresholds):
    check_gradients(create_layer(), call_module, torch.randn(2, 9, 32), is_fused=False)
    x, y = create_table(2)
    check_gradients(create_small_tabicl(), lambda model, x: model(x, y), x, is_fused=False)


def test_small_model_is_not_inspected_in_every_step(real_thresholds):
    model = tfm.accelerate(nn.Sequential(create_layer()).train())
    for _ in range(3):
        model(torch.randn(4, 70, 32))
    assert tfm.explain(model).calls == {"ran library code: it is too small to gain": 1}


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(use_reentrant):
    layers = nn.Sequential(create_layer(), create_layer(norm_first=True))
    check_gradients(
        layers, lambda model, x: checkpoint(model[1], model[0](x), use_reentrant=use_reentrant), torch.randn(2, 9, 32)
    )


@pytest.mark.parametrize("frozen", ["linear1", "self_attn", ""])
def test_frozen_layers_get_no_gradients(frozen):
    layer = create_layer()
    layer.get_submodule(frozen).requires_grad_(False)
    check_gradients(layer, call_module, torch.randn(2, 9, 32))


def test_second_derivatives():
    def call(model, x):
        return torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)[0]

    model, x = create_layer(activation="gelu", norm_first=True).train(), torch.randn(2, 9, 32)
    with tfm.ops.trace() as steps:
        actual = compute_gradients(tfm.accelerate(copy.deepcopy(model)), call, x)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        torch.testing.assert_close(actual, compute_gradients(model, call, x), rtol=1e-4, atol=1e-4)
    assert steps[SECOND_DERIVATIVE] == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("create_model", [create_small_tabicl, create_small_tabpfn])
def test_loss_curve_with_autocast_a_scaler_and_accumulation(create_model, dtype):
    x, _ = create_table(2, 4)
    y = (x[..., 0] > 0).long()

    def train(backend):
        model, scaler, losses = create_model().train(), torch.amp.GradScaler("cpu"), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(6):
            for tables, labels in zip(x, y, strict=True):
                with tfm.backend(backend), torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
                    loss = nn.functional.cross_entropy(model(tables, labels[:, :20]).mT, labels[:, 20:])
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            losses.append(loss.item())
        return torch.tensor(losses)

    with tfm.ops.trace() as steps:
        actual = train("auto")
    expected = train("reference")
    assert is_trained_on_kernels(steps) and not steps[FELL_BACK] and expected[-1] < 0.9 * expected[0]
    torch.testing.assert_close(actual, expected, rtol=1e-4 if dtype == torch.float32 else 0.02, atol=0)


def test_distributed_data_parallel():
    run_python(*get_torchrun_arguments(2), "-m", "tests.adapters.data_parallel_worker")


@pytest.mark.parametrize("is_v2", [False, True])
def test_tabicl_trainer(is_v2, monkeypatch):
    for name in ("wandb", "xgboost"):  # for logging and for a prior, which this test does not use
        monkeypatch.setitem(sys.modules, name, mock.Mock())
    from tabicl.train._run import Trainer, build_parser

    monkeypatch.setattr(Trainer, "configure_prior", lambda trainer: None)
    options = SMALL_TABICL | dict(device="cpu", batch_size=4, micro_batch_size=2, lr=0.003, scheduler="constant")
    options |= dict(col_affine=not is_v2, col_target_aware=is_v2)
    config = build_parser().parse_args([f"--{name}={value}" for name, value in options.items()])
    x, _ = create_table(4)
    batch = x, (x[..., 0] > 0).float(), *(torch.full((4,), size) for size in (4, 30, 20))

    def train(prepare):
        torch.manual_seed(0)
        trainer = Trainer(config)
        prepare(trainer.raw_model)
        return [trainer.run_batch(batch)["ce"] for _ in range(5)]

    with tfm.ops.trace() as steps:
        actual = train(tfm.accelerate)
    assert steps[FELL_BACK] == (0 if is_v2 else 10)  # from the whole network to its blocks, in each micro-batch
    assert is_trained_on_kernels(steps) and actual[-1] < 0.9 * actual[0]
    assert actual == pytest.approx(train(lambda model: None), rel=1e-3)


def create_tabicl_finetuner():
    import tabicl

    path = libraries.create_tabicl_estimator(sizes=SMALL_TABICL).model_path
    return tabicl.FinetunedTabICLClassifier(model_path=path, n_estimators_inference=1, **FINE_TUNING)


def create_tabpfn_finetuner():
    from tabpfn.finetuning import FinetunedTabPFNClassifier

    options = {"model_path": libraries.create_tabpfn_estimator("v2_5", sizes={"nlayers": 1}).model_path}
    return FinetunedTabPFNClassifier(extra_classifier_kwargs=options, n_estimators_final_inference=2, **FINE_TUNING)


FINE_TUNING = dict(device="cpu", epochs=2, learning_rate=1e-4, early_stopping=False)


@pytest.mark.filterwarnings("ignore:.*output_dir")
@pytest.mark.parametrize("create_estimator", [create_tabicl_finetuner, create_tabpfn_finetuner])
def test_fine_tuning_estimators(create_estimator):
    x, y = load_real_table("iris", 70)
    with tfm.ops.trace() as steps:
        actual = tfm.accelerate(create_estimator()).fit(x[:60], y[:60]).predict_proba(x[60:])
    assert is_trained_on_kernels(steps)
    assert actual == pytest.approx(create_estimator().fit(x[:60], y[:60]).predict_proba(x[60:]), abs=1e-3)


def test_wide_block_recomputes_only_above_max_saved_bytes(monkeypatch):
    monkeypatch.setattr(profitability, "_HAS_FASTER_GEMM", False)
    monkeypatch.setattr(profitability, "MIN_WIDE_WIDTH", 64)
    monkeypatch.setattr(torch_gradients, "MIN_CHECKPOINTED_ELEMENTS", 0)
    model, (x, y) = create_small_tabicl(), create_table(2)
    with mock.patch.object(torch_gradients, "checkpoint", wraps=checkpoint) as checkpointed:
        check_gradients(model, lambda model, x: model(x, y), x)
        assert checkpointed.call_count == len(model.describe().predictor.blocks)
        monkeypatch.setattr(profitability, "MAX_SAVED_BYTES", 10_000)
        check_gradients(model, lambda model, x: model(x, y), x)
        assert checkpointed.call_count == len(model.describe().predictor.blocks)


@pytest.mark.parametrize(("dtype", "expected"), [(torch.float32, False), (torch.bfloat16, True)])
def test_wide_block_saves_its_activations_only_in_fp32(monkeypatch, dtype, expected):
    monkeypatch.setattr(profitability, "_HAS_FASTER_GEMM", False)
    backend = Backend(torch.device("cpu"), dtype, 2**30)
    assert profitability.should_recompute(backend, mock.Mock(width=512), token_count=5000) == expected
