"""Rewrites the docs' tables and plot from `bench/results`: `python -m bench.pages`.

A table goes between `<!-- record: PATTERN -->` and `<!-- end -->`, and shows every record that matches.
The other markers are `headline` and `api`.
"""

import json
import re
from pathlib import Path

from bench.api_reference import render_reference
from tfm.benchmark import records
from tfm.benchmark.plots import plot_scaling

ROOT = Path(__file__).parent.parent
RESULTS, DOCS = ROOT / "bench" / "results", ROOT / "docs"
IMAGES = DOCS / "images"
HIDDEN_BENCH_COLUMNS = ("job", "weights", "rows", "columns", "rows_per_second", "first_call_seconds")
HEADLINE_PROCESSOR = "cpu-intel-xeon-6-85"


def _render_record(path: Path) -> str:
    record = json.loads(path.read_text())
    environment, method = record["environment"], record["method"]
    method = method.replace("seeded weights, ", "")  # the docs state this once
    versions = environment["versions"]
    machine = f"{environment['hardware']}, {environment['threads']} threads, torch {versions['torch']}"
    if environment["device"] == "cuda":
        machine = f"{environment['hardware']}, torch {versions['torch']}, Triton {versions['triton']}"
    caption = method if "not run" in method or "not timed" in method else f"{method}; {machine}"
    hidden = HIDDEN_BENCH_COLUMNS if path.stem.endswith(("-bench", "-scaling")) else ()
    rows = [{name: value for name, value in row.items() if name not in hidden} for row in record["rows"]]
    return f"{records.format_markdown(rows)}\n\n*{caption} ([record](../bench/results/{path.name}))*"


def _find_records(results: Path, pattern: str) -> list[Path]:
    return sorted(results.glob(f"{pattern}.json"))


def _render_headline(results: Path) -> str:
    record = json.loads((results / f"{HEADLINE_PROCESSOR}-bench.json").read_text())
    rows = [
        {"library": ours["model"], "without_seconds": stock["seconds"], "with_tfm_seconds": ours["seconds"]}
        | {
            "speed_up": ours["speed_up"],
            "peak_without_bytes": stock["peak_bytes"],
            "peak_with_bytes": ours["peak_bytes"],
        }
        for stock, ours in zip(record["rows"][::2], record["rows"][1::2], strict=True)
    ]
    machine = f"{record['environment']['hardware']}, {record['environment']['threads']} threads"
    return (
        f"{records.format_markdown(rows)}\n\n*{record['rows'][0]['table']} (context + query rows × columns); {machine}*"
    )


def render_page(page: str, results: Path = RESULTS) -> str:
    def replace_record(match: re.Match[str]) -> str:
        sections = [_render_record(path) for path in _find_records(results, match[1])] or ["Not measured."]
        return "\n\n".join([f"<!-- record: {match[1]} -->", *sections, "<!-- end -->"])

    def replace_marker(match: re.Match[str]) -> str:
        renderers = {"headline": _render_headline, "api": lambda _: render_reference()}
        return "\n\n".join([f"<!-- {match[1]} -->", renderers[match[1]](results), "<!-- end -->"])

    page = re.sub(r"<!-- (headline|api) -->.*?<!-- end -->", replace_marker, page, flags=re.DOTALL)
    return re.sub(r"<!-- record: (\S+) -->.*?<!-- end -->", replace_record, page, flags=re.DOTALL)


def main() -> None:
    for page in (ROOT / "README.md", *DOCS.glob("*.md")):
        page.write_text(render_page(page.read_text(encoding="utf-8")), encoding="utf-8")
    record = json.loads((RESULTS / f"{HEADLINE_PROCESSOR}-scaling.json").read_text())
    rows = [row | {"model": "TabICLv2"} for row in record["rows"]]
    plot_scaling(rows, f"TabICLv2's network on {record['environment']['hardware']}").savefig(
        IMAGES / "scaling.png", dpi=80
    )


if __name__ == "__main__":
    main()
