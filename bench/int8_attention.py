"""Records how 8-bit attention changes a trained model's predictions on real tables: `python -m bench.int8_attention`.

The ICL stage runs on the Triton kernels, in the interpreter: the record is of their arithmetic, on any machine.
"""

import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from sklearn.model_selection import train_test_split

import tfm
from bench.cached import TRAINED_TABICL
from bench.cpu_records import CPU, save_record
from tfm import engine
from tfm.benchmark.records import Row
from tfm.models import Checkpoint
from tfm.pretrain import evaluation
from tfm.runtime import in_context
from tfm.runtime.predictor import predict_rows

TABLES = ("modeldata/credit_data", "modeldata/hpc_data", "modeldata/mlc_churn", "Stat2Data/Kershaw")
CONTEXT_ROWS, QUERY_ROWS = 2200, 500


def _predict_rows_in_8_bits(backend: Any, *arguments: Any, **keywords: Any) -> Any:
    with tfm.attention_precision("int8"):
        triton_backend = engine.create_backend(engine.Route("triton", strict=True), CPU, backend.dtype)
    return predict_rows(triton_backend, *arguments, **keywords)


def measure_tables() -> Iterator[Row]:
    model = Checkpoint.load(TRAINED_TABICL).model.float()
    for name, x, y in evaluation.load_large_tables():
        if name not in TABLES:
            continue
        x_fit, x_test, y_fit, y_test = train_test_split(
            x, y, train_size=CONTEXT_ROWS, test_size=QUERY_ROWS, stratify=y, random_state=0
        )
        classifier = tfm.NanoClassifier(model, ensemble=False)
        exact = classifier.fit(x_fit, y_fit).predict_proba(x_test)
        with mock.patch.object(in_context, "predict_rows", _predict_rows_in_8_bits), tfm.ops.trace() as steps:
            quantized = classifier.fit(x_fit, y_fit).predict_proba(x_test)
        if not steps["triton.int8_attention"]:
            raise RuntimeError(f"8-bit attention did not run on {name}")
        exact_labels, labels = (classifier.classes_[probs.argmax(1)] for probs in (exact, quantized))
        yield {
            "table": name,
            "mean_difference": float(np.abs(quantized - exact).mean()),
            "largest_difference": float(np.abs(quantized - exact).max()),
            "changed_predictions": f"{(labels != exact_labels).sum()} of {QUERY_ROWS}",
            "exact_accuracy": float((exact_labels == y_test).mean()),
            "8-bit_accuracy": float((labels == y_test).mean()),
        }


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are first imported
    method = f"the `causal-icl` checkpoint on {CONTEXT_ROWS:,} context rows, in Triton's interpreter; not timed"
    with torch.no_grad():
        save_record("int8-attention", method, list(measure_tables()))
