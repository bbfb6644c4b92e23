import json

import pytest

import tfm
from tests.helpers import create_small_tabicl, create_table, get_torchrun_arguments, run_python


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_match_single_process_and_propagate_errors(ranks):
    output = run_python(
        *get_torchrun_arguments(ranks), "-m", "tests.distributed_worker", TRITON_INTERPRET=str(int(ranks == 2))
    ).stdout
    assert output.count("passed") == ranks


def test_bench_under_torchrun(tmp_path):
    options = ["--rows=40", "--columns=2", "--device=cpu", "--repeats=1", "--json", tmp_path / "ranks.json"]
    run_python(*get_torchrun_arguments(2), "-m", "--", "tfm", "bench", *options)
    rows = json.loads((tmp_path / "ranks.json").read_text())["rows"]
    assert [row["rank"] for row in rows] == [0, 1]
    assert all(min(row["seconds"], row["peak_bytes"], row["sent_bytes"]) > 0 for row in rows)


def test_predict_requires_process_group():
    x, y = create_table()
    with pytest.raises(RuntimeError, match="torchrun"):
        tfm.distributed.predict(create_small_tabicl(), x[:20], y, x[20:])
