"""The rules that turn facts into findings. They do no I/O.

To add a rule, add a method to `_Rules` and list it in `check`.
"""

from __future__ import annotations

import mmap
import shlex
from collections.abc import Iterator, Sequence

from shmharness.diagnose.doctor.accounting import KINDS
from shmharness.diagnose.doctor.facts import WORKS, Facts, Memory, ShmFile
from shmharness.diagnose.doctor.prediction import share_shm
from shmharness.diagnose.findings import Confidence, Finding, best_first
from shmharness.diagnose.fixes import fix_for, raised_limit
from shmharness.util.sizes import amount

DEFAULT_SIZES = (64 << 20, 64_000 << 10)  # Docker's and Kubernetes's; Podman's
_MOSTLY_FULL, _NEARLY_FULL = 0.7, 0.9
_USUAL_OPEN_FILES, _USUAL_MAP_COUNT, _OLD_SOMAXCONN = 1024, 65530, 128
_NAMED_FILES = 3
_LEAKED_BYTES = 256 << 20  # too much even for a large /dev/shm


def check(facts: Facts, need: int | None = None) -> list[Finding]:
    """Return the findings, best first. `need` is the bytes of shared memory that a job will use."""
    rules = _Rules(facts, need)
    return best_first(
        [
            *rules.ignored_size(),
            *rules.access(),
            *rules.leaks(),
            *rules.detached_segments(),
            *rules.space(),
            *rules.memory(),
            *rules.limits(),
            *rules.other_calls(),
            *rules.cpu(),
        ]
    )


def check_sharing(ends: Sequence[Facts]) -> list[Finding]:
    """Return a finding if there are two ends and they do not share /dev/shm."""
    if len(ends) < 2 or share_shm(ends):
        return []
    evidence = "the two containers do not have the same /dev/shm"
    return [
        Finding(
            "shm-not-shared", "certain", evidence, fix_for("shm-not-shared", ends[0].situation())
        )
    ]


def describe_file(file: ShmFile) -> str:
    """Return a file's size, name and holders, for a message."""
    holders = {
        "here": "held by " + ", ".join(file.holders[:3]) + " and others" * (len(file.holders) > 3),
        "elsewhere": "held by a process that cannot be seen from here",
        "no": "held by no process",
        "unknown": "held by no process that can be seen from here",
    }
    return (
        f"{amount(file.size)} in {file.name!r}{', unlinked' * file.unlinked}, {holders[file.held]}"
    )


def describe_kinds(by_kind: dict[str, int]) -> str:
    """Return the amounts that are not zero, as in "2 MiB in /dev/shm, 1 GiB in memfd"."""
    return ", ".join(f"{amount(size)} in {KINDS[kind]}" for kind, size in by_kind.items() if size)


