"""The text and table rows that the reports share."""

import collections
import dataclasses
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from shmharness.container.faults.registry import FAULTS
from shmharness.diagnose.findings import Finding
from shmharness.diagnose.fixes import memory_settings, shm_size_settings
from shmharness.host import build
from shmharness.host.report.failures import worst_first
from shmharness.host.results.results_json import CellResult, Part, Sizing
from shmharness.model import adapters
from shmharness.model.cell import Cell, Conditions
from shmharness.model.outcome import CaseResult
from shmharness.util.sizes import amount, format_size
from shmharness.util.text import as_text, shell_line

CELL_HEADINGS = ("Cell", "/dev/shm", "Expected", "Predicted", "Selected", "Verdict", "Evidence")
NARROW_HEADINGS = ("Cell", "Transport", "Verdict", "Evidence")
COMMAND_HEADINGS = ("Cell", "/dev/shm", "Peak", "Outcome", "Verdict", "Evidence")
PART_HEADINGS = ("Part", "Shard", "Python", "Verdict", "Evidence")

_SIZES = ("shm_size", "donor_shm_size", "memory", "pod_memory")


def describe_conditions(conditions: Conditions) -> str:
    """Return the conditions that differ from the defaults, as in "shm_size=1m read_only"."""
    defaults = dataclasses.asdict(Conditions())
    words: list[str] = []
    for key, value in dataclasses.asdict(conditions).items():
        if key == "docker":
            words += (f"{option}={setting}" for option, setting in value.items())
        elif value != defaults[key]:
            shown = format_size(value) if key in _SIZES else value
            words.append(key if value is True else f"{key}={shown}")
    return " ".join(words) or "defaults"


def describe_workload(cell: Cell) -> str:
    """Return a short name for what the cell runs, with its fault."""
    if cell.runs_command:
        size = f"messages of {format_size(cell.message_size)}" if cell.peer else "command"
        return f"{size}, {cell.fault} at {cell.fault_at:g} s" if cell.fault else size
    if cell.suite == "model":
        return f"{cell.workload}, model"
    if cell.workload != "pipe":
        return ", ".join(filter(None, [cell.workload, cell.fault]))
    return f"rpc, channel {cell.channel}" if cell.stock_transport else cell.fault or cell.suite


def observed_shm(cell: CellResult) -> str:
    """Return the size of /dev/shm that the cell saw, "none" if it had none, or "" if unknown."""
    size = cell.observed["shm_size"]
    if size is None and not cell.worst.outcome.containers:
        return "none" if cell.outcome and cell.conditions.ipc == "none" else ""
    if size is None:
        return "none"
    return format_size(size) if size < 1 << 30 else f"{size / (1 << 30):.3g}g"


def evidence(cell: CellResult) -> str:
    """Return what supports the verdict, such as the counts of tests, faults and messages."""
    outcome = cell.worst.outcome
    if cell.needs_docker:
        return outcome.problems[0].detail
    if cell.is_left_out:
        return "left out"
    counts = {
        "test": len(outcome.cases) if outcome.ending else outcome.tests_passed,
        "fault": sum(fault.fired for fault in outcome.faults),
        "message": outcome.messages_checked,
    }
    words = [f"{count} {thing}{'s' * (count != 1)}" for thing, count in counts.items() if count]
    omitted = ["check" if each.group == adapters.CHECKS else "test" for each in _skipped(cell)]
    for thing, count in collections.Counter(omitted).items():
        words.append(f"{count} {thing}{'s' * (count != 1)} left out")
    listed = {"skipped by PyTorch": outcome.tests_skipped, "retried": outcome.tests_retried}
    words += [f"{len(tests)} {how}" for how, tests in listed.items() if tests]
    words += [
        f"{count / 1e6:.1f} MB on {name}" for name, count in outcome.bytes_by_transport.items()
    ]
    if outcome.ending:
        statuses = collections.Counter(case.status for case in outcome.cases)
        others = {"failed": statuses["failure"] + statuses["error"], "skipped": statuses["skipped"]}
        words += [f"{count} {how}" for how, count in others.items() if count]
        words += [f"{each.cause} ({each.confidence})" for each in outcome.findings[:1]]
        words += [f"exit {outcome.exit_code}"] if outcome.exit_code else []
        words += [outcome.last_line] if cell.spec.peer and outcome.ending == "ok" else []
    if len(cell.runs) > 1 and cell.failure_rate is not None:
        failed = sum(run.outcome.verdict == "fail" for run in cell.runs)
        words.append(f"{failed} of {len(cell.runs)} runs failed ({cell.failure_rate:.0%})")
    if cell.quarantine:
        words.append(f"{outcome.verdict} in quarantine: {cell.quarantine}")
    return ", ".join(words)


