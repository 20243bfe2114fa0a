"""The format of results.json, from which every report is rendered.

The field names here and in `model` are the file's keys, so renaming one breaks stored results.
"""

import collections
import json
import reprlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from shmharness.container.faults.registry import FAULTS
from shmharness.container.peers.registry import PEERS
from shmharness.diagnose.findings import CAUSES
from shmharness.model import adapters
from shmharness.model.cell import Cell, Conditions
from shmharness.model.commit import UNKNOWN
from shmharness.model.outcome import NEEDS_DOCKER, Ending, Outcome, Verdict
from shmharness.util import limits
from shmharness.util.errors import CannotRunError

FORMAT = 1
FILE_NAME = "results.json"
_MAX_BYTES = 128 << 20
_MAX_VALUES, _MAX_CELLS = 4_000_000, 100_000
_VARIABLES = pydantic.TypeAdapter(dict[str, str])

# Worst first.
VERDICTS: tuple[Verdict, ...] = ("fail", "unknown", "not-run", "pass")
QUARANTINED = "quarantined"
STATUSES = ("fail", "unknown", "not-run", QUARANTINED, "pass")


@dataclass
class Run:
    """One execution of a cell."""

    seed: int
    outcome: Outcome
    seconds: float = 0.0
    folder: str = ""  # the directory of its logs, relative to results.json
    commands: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # from the engine
    image: str | None = None  # the value of `matrix --image`
    node: str | None = None  # where a cluster ran it
    replay_options: list[str] = field(default_factory=list)  # that choose that cluster