class _Rules:
    """Each public method is one rule, and yields its findings."""

    def __init__(self, facts: Facts, need: int | None) -> None:
        self._facts = facts
        self._need = need
        self._situation = facts.situation(need)

    def _finding(self, cause: str, confidence: Confidence, evidence: str) -> Finding:
        return Finding(cause, confidence, evidence, fix_for(cause, self._situation))

    def _memory_finding(self, cause: str, confidence: Confidence, evidence: str) -> Finding:
        """Like `_finding`, with another fix if the limit is not the container's own hard limit."""
        memory = self._facts.memory
        is_settable = memory and (
            memory.owner in ("itself", "pod") or self._facts.platform == "kubernetes"
        )
        if not memory or (is_settable and not memory.throttles):
            return self._finding(cause, confidence, evidence)
        where = "as a systemd unit's MemoryHigh" if memory.throttles else "on a pod or a slice"
        target = amount(raised_limit(cause, self._situation) or 0)
        fix = f"Raise that limit to {target}, or use less memory. It is usually set {where}."
        return Finding(cause, confidence, evidence, fix)

    def ignored_size(self) -> Iterator[Finding]:
        """Report a --shm-size that had no effect."""
        facts, asked = self._facts, self._facts.asked_shm_size
        real = facts.shm.size if facts.shm else None
        if not asked or real == asked + -asked % mmap.PAGESIZE:
            return
        if facts.shm_owner or real or not facts.has_shm:
            why = f"{facts.shm_owner} overrides it" if facts.shm_owner else "it was not applied"
            has = f", and /dev/shm has {amount(real)}" if real else ""
            evidence = f"a /dev/shm of {amount(asked)} was asked for, but {why}{has}"
            fix = fix_for("shm-setting-ignored", self._situation._replace(need=asked))
            # The host's is usually the larger, so applying the size could break a job that works.
            if facts.shm_owner and (real >= asked if real else facts.shm_owner == "--ipc host"):
                fix = (
                    f"Remove the size, which has no effect. /dev/shm comes from {facts.shm_owner}."
                )
            elif facts.shm_owner:
                fix = f"Remove {facts.shm_owner}, so that the size applies."
                fix += " Or keep it, and set the size there." * bool(real)
            yield Finding("shm-setting-ignored", "certain", evidence, fix)

    def access(self) -> Iterator[Finding]:
        """Report a /dev/shm that is missing, not writable or not in memory."""
        facts, shm = self._facts, self._facts.shm
        confidence: Confidence = "certain"
        mode = f"mode {shm.mode:o}" if shm and shm.mode is not None else "its mode"
        if not facts.has_shm:
            evidence = "there is no /dev/shm, as with --ipc none"
        elif not shm:
            return
        elif shm.read_only or facts.shm_trial == "EROFS":
            evidence = "/dev/shm is mounted read-only"
        elif facts.shm_trial in ("EACCES", "EPERM"):
            evidence = f"user {facts.uid} may not create files in /dev/shm, which has {mode}"
        elif facts.semaphore_trial not in (None, WORKS, "ENOSPC", "EFBIG", "EMFILE"):
            evidence = f"a POSIX semaphore cannot be created ({facts.semaphore_trial})"
        elif shm.mode is not None and shm.mode & 0o003 != 0o003:
            confidence, evidence = "possible", f"/dev/shm has {mode}, which shuts other users out"
        elif not facts.is_shm_in_memory:
            confidence = "possible"
            evidence = f"/dev/shm is on {shm.file_system}, so what is shared is written to disk"
        else:
            return
        yield self._finding("shm-unavailable", confidence, evidence)

    def leaks(self) -> Iterator[Finding]:
        """Report files that no process holds, if they take a significant part of /dev/shm."""
        facts = self._facts
        size = facts.shm.size if facts.shm else None
        threshold = min(size // 20, _LEAKED_BYTES) if size else _LEAKED_BYTES
        if facts.unheld_bytes < max(threshold, 1):
            return
        largest = [file for file in facts.files if file.held in ("no", "unknown")][:_NAMED_FILES]
        confirmed = [file for file in largest if file.held == "no"]
        share = f" of {amount(size)}" if size else ""
        lines = [
            f"{amount(facts.unheld_bytes)}{share} is in files that no process holds "
            f"({facts.unheld_files} of them); the largest:",
            *map(describe_file, largest),
        ]
        fix = fix_for("shm-leaked", self._situation)
        if paths := [f"/dev/shm/{file.name}" for file in confirmed if file.name.isprintable()]:
            fix += f"\n  In the container: {shlex.join(['rm', *paths])}"
        yield Finding("shm-leaked", "likely" if confirmed else "possible", "\n".join(lines), fix)

    def detached_segments(self) -> Iterator[Finding]:
        """Report System V segments that no process has attached, if they take much memory."""
        facts = self._facts
        threshold = min(facts.memory.limit // 20, _LEAKED_BYTES) if facts.memory else _LEAKED_BYTES
        if facts.detached_bytes >= threshold:
            evidence = (
                f"{amount(facts.detached_bytes)} is in System V segments that no process has "
                f"attached ({facts.detached_segments} of them)"
            )
            fix = (
                "List them with `ipcs -m`, and remove those that nothing will attach again with "
                "`ipcrm -m ID`. Have the program call shmctl(IPC_RMID) once a segment is attached."
            )
            yield Finding("shm-leaked", "possible", evidence, fix)

    def space(self) -> Iterator[Finding]:
        """Report a /dev/shm that is too small for the need, mostly full, or of the default size."""
        facts, shm, need = self._facts, self._facts.shm, self._need
        if not shm or shm.size is None:
            return
        free = shm.size if shm.free is None else shm.free
        state = f"/dev/shm has {amount(free)} free of {amount(shm.size)}"
        if shm.free is None:
            state = f"/dev/shm has {amount(shm.size)}"
        confidence: Confidence = "certain"
        if need is not None and need > free:
            evidence = f"{amount(need)} is needed, and {state}"
        elif shm.free_inodes == 0:
            evidence, need = f"{state}, but it is out of inodes, and takes no more files", None
        elif need is not None:
            return
        elif free < (1 - _NEARLY_FULL) * shm.size:
            confidence, evidence = "likely" if free else "certain", state
        elif shm.size < min(DEFAULT_SIZES):
            confidence = "likely"
            evidence = f"{state}, less than even the default"
            evidence += "; a size with no unit is in bytes" * (shm.size < 1 << 20)
        elif free < (1 - _MOSTLY_FULL) * shm.size:
            confidence, evidence = "possible", f"{state}: it is {1 - free / shm.size:.0%} full"
        elif shm.size in DEFAULT_SIZES:
            confidence = "possible"
            evidence = f"{state}: the default, which a DataLoader, NCCL or vLLM soon outgrows"
        else:
            return
        shortfall = need - free if need else shm.size / 2
        if confidence == "certain" and facts.unheld_bytes >= shortfall:
            confidence = "likely"  # removing the leftovers may be all that it takes
        held = [file for file in facts.files[:_NAMED_FILES] if file.size >= shm.size // 20]
        evidence = "\n".join([evidence, *map(describe_file, held)])
        top = max(facts.holders, key=lambda holder: holder.by_kind["dev_shm"], default=None)
        if top and not held and top.by_kind["dev_shm"] >= shm.size // 20:
            evidence += f"\n{top.process} holds {amount(top.by_kind['dev_shm'])} in smaller files"
        yield self._finding("shm-too-small", confidence, evidence)

    def memory(self) -> Iterator[Finding]:
        """Report OOM kills, and a memory limit that shared memory has reached or could reach."""
        facts, memory, need = self._facts, self._facts.memory, self._need
        is_mostly_shared = bool(memory and (memory.shared or 0) > memory.limit / 2)
        if facts.oom_kills:
            limit = f", whose limit is {amount(memory.limit)}" if memory else ""
            evidence = f"the kernel has made {facts.oom_kills} OOM kills in this cgroup{limit}"
            yield self._memory_finding(
                "oom-kill", "likely" if is_mostly_shared else "certain", evidence
            )
        if not memory:
            return
        state = f"the memory limit of {describe_limit(memory)} has {amount(memory.headroom)} left"
        risk = "a stall" if memory.throttles else "an OOM kill"
        size = (facts.shm.size if facts.shm else None) or 0
        free_bytes = size - ((facts.shm.used if facts.shm else None) or 0)
        is_nearly_full = memory.headroom < (1 - _NEARLY_FULL) * memory.limit
        if need and need > memory.headroom:
            evidence = f"{amount(need)} is needed, and {state}"
            yield self._memory_finding("shm-memory-limit", "certain", evidence)
        elif is_mostly_shared and (is_nearly_full or facts.oom_kills):
            evidence = f"{state}; shared memory takes {amount(memory.shared or 0)} of it"
            confidence: Confidence = "certain" if facts.oom_kills else "likely"
            yield self._memory_finding("shm-memory-limit", confidence, evidence)
        elif need is None and free_bytes > memory.spare and facts.is_shm_in_memory:
            evidence = (
                f"/dev/shm has {amount(free_bytes)} free, but {state}: filling it risks {risk}"
            )
            yield self._memory_finding("shm-memory-limit", "possible", evidence)
        if is_nearly_full and not is_mostly_shared and not facts.oom_kills:
            cause = "shm-memory-limit" if memory.throttles else "oom-kill"
            yield self._memory_finding(cause, "possible", f"{state}, which risks {risk}")

    def limits(self) -> Iterator[Finding]:
        """Report low limits on open files, mappings, file size and the listen backlog."""
        facts, cause = self._facts, "fd-or-map-limit"
        for what, highest, limit, usual in (
            ("open files", facts.most_descriptors, facts.open_files_limit, _USUAL_OPEN_FILES),
            ("mappings", facts.most_mappings, facts.max_map_count, _USUAL_MAP_COUNT),
        ):
            if highest and highest.count >= _NEARLY_FULL * highest.limit:
                evidence = (
                    f"{highest.process} has {highest.count} {what}, and may have {highest.limit}"
                )
                yield self._finding(cause, "likely", evidence)
            elif limit is not None and limit < usual:
                evidence = f"the limit on {what} is {limit}, below the usual {usual}"
                yield self._finding(cause, "likely", evidence)
        largest = facts.file_size_limit
        if largest is not None and largest < (self._need or max(DEFAULT_SIZES)):
            evidence = f"no file, and so no segment, may be larger than {amount(largest)}"
            fix = "Lift the limit on file size: `ulimit -f unlimited`, or --ulimit fsize=-1."
            yield Finding(cause, "likely", evidence, fix)
        if facts.somaxconn is not None and facts.somaxconn <= _OLD_SOMAXCONN:
            evidence = f"net.core.somaxconn is {facts.somaxconn}: more clients at once are dropped"
            is_lowered = facts.somaxconn < _OLD_SOMAXCONN
            yield self._finding("listen-backlog", "likely" if is_lowered else "possible", evidence)

    def other_calls(self) -> Iterator[Finding]:
        """Report that memfd_create or process_vm_readv is denied."""
        facts = self._facts
        if facts.memfd_trial not in (None, WORKS, "EMFILE"):
            evidence = f"memfd_create fails ({facts.memfd_trial}), so only /dev/shm can be shared"
            fix = (
                "Allow memfd_create in the seccomp profile or sandbox, as the default profiles do."
            )
            yield Finding("shm-unavailable", "likely", evidence, fix)
        # Scope 1 is the default of many distributions, and MPI and UCX get past it with prctl.
        is_usual = (facts.vm_read_refuser, facts.yama_scope) == ("yama", 1)
        # No setting can give a kernel a call that it lacks.
        if facts.vm_read_refuser not in (None, "kernel") and not is_usual:
            evidence = (
                f"{describe_refuser(facts)} refuses process_vm_readv between siblings "
                f"({facts.vm_read_trial}); Open MPI, UCX and TensorPipe use it for large messages"
            )
            yield self._finding("ptrace-denied", "possible", evidence)

    def cpu(self) -> Iterator[Finding]:
        """Report a CPU limit so low that processes that busy-poll stall each other."""
        facts = self._facts
        if facts.cpu_quota is not None and facts.cpu_quota < 1:
            limit = f"the CPU quota is {facts.cpu_quota:g}"
        elif facts.cpus == 1 and (facts.host_cpus or 1) > 1:
            limit = f"only one of the host's {facts.host_cpus} CPUs may be used"
        else:
            return
        yield self._finding("cpu-limit", "possible", f"{limit}, so processes that poll stall")


def describe_limit(memory: Memory) -> str:
    """Return a memory limit for a message, noting if it is memory.high or a parent's."""
    owner = "the pod's" if memory.owner == "pod" else "on a parent cgroup"
    notes = ["memory.high"] * memory.throttles + [owner] * (memory.owner != "itself")
    return amount(memory.limit) + (f" ({', '.join(notes)})" if notes else "")


def describe_refuser(facts: Facts) -> str:
    """Return what denies process_vm_readv, for a message."""
    return {
        "seccomp": "a seccomp profile",
        "kernel": "the kernel itself",
        "yama": f"Yama, with ptrace_scope = {facts.yama_scope},",
    }.get(facts.vm_read_refuser or "", "a security module")