def _skipped(cell: CellResult) -> list[CaseResult]:
    """Return the tests and checks that do not apply to the cell's adapter."""
    cases = () if cell.spec.adapter == adapters.OURS else cell.worst.outcome.cases
    return [case for case in cases if case.status == "skipped"]


def left_out(cells: Sequence[CellResult]) -> list[str]:
    """Return a line for each reason why cells, tests or checks were left out, which names them."""
    names: dict[str, list[str]] = collections.defaultdict(list)
    for cell in cells:
        if cell.is_left_out:
            names[cell.headline.removeprefix(f"{adapters.LEFT_OUT}: ")].append(cell.id)
        for case in _skipped(cell):
            names[case.message].append(case.name)
        if cell.spec.tests:
            names[f"they do not match -k {cell.spec.tests!r}"].append(f"other tests of {cell.id}")
    return [f"{', '.join(dict.fromkeys(each))}: {reason}" for reason, each in names.items()]


def warnings(cells: Sequence[CellResult]) -> list[str]:
    """Return a line for each different warning, with the cells that have it."""
    return grouped({cell.id: cell.warnings for cell in cells})


def grouped(warnings_by_id: Mapping[str, list[str]]) -> list[str]:
    """Like `warnings`, for cells that have no result yet."""
    ids: dict[str, list[str]] = {}
    for name, found in warnings_by_id.items():
        for warning in found:
            ids.setdefault(warning, []).append(name)
    return [f"{', '.join(each)}: warning: {warning}" for warning, each in ids.items()]


def command_findings(cell: CellResult) -> list[Finding]:
    """Return the findings about a user's command, or none for any other kind of cell."""
    return cell.worst.outcome.findings if cell.spec.command or cell.spec.image else []


def _selected(cell: CellResult) -> str:
    return cell.selected or ("none" if cell.worst.outcome.connections else "")


def _narrow_row(cell: CellResult) -> list[str]:
    return [cell.id, _selected(cell), cell.status, evidence(cell)]


def _cell_row(cell: CellResult) -> list[str]:
    transports = [cell.spec.expect, cell.worst.outcome.predicted or "", _selected(cell)]
    return [cell.id, observed_shm(cell), *transports, cell.status, evidence(cell)]


def _command_row(cell: CellResult) -> list[str]:
    peak = "" if cell.peak_bytes is None else amount(cell.peak_bytes)
    return [cell.id, observed_shm(cell), peak, cell.outcome or "", cell.status, evidence(cell)]


def tables(
    cells: Sequence[CellResult], *, narrow: bool = False
) -> list[tuple[Sequence[str], list[list[str]]]]:
    """Return the headings and rows of two tables: transport cells, and command cells.

    The worst cells come first. A table with no rows is left out.
    """
    cells = worst_first(cells)
    headings, row = (NARROW_HEADINGS, _narrow_row) if narrow else (CELL_HEADINGS, _cell_row)
    pipes = [row(cell) for cell in cells if not cell.spec.runs_command]
    commands = [_command_row(cell) for cell in cells if cell.spec.runs_command]
    return [each for each in ((headings, pipes), (COMMAND_HEADINGS, commands)) if each[1]]


def sizing_text(sizing: Sizing) -> str:
    """Return the result of `shmharness size`, with settings to paste."""
    lines = [sizing.summary, *(f"Warning: {warning}" for warning in sizing.warnings)]
    if size := sizing.recommended_bytes:
        lines.append(shm_size_settings(size))
    counts = "Shared memory counts against a memory limit."
    if limit := sizing.memory_limit_bytes:
        lines += f"{counts} Those runs had this one:", memory_settings(limit)
    elif size:
        own = "the program's other use, which was not measured"
        lines.append(f"{counts} If you set one, allow {format_size(size)} more than {own}.")
    return "\n".join(lines)


def part_row(part: Part) -> list[str]:
    """Return the row for one part of a merge, in the order of PART_HEADINGS."""
    shard = "{} {}/{}".format(part.matrix, *part.shard) if part.shard else ""
    return [part.name, shard, part.python, part.verdict, part.summary]


def replay_command(out: Path, cell: CellResult) -> str:
    """Return the command that replays the cell, with a comment naming the variables it needs."""
    # Whole paths, because tox runs in another directory and with another PATH than the user's.
    words = [sys.executable, "-Pm", "shmharness", "replay", str(out.absolute()), cell.id]
    words += cell.worst.replay_options
    may_rebuild = build.find_clone() and not (cell.spec.image or cell.worst.image)
    line = shell_line([*words, "--rebuild"] if may_rebuild else words)
    names = " ".join(cell.spec.pass_env).split()  # no line break may end the comment
    return as_text(" ".join([line, " # needs", *names]) if names else line)


def needs_harness(cell: CellResult) -> bool:
    """Return whether the host injects the cell's fault, so that a run by hand lacks it."""
    fault = cell.spec.fault
    return bool(fault and (FAULTS[fault].uses_engine or cell.spec.runs_command))
