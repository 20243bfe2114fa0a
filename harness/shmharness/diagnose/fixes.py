"""The fix for each cause, for the platform, the program and the sizes that the evidence shows.

This module is part of `doctor --script`, so it uses only the standard library of Python 3.8.
"""

from __future__ import annotations

from typing import NamedTuple

from shmharness.diagnose.findings import SIZE_WILL_NOT_HELP
from shmharness.diagnose.platforms import PLATFORMS, setting
from shmharness.diagnose.programs import ways_out
from shmharness.util.sizes import amount, format_size, in_whole_units

USUAL_BYTES = 2 << 30  # the /dev/shm to suggest where the need is not known
HUGE_BYTES = 64 << 30  # a /dev/shm that is not worth doubling
_DEFAULT_BYTES = 64 << 20
_HEADROOM = 1.25
_MAIN_PLATFORMS = ("docker", "compose", "kubernetes")


class Situation(NamedTuple):
    """What a fix depends on. Sizes are in bytes, and None means "not known" or "no limit"."""

    platform: str | None = None  # a key of PLATFORMS
    program: str | None = None  # a key of PROGRAMS
    shm_size: int | None = None
    shm_used: int | None = None
    is_out_of_inodes: bool = False
    shm_owner: str | None = None  # the setting that overrides --shm-size, such as "--ipc host"
    need: int | None = None  # all that /dev/shm has to hold
    allocation: int | None = None  # the one that failed; the program makes others too
    memory_limit: int | None = None
    own_memory: int | None = None  # what the program uses besides shared memory
    open_files: int | None = None  # the present limit


NOTHING_KNOWN = Situation()


class _Advice(NamedTuple):
    """What to do, the name of the setting for it, and a way out for any program."""

    summary: str
    setting: str = ""
    way_out: str = ""


_ADVICE = {
    "shm-too-small": _Advice(
        "Give the container a larger /dev/shm. It takes memory only as it fills.",
        "size",
        "have the program keep less in /dev/shm, or point it to a directory on a disk",
    ),
    "shm-unavailable": _Advice(
        "Give the container a writable /dev/shm of mode 1777, with no other mount on it.",
        "own",
        "have the program use threads, pipes or sockets instead",
    ),
    "shm-setting-ignored": _Advice(
        "Set the size on whatever owns /dev/shm: the pod, the container whose ipc is joined, or a "
        "mount on it. With the host's ipc, remove the size. Otherwise, create the container with:",
        "size",
    ),
    "shm-leaked": _Advice(
        "Remove the files that no process holds, once you know that nothing will open them again. "
        "Have the program unlink a segment as soon as it is mapped."
    ),
    "shm-removed": _Advice(
        "Find what deletes files in /dev/shm. systemd-logind does when a user logs out: set "
        "RemoveIPC=no in /etc/systemd/logind.conf, or run the service as a system user."
    ),
    "shm-memory-limit": _Advice(
        "Shared memory counts against the memory limit. Raise that to the program's own use plus "
        "all of /dev/shm.",
        "memory",
    ),
    "shm-not-shared": _Advice(
        "Put both sides on one host, and give them the same /dev/shm.",
        "shared",
        "send the data over the network connection, and turn the shared-memory option off",
    ),
    "ptrace-denied": _Advice(
        "Allow process_vm_readv. A seccomp profile of your own has to list it. For Yama, or the "
        "profile of Docker before 23.0, add a capability:",
        "ptrace",
        "turn off the library's single-copy (CMA) mechanism",
    ),
    "fd-or-map-limit": _Advice(
        "Raise the limit on open files. For mappings, run `sysctl -w vm.max_map_count=1048576` on "
        f"the host.{SIZE_WILL_NOT_HELP}",
        "files",
    ),
    "oom-kill": _Advice("Raise the memory limit, or use less memory.", "memory"),
    "other-mapping-sigbus": _Advice(
        "Free space on the disk that holds the mapped file (often TMPDIR or a cache), and let "
        f"nothing truncate or overwrite it while it is mapped.{SIZE_WILL_NOT_HELP}"
    ),
    "worker-hang-or-crash": _Advice(
        "Look for the first error in the other processes' logs, and at the stack of any that is "
        "stuck (`py-spy dump --pid PID`)."
    ),
    "listen-backlog": _Advice(
        "Raise net.core.somaxconn where the listener runs, to at least the number of clients.",
        "backlog",
        "start the clients a few at a time",
    ),
    "different-shared-memory": _Advice(
        f"Change the setting that the message names.{SIZE_WILL_NOT_HELP}"
    ),
    "cpu-limit": _Advice(
        "Give the container a CPU for each process that polls, as MPI ranks and vLLM's workers do.",
        "cpu",
        "run fewer processes",
    ),
    "library-bug": _Advice(
        f"Reinstall the library that the message names, or try another release.{SIZE_WILL_NOT_HELP}"
    ),
    "fallback": _Advice(
        "It still works, but more slowly. Remove the reason that the line gives. If it gives none, "
        "run `shmharness doctor` where the program runs."
    ),
}
_ELSEWHERE = {
    "size": "In Compose that is shm_size, and in Kubernetes a memory emptyDir: see --platform."
}


