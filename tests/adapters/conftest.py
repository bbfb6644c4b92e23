import pytest

from tfm.engine import profitability


@pytest.fixture(autouse=True)
def zero_block_thresholds(request, monkeypatch):
    if "real_thresholds" not in request.fixturenames:
        monkeypatch.setattr(profitability, "MIN_UNFUSED_BLOCK_FLOPS", {2: 0, 4: 0})


@pytest.fixture
def real_thresholds():
    """Keep the default thresholds, at which small blocks without a fused kernel fall back to the library."""
