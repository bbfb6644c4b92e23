"""The docs' examples run, their tables match the records, and imports follow the documented layering."""

import ast
import re
from functools import partial

import pytest

from bench import pages
from tests.helpers import ROOT, get_torchrun_arguments, run_python
from tfm.benchmark import libraries

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
]


@pytest.fixture
def seeded_libraries(monkeypatch):
    """Replace the released checkpoints that the examples request with seeded weights."""
    import sdm
    import tabicl
    import tabpfn

    small = dict(sizes=dict(icl_num_blocks=1), n_estimators=1, device="cpu")
    for name, classification in (("TabICLClassifier", True), ("TabICLRegressor", False)):
        estimator = libraries.create_tabicl_estimator(classification, **small)
        monkeypatch.setattr(tabicl, name, estimator.set_params)
    estimator = libraries.create_tabpfn_estimator("v3", sizes=dict(nlayers=1), n_estimators=1, device="cpu")
    monkeypatch.setattr(tabpfn, "TabPFNClassifier", estimator.set_params)
    monkeypatch.setattr(sdm.models, "TabICLv2", partial(sdm.models.TabICLv2, pretrained=False))


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code, tmp_path, monkeypatch, request):
    if code.startswith("# torchrun"):
        (tmp_path / "example.py").write_text(code + "print(logits.shape)")
        assert (
            run_python(*get_torchrun_arguments(2), tmp_path / "example.py", CUDA_VISIBLE_DEVICES="").stdout.count(
                "[20, 10]"
            )
            == 2
        )
        return
    import tfm.adapters.sdm
    import tfm.adapters.tabpfn

    if "accelerate" in code:
        request.getfixturevalue("seeded_libraries")
    monkeypatch.chdir(tmp_path)
    with tfm.ops.trace() as steps:
        exec(code, namespace := {})
    assert steps or namespace["steps"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_match_the_records_and_links_resolve(page):
    text = page.read_text(encoding="utf-8")
    assert pages.render_page(text) == text, "run `make docs`"
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], (name, anchor)


def test_settings_page_lists_every_variable():
    source = "".join(
        path.read_text(encoding="utf-8") for name in ("tfm", "kernels") for path in (ROOT / name).rglob("*.py")
    )
    page = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
    assert set(re.findall(r"\bTFM_[A-Z_]+", source)) == set(re.findall(r"\bTFM_[A-Z_]+", page))


LAYERS = [
    ["tfm_kernels", "extras", "storage", "tolerance"], ["engine"], ["ops"], ["runtime", "preprocessing"],
    ["nn"], ["models"],
    ["adapters", "classifier"], ["distributed", "pretrain"], ["benchmark"], ["verification", "serving"],
    ["cli"], ["__main__"],
]  # fmt: skip


def test_imports_follow_layer_order():
    layer_index = {name: index for index, names in enumerate(LAYERS) for name in names}

    def get_layer(module):
        return module.removeprefix("tfm.").split(".")[0]

    for path in [*(ROOT / "tfm").rglob("*.py"), *(ROOT / "kernels").rglob("*.py")]:
        importer = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom) and importer != "__init__":
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported = {
                    get_layer(prefix + alias.name) for alias in node.names if (prefix + alias.name).startswith("tfm")
                }
                assert all(layer_index.get(name, -1) < layer_index[importer] for name in imported - {importer}), path
