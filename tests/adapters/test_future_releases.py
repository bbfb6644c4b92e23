"""Unknown releases, simulated by editing a copy of a library."""

import shutil
from pathlib import Path

import pytest
import tabicl
import tabpfn

from tests.helpers import run_python
from tfm.benchmark import libraries

COMPARE_SCRIPT = """
import numpy as np, torch, tfm
from tests.adapters.test_estimators import assert_same
x = np.random.default_rng(0).normal(size=(1000, 12)).astype("float32")
def check_parity(estimator):
    y = (x[:800, 0] > 0).astype(int)
    expected = estimator.fit(x[:800], y).predict_proba(x[800:])
    with tfm.ops.trace() as steps:
        assert_same(tfm.accelerate(estimator).predict_proba(x[800:]), expected)
    assert steps["numba.attention"] + steps["numba.block"] > 0, tfm.explain(estimator)
    return tfm.explain(estimator)
"""


def create_edited_copy(package, tmp_path, edits):
    package_directory = tmp_path / package.__name__
    shutil.copytree(Path(package.__file__).parent, package_directory, ignore=shutil.ignore_patterns("__pycache__"))
    for pattern, old, new in edits:
        paths = [path for path in package_directory.glob(pattern) if old in path.read_text()]
        assert paths, old
        for path in paths:
            path.write_text(path.read_text().replace(old, new))
    return package_directory


TABICL_EDITS = {
    "whole stages": [
        ("_model/*.py", "\n        return out\n", '\n        "A note."\n        return (  # and a comment\n out )\n'),
        ("_model/layers.py", "class SkippableLinear", "def unrelated():\n    pass\n\n\nclass SkippableLinear"),
    ],
    "blocks": [
        ("_model/encoders.py", "        return out\n", "        return 1.5 * out\n"),
        ("_model/layers.py", "return F.linear(one_hot", "return 3 * F.linear(one_hot"),
    ],
    "single calls": [("_model/ssmax.py", "return q * scales", "return 2 * q * scales")],
    "renamed": [("**/*.py", "._model", "._network")],
}


@pytest.mark.parametrize("change", TABICL_EDITS)
def test_changed_tabicl_falls_back_to_the_next_depth(change, tmp_path):
    package_directory = create_edited_copy(tabicl, tmp_path, TABICL_EDITS[change])
    if change == "renamed":
        (package_directory / "_model").rename(package_directory / "_network")
    checkpoint = libraries.create_tabicl_estimator(
        sizes=dict(col_num_blocks=1, row_num_blocks=1, icl_num_blocks=2)
    ).model_path
    script = (
        "import tabicl; "
        f"print(check_parity(tabicl.TabICLClassifier(1, model_path={str(checkpoint)!r}, device='cpu')).depth)"
    )
    output = run_python("-c", COMPARE_SCRIPT + script, cwd=tmp_path).stdout
    assert output.strip() == {"renamed": "single calls"}.get(change, change)


def test_change_in_one_tabpfn_architecture_does_not_affect_others(tmp_path):
    create_edited_copy(
        tabpfn,
        tmp_path,
        [("architectures/tabpfn_v2_5.py", "return self.out_projection(", "return -self.out_projection(")],
    )
    script = (
        "from tests.adapters.test_estimators import create_tabpfn\n"
        "print([check_parity(create_tabpfn(v, device='cpu')).depth for v in ('v2_5', 'v3')])"
    )
    assert run_python("-c", COMPARE_SCRIPT + script, cwd=tmp_path).stdout.strip() == "['single calls', 'blocks']"
