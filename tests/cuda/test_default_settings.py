"""A real table through full-size networks, at each library's default GPU precision, on the compiled kernels."""

import functools

import pytest
import torch

import tfm
from tests.helpers import DEVICE, assert_parity, assert_rows_vary, load_real_table
from tfm.benchmark import libraries

CONTEXT_ROWS = 1500  # tabicl turns autocast on from 1,024
BUILDERS = {
    "tabicl": functools.partial(libraries.create_tabicl_estimator, device=DEVICE),
    "tabpfn-v3_5": functools.partial(libraries.create_tabpfn_estimator, "v3_5", device=DEVICE, random_state=0),
}
# tabicl cannot run in float64. Compared with fp16, the error of fp32 is negligible.
EXACT_OPTIONS = {"tabicl": dict(use_amp=False), "tabpfn-v3_5": dict(inference_precision=torch.float32)}


def fit_and_predict(estimator):
    x, y = load_real_table("digits", 1797)
    return torch.tensor(estimator.fit(x[:CONTEXT_ROWS], y[:CONTEXT_ROWS]).predict_proba(x[CONTEXT_ROWS:])).float()


@pytest.mark.parametrize("library", BUILDERS)
def test_digits_meet_the_tolerance_rule_with_no_fallback(library):
    build = BUILDERS[library]
    pytorch, exact = fit_and_predict(build()), fit_and_predict(build(**EXACT_OPTIONS[library])).double()
    assert_rows_vary(exact)
    for backend in ("auto", "triton"):
        estimator = tfm.accelerate(build())
        with tfm.backend(backend), tfm.ops.trace() as steps:
            ours = fit_and_predict(estimator)
        result = tfm.parity(ours, pytorch, exact)
        print(library, backend, result, dict(steps), tfm.explain(estimator).calls)
        assert_parity(ours, pytorch, exact)
        assert steps["triton.block"] > 0 and steps["triton.summary"] > 0 and steps["triton.attention"] > 0
        assert steps["fell back"] == steps["torch.attention"] == 0
    assert list(tfm.explain(estimator).calls) == ["ran on the runtime"]
