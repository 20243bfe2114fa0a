"""Formats the facts as the table at the top of doctor's output."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from shmharness.diagnose.doctor.facts import WORKS, Facts, Usage
from shmharness.diagnose.doctor.rules import (
    describe_file,
    describe_kinds,
    describe_limit,
    describe_refuser,
)
from shmharness.util.sizes import amount
from shmharness.util.text import hanging, terminal_width

_FILES_SHOWN = _HOLDERS_SHOWN = 5


def summarise(facts: Facts, transport: str | None, first: Sequence[tuple[str, str]] = ()) -> str:
    """Return the table, with the predicted transport and the checks that were not made."""
    rows = [
        *first,
        ("sandbox", "gVisor, where a pipe or a store needs a key" * facts.is_gvisor),
        *_shm(facts),
        *_totals(facts),
        *_limits(facts),
        *_probe_results(facts),
        ("a pipe would get", transport or "none"),
    ]
    rows += [("not checked", what) for what in facts.unchecked]
    return "\n".join(hanging(f"{label:18}", text, terminal_width()) for label, text in rows if text)


def _join(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def _shm(facts: Facts) -> Iterator[tuple[str, str]]:
    shm = facts.shm
    if not shm:
        yield "/dev/shm", facts.shm_owner or "not known" if facts.has_shm else "missing"
        return
    yield (
        "/dev/shm",
        _join(
            amount(shm.size) if shm.size else "no size of its own",
            shm.free is not None and f"{amount(shm.free)} free",
            facts.unlinked_bytes and f"{amount(facts.unlinked_bytes)} in unlinked files",
            shm.file_system + (f" ({shm.options})" if shm.options else ""),
            shm.mode is not None and f"mode {shm.mode:o}",
        ),
    )
    for file in facts.files[:_FILES_SHOWN]:
        yield "", describe_file(file)
    if more := len(facts.files[_FILES_SHOWN:]) + facts.files_omitted:
        yield "", f"and {more} smaller files"


def _totals(facts: Facts) -> Iterator[tuple[str, str]]:
    yield "shared memory", describe_kinds(facts.by_kind)
    holders = [holder for holder in facts.holders if any(holder.by_kind.values())]
    for holder in holders[:_HOLDERS_SHOWN]:
        yield "", f"{holder.process} holds {describe_kinds(holder.by_kind)}"
    if more := len(holders[_HOLDERS_SHOWN:]):
        yield "", f"and {more} more processes, which --json lists"


def _limits(facts: Facts) -> Iterator[tuple[str, str]]:
    def usage(limit: int | None, highest: Usage | None) -> str:
        return _join(
            limit and f"limit {limit}", highest and f"{highest.count} in {highest.process}"
        )

    memory = facts.memory
    no_limit = "no cgroup limit" if facts.is_memory_known else "limit not known"
    no_quota = "no quota" if facts.is_cpu_quota_known else "quota not known"
    yield (
        "memory",
        _join(
            f"limit {describe_limit(memory)}" if memory else no_limit,
            memory and memory.used is not None and f"{amount(memory.headroom)} left",
            facts.oom_kills is not None and f"{facts.oom_kills} OOM kills",
        ),
    )
    if memory and memory.charged_elsewhere > memory.limit // 50:  # the counters lag a little
        files = f"{amount(memory.charged_elsewhere)} in /dev/shm"
        yield "", f"counting {files} from another container, as a pod's limit does"
    yield (
        "CPU",
        _join(
            facts.cpus and f"{facts.cpus} of the host's {facts.host_cpus}",
            f"quota {facts.cpu_quota:g}" if facts.cpu_quota else no_quota,
        ),
    )
    yield "open files", usage(facts.open_files_limit, facts.most_descriptors)
    yield "mappings", usage(facts.max_map_count, facts.most_mappings)
    yield "somaxconn", _join(facts.somaxconn)


def _probe_results(facts: Facts) -> Iterator[tuple[str, str]]:
    for label, result in (
        ("shm_open", facts.shm_trial),
        ("memfd", facts.memfd_trial),
        ("POSIX semaphores", facts.semaphore_trial),
    ):
        yield label, _describe_result(result)
    refuser = f": {describe_refuser(facts)} refuses it" if facts.vm_read_refuser else ""
    yield "process_vm_readv", _describe_result(facts.vm_read_trial) + refuser


def _describe_result(result: str | None) -> str:
    return "" if not result else WORKS if result == WORKS else f"fails ({result})"
