"""A benchmark's result as JSON data and as a table. In the JSON, a baseline is called a "peer"."""

import statistics
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from shmharness.bench.results import GLOO, OURS, BenchmarkResult, CaseResult


def summarise(name: str, result: BenchmarkResult) -> dict[str, Any]:
    """Return the data that `--json` prints."""
    cases = [
        {
            "case": each.case.name,
            "unit": each.case.unit,
            "ours": each.figure(OURS),
            "peers": [_compare(each, other) for other in each.seconds if other != OURS],
        }
        for each in result.cases
    ]
    return {
        "format": 1,
        "benchmark": name,
        "cases": cases,
        "idle_percent": result.idle_percent.get(OURS),
        "peers_idle_percent": {
            baseline: percent
            for baseline, percent in result.idle_percent.items()
            if baseline != OURS
        },
        "missing_peers": result.missing,
    }


def _compare(result: CaseResult, baseline: str) -> dict[str, Any]:
    ratios = result.ratios(baseline)
    has_floor = result.case.floor and baseline == GLOO
    return ({"removed": result.removed(baseline)} if has_floor else {}) | {
        "peer": baseline,
        "figure": result.figure(baseline),
        "ratio": statistics.median(ratios),
        "ratio_range": [ratios[0], ratios[-1]],
    }


def show(results: dict[str, Any], console: Console) -> None:
    """Print the data from `summarise` as a table, followed by what was not measured."""
    table = Table("Case", "Ours", "Baseline", "Theirs", "Ratio (range)", box=box.SIMPLE_HEAD)
    for case in results["cases"]:
        lead = [case["case"], _amount(case["ours"], case["unit"])]
        for baseline in case["peers"]:
            low, high = baseline["ratio_range"]
            table.add_row(
                *lead,
                baseline["peer"],
                _amount(baseline["figure"], case["unit"]),
                f"{format_ratio(baseline['ratio'])} ({_rounded(low)}-{_rounded(high)})",
            )
            if "removed" in baseline:
                table.add_row("", "", "", "", f"{baseline['removed']:.0%} removed")
            lead = ["", ""]
    if results["idle_percent"] is not None:
        table.add_row("idle", f"{results['idle_percent']:.2f}% CPU")
    for baseline, percent in results["peers_idle_percent"].items():
        table.add_row("", "", baseline, f"{percent:.2f}% CPU")
    console.print(table)
    for baseline, remedy in results["missing_peers"].items():
        console.print(f"{baseline} was not measured: {remedy}")


def _amount(figure: float, unit: str) -> str:
    if unit == "µs" and figure >= 999.5:
        figure, unit = figure / 1000, "ms"
    return f"{_rounded(figure)} {unit}"


def format_ratio(ratio: float) -> str:
    """Format a ratio, as in "1.5x"."""
    return f"{_rounded(ratio)}x"


def _rounded(figure: float) -> str:
    """Format a number with three significant digits and no exponent."""
    return f"{float(f'{figure:.3g}'):,g}"
