"""A library and its adapter, both outside tfm."""

import importlib
import sys

import pytest
import torch

import tfm
from tests.helpers import run_python
from tfm.adapters import register_adapter, registry

LIBRARY = """
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True)

    def forward(self, x, source):
        return x + self.attention(x, source, source)[0]

class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = nn.ModuleList([Block(), Block()])

    def forward(self, x, context_rows):
        for block in self.tower:
            x = block(x, x[:, :context_rows])
        return x
"""

ADAPTER = """
import toy_library
from tfm.adapters import LibraryAdapter
from tfm.adapters.source_guard import SourceGuard, qualify_names
from tfm.adapters.library import NetworkAdapter, Roles
from tfm.adapters.patch_types import ModulePatch, create_block_backend
from tfm.runtime import library_calls, extraction
from tfm.runtime.spec_cache import cache_spec
from tfm.runtime.shapes import Shape

@cache_spec
def extract_spec(module):
    return extraction.extract_multihead(module.attention)

def run_block(module, x, source):
    block = extract_spec(module)
    return library_calls.run_block(create_block_backend(block, x, source.shape[-2]), block, x, source)

GUARD = SourceGuard(__file__, qualify_names(toy_library, "Block.forward"))
NETWORK = NetworkAdapter(
    lambda network: Roles(icl_blocks=network.tower),
    {"forward": lambda network, x, context_rows: (Shape.from_table(x, context_rows), False)},
)
PATCH = ModulePatch(toy_library.Block, {"forward": run_block}, extract_spec, GUARD)
ADAPTER = LibraryAdapter("toy_library", "toy-library", lambda: [PATCH], {"Network": NETWORK})
"""


@pytest.fixture
def adapter_module(tmp_path, monkeypatch):
    (tmp_path / "toy_library.py").write_text(LIBRARY)
    (tmp_path / "toy_adapter.py").write_text(ADAPTER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_adapters", registry._adapters.copy())
    yield importlib.import_module("toy_adapter")
    del sys.modules["toy_adapter"], sys.modules["toy_library"]


def test_registered_adapter_gets_blocks_source_guards_and_progress(adapter_module):
    register_adapter(adapter_module.ADAPTER)
    network, x, fractions = adapter_module.toy_library.Network(), torch.randn(2, 30, 32), []
    expected = network(x, 20)
    assert "toy_library.Block.forward differs" in str(tfm.explain(tfm.accelerate(network)))
    adapter_module.GUARD.record("1.0")
    with tfm.progress(lambda stage, done, total: fractions.append(done / total)):
        torch.testing.assert_close(network(x, 20), expected)
    assert tfm.explain(network).calls == {"ran on the runtime": 2}
    assert 0.5 in fractions and fractions[-1] == 1
    with pytest.raises(ValueError, match="'toy_library' has an adapter already"):
        register_adapter(adapter_module.ADAPTER)


def test_entry_point_registers_an_adapter_in_every_process(adapter_module, tmp_path):
    adapter_module.GUARD.record("1.0")
    (metadata := tmp_path / "toy_library-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-library\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[tfm.adapters]\ntoy_library = toy_adapter:ADAPTER\n")
    script = "import tfm, toy_library; print(tfm.explain(tfm.accelerate(toy_library.Network())))"
    output = run_python("-c", script, cwd=tmp_path).stdout
    assert "yes, as blocks" in output and "toy_library 1.0" in output
