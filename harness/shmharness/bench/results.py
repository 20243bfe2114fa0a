"""The cases of a benchmark, and their results."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

OURS, GLOO = "shmtransport", "Gloo"
Progress = Callable[[str], None]


@dataclass(frozen=True)
class Case:
    """One thing that a benchmark measures.

    Attributes:
        name: The title of its row, which `--only` matches.
        pattern: Whether it is shown as a time, as bytes or operations per second, or as the
            share of one CPU that it takes.
        message_bytes: The size of each message or tensor.
        batch: The number of operations that are timed together.
        contenders: The names of what is compared, with `OURS` among them.
        ranks: The number of processes.
        cpus: The number of CPUs to which those processes are confined.
        floor: The contender that does not communicate, if the case has one.
    """

    name: str
    pattern: Literal["latency", "stream", "rate", "load"]
    message_bytes: int
    batch: int
    contenders: tuple[str, ...]
    ranks: int = 2
    cpus: int = 2
    floor: str = ""

    @property
    def unit(self) -> str:
        """The unit of `figure`."""
        return {"latency": "µs", "stream": "GB/s", "rate": "k/s", "load": "% CPU"}[self.pattern]

    def figure(self, seconds: float) -> float:
        """Convert the time of one operation to the figure that is shown."""
        if self.pattern == "load":
            return 100 * seconds
        if self.pattern == "rate":
            return 1e-3 / seconds
        return seconds * 1e6 if self.pattern == "latency" else self.message_bytes / seconds / 1e9


@dataclass(frozen=True)
class CaseResult:
    """The time of one operation in one case, for each contender and round."""

    case: Case
    seconds: dict[str, list[float]]  # by contender, one for each round

    def figure(self, contender: str) -> float:
        """Return a contender's median over the rounds, in the case's unit."""
        return self.case.figure(statistics.median(self.seconds[contender]))

    def ratios(self, baseline: str) -> list[float]:
        """Return how many times faster than a baseline we were in each round, in rising order."""
        pairs = zip(self.seconds[baseline], self.seconds[OURS], strict=True)
        return sorted(theirs / ours for theirs, ours in pairs)

    def removed(self, baseline: str) -> float:
        """Return the share of a baseline's time above the floor that we save, over the medians."""
        theirs, ours, floor = map(self.figure, (baseline, OURS, self.case.floor))
        return (theirs - ours) / (theirs - floor)


@dataclass(frozen=True)
class BenchmarkResult:
    """Everything that one run of a benchmark measured, and what it could not."""

    cases: list[CaseResult]
    idle_percent: dict[str, float]  # of one CPU, by contender
    missing: dict[str, str]  # what was not measured, with the reason or the way to install it


Sample = tuple[Case, str, float]  # a contender's seconds for one operation


def measure_rounds(
    cases: Sequence[Case],
    rounds: int,
    on_progress: Progress,
    run_round: Callable[[int, Progress], Iterable[Sample]],
) -> list[CaseResult]:
    """Call `run_round` with each round's number, and return the cases that it has samples of."""
    seconds: dict[Case, dict[str, list[float]]] = {case: {} for case in cases}

    def report(job: str) -> None:
        on_progress(f"round {number + 1} of {rounds}: {job}")

    for number in range(rounds):
        for case, contender, sample in run_round(number, report):
            seconds[case].setdefault(contender, []).append(sample)
    return [CaseResult(case, samples) for case, samples in seconds.items() if samples]


def from_rounds(
    cases: Sequence[Case],
    rounds: dict[str, list[list[float]]],
    missing: dict[str, str],
) -> BenchmarkResult:
    """Build a result from each contender's rounds.

    A round is a list with the seconds of each case, followed by the idle percentage.
    """
    measured = [
        CaseResult(
            case, {name: [each[index] for each in samples] for name, samples in rounds.items()}
        )
        for index, case in enumerate(cases)
    ]
    idle = {
        name: statistics.median(each[-1] for each in samples) for name, samples in rounds.items()
    }
    return BenchmarkResult(measured, idle, missing)