def fix_for(cause: str, situation: Situation = NOTHING_KNOWN) -> str:
    """Return the advice for a cause: the platform's settings, and the program's own way out.

    The way out comes first if there is no such setting, or /dev/shm is already huge.
    """
    advice = _ADVICE[cause]
    way_out = ". Or ".join(ways_out(situation.program, cause)) or advice.way_out
    sentence = way_out and f"{way_out[0].upper()}{way_out[1:]}."
    if not advice.setting:
        lines = [sentence, advice.summary, _how_to_empty(situation) * (cause == "shm-leaked")]
    elif obstacle := _obstacle(advice.setting, situation):
        lines = [sentence, obstacle]
    else:
        lines = [advice.summary, *_settings(cause, advice.setting, situation)]
        if not situation.platform and not situation.shm_owner:
            lines.append(_ELSEWHERE.get(advice.setting, "For another platform, pass --platform."))
        lines.append(way_out and f"If you cannot change that, {way_out}.")
    return "\n".join(filter(None, lines))


def _obstacle(name: str, situation: Situation) -> str:
    """Return why the setting for /dev/shm is no fix here, or "" if it is one."""
    size, wanted = situation.shm_size or 0, situation.need or situation.allocation or 0
    if name == "size" and situation.is_out_of_inodes:
        return "/dev/shm is out of inodes, so raise nr_inodes in the options of its mount."
    if name == "size" and size >= max(HUGE_BYTES, wanted):
        return f"/dev/shm already has {amount(size)}, so see what fills it: `du -ah /dev/shm`."
    no_size = PLATFORMS[situation.platform or "docker"].no_size
    return f"{no_size}." if no_size and name in ("size", "own", "shared") else ""


def _how_to_empty(situation: Situation) -> str:
    if (situation.platform or "").endswith("kubernetes"):
        return "Deleting the pod removes them too, but restarting its container does not."
    if situation.platform in ("docker", "compose", "podman") and not situation.shm_owner:
        return "Restarting the container removes them too, if its /dev/shm is its own."
    return ""


