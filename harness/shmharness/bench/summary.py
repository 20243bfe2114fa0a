"""A benchmark's figures, as data and as a table."""

import statistics
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from shmharness.bench.cases import IDLE_TARGET_PERCENT, OURS
from shmharness.bench.pipe import Measured, missing_peers


def summarise(name: str, measured: list[Measured], idle_percent: float) -> dict[str, Any]:
    cases = [
        {
            "case": result.case.name,
            "unit": result.case.unit,
            "ours": result.figure(OURS),
            "peers": [_compare(result, peer) for peer in result.seconds if peer != OURS],
        }
        for result in measured
    ]
    return {
        "format": 1,
        "benchmark": name,
        "cases": cases,
        "idle_percent": idle_percent,
        "missing_peers": missing_peers(),
    }


def _compare(result: Measured, peer: str) -> dict[str, Any]:
    ratios = result.ratios(peer)
    return {
        "peer": peer,
        "figure": result.figure(peer),
        "ratio": statistics.median(ratios),
        "ratio_range": [ratios[0], ratios[-1]],
        "target": result.case.targets.get(peer),
    }


def show(results: dict[str, Any], console: Console) -> None:
    table = Table("Case", "Ours", "Peer", "Theirs", "Ratio (range)", "Target", box=box.SIMPLE_HEAD)
    for case in results["cases"]:
        lead = [case["case"], f"{case['ours']:.3g} {case['unit']}"]
        for peer in case["peers"]:
            low, high = peer["ratio_range"]
            target = peer["target"]
            table.add_row(
                *lead,
                peer["peer"],
                f"{peer['figure']:.3g} {case['unit']}",
                f"{peer['ratio']:.3g}x ({low:.3g}-{high:.3g})",
                f"{target:g}x {_outcome(peer['ratio'] >= target)}" if target else "",
            )
            lead = ["", ""]
    idle = results["idle_percent"]
    idle_target = f"{IDLE_TARGET_PERCENT:g}% {_outcome(idle < IDLE_TARGET_PERCENT)}"
    table.add_row("idle receiver", f"{idle:.2f}% CPU", "", "", "", idle_target)
    console.print(table)
    for peer, remedy in results["missing_peers"].items():
        console.print(f"{peer} was not measured: {remedy}")


def _outcome(met: bool) -> str:
    return "[green]met[/]" if met else "[red]missed[/]"