class _Model(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(allow_inf_nan=False)


class CellResult(_Model):
    """All runs of one cell. The fields before `spec` summarise them, mostly from the worst run."""

    id: Annotated[str, pydantic.Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._+-]*$")]  # goes into paths
    conditions: Conditions
    observed: Annotated[dict[Literal["shm_size"], int | None], pydantic.Field(min_length=1)]
    expected: str | None
    predicted: str | None = None
    selected: str | None
    verdict: Verdict
    outcome: Ending | None = None  # this and `peak_bytes` are set only for a user's command
    peak_bytes: int | None = None
    failure_rate: float | None
    warnings: list[str]
    quarantine: str | None = None  # the reason, from `matrix --quarantine`
    spec: Cell
    runs: Annotated[list[Run], pydantic.Field(min_length=1, fail_fast=True)]

    @pydantic.model_validator(mode="after")
    def _check_names_are_known(self) -> "CellResult":
        _VARIABLES.validate_python(self.spec.conditions.docker.get("environment", {}))
        causes = {each.cause for run in self.runs for each in run.outcome.findings}
        names = ({self.spec.fault}, FAULTS), ({self.spec.peer}, PEERS), (causes, CAUSES)
        if unknown := [name for used, known in names for name in used - {None, *known}]:
            raise ValueError(f"this release does not know {unknown[0]!r}")
        return self

    @classmethod
    def of(cls, cell: Cell, runs: list[Run]) -> "CellResult":
        """Return the result for a cell and its runs, with the summary fields filled in."""
        outcome = _worst(runs).outcome
        verdicts = [run.outcome.verdict for run in runs if run.outcome.verdict != "not-run"]
        use = outcome.shm_use
        size = outcome.containers[0].shm_size if outcome.containers else use.size if use else None
        return cls(
            id=cell.id,
            conditions=cell.conditions,
            observed={"shm_size": size},
            expected=None if cell.expect in ("none", adapters.ANY_TRANSPORT) else cell.expect,
            predicted=None if outcome.predicted == "none" else outcome.predicted,
            selected=outcome.connections[0].transport if outcome.connections else None,
            verdict=outcome.verdict,
            outcome=outcome.ending,
            peak_bytes=use.peak_bytes if use and cell.conditions.ipc != "host" else None,
            failure_rate=verdicts.count("fail") / len(verdicts) if verdicts else None,
            warnings=[
                *cell.conditions.ignored_settings(),
                *_worst(runs).warnings,
                *dict.fromkeys(warning for run in runs for warning in run.outcome.fallbacks),
                *(f"retried {test}" for run in runs for test in run.outcome.tests_retried),
            ],
            spec=cell,
            runs=runs,
        )

    def in_quarantine(self, reason: str | None) -> "CellResult":
        """Return a copy that is quarantined if there is a reason, and then is never a `pass`."""
        verdict = "unknown" if reason and self.verdict == "pass" else self.verdict
        return self.model_copy(update={"quarantine": reason, "verdict": verdict})

    @property
    def status(self) -> str:
        """What the reports call the cell, which is one of STATUSES."""
        return QUARANTINED if self.quarantine else self.verdict

    @property
    def headline(self) -> str:
        """The first line of the first problem, or "" if there is none."""
        problems = self.worst.outcome.problems
        return str(problems[0]).partition("\n")[0].rstrip(":") if problems else ""

    @property
    def worst(self) -> Run:
        """The first run with the worst verdict."""
        return _worst(self.runs)

    @property
    def is_left_out(self) -> bool:
        """Whether the cell was skipped because it does not apply to its adapter."""
        return any(each.check == adapters.LEFT_OUT for each in self.worst.outcome.problems)

    @property
    def needs_docker(self) -> bool:
        """Whether the cell was skipped only because the engine was not Docker."""
        return any(each.detail.startswith(NEEDS_DOCKER) for each in self.worst.outcome.problems)


def _worst(runs: list[Run]) -> Run:
    return min(runs, key=lambda run: VERDICTS.index(run.outcome.verdict))


def kernels_of(cells: list[CellResult], machines_kernel: str) -> str:
    """Return the kernels that ran the cells. Under gVisor, that is not the machine's."""
    containers = [each for cell in cells for each in cell.worst.outcome.containers]
    kernels = {"gVisor" if each.is_gvisor else machines_kernel for each in containers}
    return "; ".join(sorted(kernels)) or machines_kernel


@dataclass(frozen=True)
class Part:
    """One input of a merge: a run that was merged, or one that is missing."""

    name: str
    verdict: Verdict
    summary: str
    matrix: str | None = None
    shard: tuple[int, int] | None = None
    python: str = ""


@dataclass(frozen=True)
class Sizing:
    """The result of `shmharness size`. If there is no recommendation, the summary says why."""

    peak_bytes: int
    recommended_bytes: int | None
    memory_limit_bytes: int | None
    summary: str
    warnings: list[str]
    peaks: list[int] = field(default_factory=list)  # of each run that counts towards `peak_bytes`
    peaks_by_kind: dict[str, int] = field(default_factory=dict)


class Results(_Model):
    """The whole of results.json."""

    format: Literal[1] = 1
    engine: str
    engine_note: str
    matrix: str
    shard: tuple[int, int] = (1, 1)
    python: str = ""
    # A merge lists each different value of these three.
    commit: str = UNKNOWN
    version: str = UNKNOWN
    kernel: str = UNKNOWN
    started: str
    seconds: float
    cells: Annotated[list[CellResult], pydantic.Field(fail_fast=True)]
    parts: Annotated[list[Part], pydantic.Field(fail_fast=True)] = []
    sizing: Sizing | None = None

    @pydantic.computed_field  # type: ignore[prop-decorator]
    @property
    def seed(self) -> int | None:
        """The seed of every cell's first run, or None if they differ."""
        seeds = {cell.runs[0].seed for cell in self.cells}
        return seeds.pop() if len(seeds) == 1 else None

    @property
    def origin(self) -> dict[str, str]:
        """What was tested and where, for every report to show."""
        seeds = sorted({cell.runs[0].seed for cell in self.cells})
        tested = sorted({cell.spec.adapter for cell in self.cells} - {adapters.OURS})
        return {
            **({"adapter": "; ".join(tested)} if tested else {}),
            "seed": "; ".join(map(str, seeds)) or UNKNOWN,
            **self.model_dump(include={"commit", "version", "kernel"}),
            "engine": f"{self.engine} ({self.engine_note})",
        }

    @property
    def origin_text(self) -> str:
        """`origin` as one line."""
        return ", ".join(f"{key} {value}" for key, value in self.origin.items())

    @property
    def tally(self) -> str:
        """The counts of verdicts, as in "3 passed, 1 failed"."""
        counts = collections.Counter(cell.status for cell in self.cells)
        words = [f"{counts['pass']} passed", f"{counts['fail']} failed"]
        words += [f"{counts[other]} {other}" for other in STATUSES[1:-1] if counts[other]]
        bad = sum(part.verdict != "pass" for part in self.parts)
        of_parts = f"; {bad} of {len(self.parts)} parts failed or are missing" if bad else ""
        return ", ".join(words) + of_parts

    def to_json(self) -> str:
        """Return the JSON, in ASCII so that no text from a log can act as a terminal code."""
        return json.dumps(self.model_dump(), indent=1)

    @property
    def counted(self) -> list[CellResult]:
        """The cells that have to pass: not those in quarantine, or those `conform` left out."""
        may_leave_out = self.matrix == adapters.CONFORM  # nobody asked for those cells
        return [c for c in self.cells if not (c.quarantine or (may_leave_out and c.is_left_out))]

    def exit_status(self, *, ignore_needs_docker: bool = False) -> int:
        """Return 0 if every counted cell passed, 1 if any failed or is unknown, and otherwise 2.

        With `ignore_needs_docker`, those that were skipped for lack of Docker do not count.
        """
        verdicts = {
            cell.verdict for cell in self.counted if not (ignore_needs_docker and cell.needs_docker)
        }
        if verdicts & {"fail", "unknown"}:
            return 1
        return 0 if verdicts == {"pass"} else 2


def read(directory: Path) -> Results:
    """Read and validate the results.json in a directory.

    Raises CannotRunError if it is missing or invalid, or its subclass LimitError if it is too
    large.
    """
    path = directory / FILE_NAME
    try:
        document = _parse(path)
        if isinstance(document, dict) and document.get("format") != FORMAT:
            found = reprlib.repr(document.get("format"))
            raise CannotRunError(f"{path} has format {found}, and this release reads {FORMAT}")
        return Results.model_validate(document)
    except FileNotFoundError:
        raise CannotRunError(f"{path} does not exist; give the --out directory of a run") from None
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        why = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
    except ValueError as error:
        why = str(error)
    raise CannotRunError(f"{path} is not a results file: {why}")


def _parse(path: Path) -> Any:
    content = limits.read_bytes(path, _MAX_BYTES)
    if content.count(b",") + content.count(b"[") + content.count(b"{") > _MAX_VALUES:
        raise limits.LimitError(f"{path} has more than the limit of {_MAX_VALUES} values")
    try:
        document = json.loads(content)
    except RecursionError:
        raise limits.too_deep(path) from None
    limits.check_nesting(document, path)
    cells = document.get("cells") if isinstance(document, dict) else None
    if isinstance(cells, list) and len(cells) > _MAX_CELLS:
        raise limits.LimitError(f"{path} has more than the limit of {_MAX_CELLS} cells")
    return document