def _settings(cause: str, name: str, situation: Situation) -> list[str]:
    platform = situation.platform or "docker"
    if name == "memory":
        return _memory_settings(cause, situation)
    if name == "files":
        # An engine without root cannot go above its own hard limit, so ask for little if possible.
        present = situation.open_files
        return [setting(platform, name, str(max(16384, 2 * present) if present else 65536))]
    if name not in ("size", "own", "shared"):
        return [setting(platform, name)]
    size, limit, owner = _new_size(cause, situation), situation.memory_limit, situation.shm_owner
    if cause == "shm-too-small" and (owner == "--ipc host" or platform == "host"):
        # The host's is half of its memory by default, which any guessed size might shrink.
        lines = [setting("host", name, size if situation.shm_size else "75%")]
    elif owner and cause == "shm-too-small" and platform in ("docker", "compose", "podman"):
        lines = [f"It comes from {owner}, so set {format_size(size)} as the size there."]
    else:
        lines = [setting(platform, name, size)]
    if limit and size > _room(situation):
        raised = setting(platform, "memory", in_whole_units(limit + size))
        lines += ["That counts against the memory limit, so raise it too:", raised] * bool(raised)
    return lines


def _room(situation: Situation) -> int:
    """Return how much shared memory fits under the memory limit, beside the program."""
    limit, own = situation.memory_limit or 0, situation.own_memory
    return limit // 2 if own is None else limit * 3 // 4 - own


def _new_size(cause: str, situation: Situation) -> int:
    """Return the need, or else a guess, which at least doubles a /dev/shm that was too small."""
    present = situation.shm_size or 0
    if situation.need:
        return in_whole_units(max(situation.need, present))
    usual, limit = USUAL_BYTES, situation.memory_limit
    if limit:
        usual = min(usual, limit // 2, _room(situation)) >> 20 << 20
        usual = usual if usual <= 1 << 30 else usual >> 30 << 30
    least = {"shm-too-small": 2 * (present or _DEFAULT_BYTES), "shm-not-shared": present}
    return in_whole_units(
        max(usual, least.get(cause, 0), int(_HEADROOM * (situation.allocation or 0)))
    )


def _memory_settings(cause: str, situation: Situation) -> list[str]:
    platform = situation.platform or "docker"
    lines = [setting(platform, "memory", raised_limit(cause, situation) or "LIMIT")]
    size = _shm_to_hold(cause, situation)
    if size and _follows_limit(situation):
        lines.append("Set the volume's size too, or it grows with the limit:")
    elif size <= in_whole_units(situation.shm_size or 0) or situation.shm_owner:
        return lines
    return [*lines, setting(platform, "size", size)]


def raised_limit(cause: str, situation: Situation) -> int | None:
    """Return a memory limit that adds all of /dev/shm to the present one, or at least doubles it.

    A need that is known is added instead.
    """
    limit, size = situation.memory_limit, _shm_to_hold(cause, situation)
    return limit and in_whole_units(limit + (situation.need or max(size, limit)))


def _shm_to_hold(cause: str, situation: Situation) -> int:
    """Return the shared memory that a new memory limit has to leave room for."""
    limit, used = situation.memory_limit or 0, situation.shm_used
    if cause == "oom-kill" and used is not None and used <= limit / 2:
        return 0  # shared memory had no large part in it
    size = 0 if situation.shm_owner else situation.shm_size or 0
    if _follows_limit(situation):
        size = 2 * limit if used is None or used > limit / 2 else limit
    size = situation.need or max(size, 2 * (situation.allocation or 0))
    return size and in_whole_units(size)


def _follows_limit(situation: Situation) -> bool:
    """Return whether /dev/shm is an emptyDir that takes its size from a limit, or from the node."""
    limit = situation.memory_limit
    is_pod = (situation.platform or "").endswith("kubernetes")
    return bool(is_pod and limit and (situation.shm_size or 0) >= limit)


def shm_size_settings(size: int) -> str:
    """Return the settings for a /dev/shm of exactly this size in Docker, Compose and Kubernetes."""
    return "\n".join(setting(platform, "size", size) for platform in _MAIN_PLATFORMS)


def memory_settings(limit: int) -> str:
    """Return the settings for exactly this memory limit in Docker, Compose and Kubernetes."""
    return "\n".join(setting(platform, "memory", limit) for platform in _MAIN_PLATFORMS)
