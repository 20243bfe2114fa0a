"""When and how a container's runs ended.

A restart resets the exit code in `docker inspect`, which keeps only the time of the last exit and
the number of restarts. The codes are in the engine's events, of which Docker keeps the last 256.
"""

import dataclasses
import datetime
import signal
from typing import cast

import docker

from shmharness.diagnose.doctor.docker_inspect import Description
from shmharness.diagnose.doctor.exit_cause import explain_exit
from shmharness.diagnose.doctor.facts import Exit, Facts
from shmharness.diagnose.findings import Finding

_EXITS_SHOWN = 3
_STOP_SIGNALS = {str(signal.SIGKILL.value), str(signal.SIGTERM.value)}


def read_history(client: docker.DockerClient, container: Description, facts: Facts) -> None:
    """Set `facts.restarts` and `facts.exits`, and note any exits that the engine has forgotten."""
    state = container["State"]
    facts.restarts = container.get("RestartCount") or 0
    started, finished = (_seconds(state[key]) for key in ("StartedAt", "FinishedAt"))
    if finished <= 0:
        return
    actions: set[str] = set()
    # A stream that ends in the engine's future would wait for it.
    until = cast(int, f"{started:f}")  # the API takes a fraction too
    for event in client.api.events(1, until, {"container": container["Id"]}, decode=True):
        action, details = event["Action"], event["Actor"]["Attributes"]
        if action == "die" and "exitCode" in details:  # older Podmans leave it out
            code = int(details["exitCode"])
            facts.exits.append(Exit(_utc(event["time"]), code, "oom" in actions, "kill" in actions))
        if action in ("die", "start"):
            actions.clear()
        elif action != "kill" or details.get("signal") in _STOP_SIGNALS:  # not a SIGHUP to reload
            actions.add(action)
    if state["Status"] in ("exited", "restarting", "dead"):
        facts.exits.append(Exit(_utc(finished), state["ExitCode"], state["OOMKilled"]))
    elif not facts.exits:
        facts.exits.append(Exit(_utc(finished), None))
    if sum(each.code is not None for each in facts.exits) < facts.restarts:
        facts.unchecked.append("how some earlier runs ended: the engine no longer has their events")


def explain_history(facts: Facts, *, oom_killed: bool) -> list[Finding]:
    """Return the possible causes of the exits, each with the latest exit that points to it.

    `oom_killed` is the engine's flag, which a worker's death sets too.
    """
    by_cause = {each.cause: each for each in explain_exit(facts, 0, oom_killed=oom_killed)}
    for end in facts.exits:
        if end.code is not None and not end.was_stopped:
            for found in explain_exit(facts, end.code, oom_killed=end.oom_killed):
                known = by_cause.get(found.cause, found)
                if found.confidence != "possible" or known.confidence == "possible":
                    evidence = f"at {end.time}, {found.evidence}"
                    by_cause[found.cause] = dataclasses.replace(found, evidence=evidence)
    if _is_sigbus_loop(facts):
        size, limit = facts.shm and facts.shm.size, facts.memory and facts.memory.limit
        can_fill = "shm-too-small" in by_cause and size and not (limit and limit <= size)
        found = by_cause["shm-too-small" if can_fill else "other-mapping-sigbus"]
        evidence = f"{found.evidence}; it has crashed repeatedly"
        by_cause[found.cause] = dataclasses.replace(found, confidence="likely", evidence=evidence)
    failures = [end for end in facts.exits if end.code != 0 and not end.was_stopped]
    if facts.restarts and failures and not by_cause:
        evidence = f"its restart policy has restarted it; the last run {_describe(failures[-1])}"
        fix = "Read its log up to that time. Run doctor soon after the next exit."
        return [Finding("worker-hang-or-crash", "possible", evidence, fix)]
    return list(by_cause.values())


def _is_sigbus_loop(facts: Facts) -> bool:
    """Whether the last two runs ended in SIGBUS, as far as the engine still has their codes."""
    ends = {(end.code, end.was_stopped) for end in facts.exits[-2:]}
    return max(len(facts.exits), facts.restarts) > 1 and ends == {(128 + signal.SIGBUS, False)}


def summarise(facts: Facts) -> list[tuple[str, str]]:
    """Return the rows for doctor's table: the number of restarts, and the latest exits."""
    rows = [("restarts", f"{facts.restarts}, by its restart policy")] if facts.restarts else []
    if earlier := len(facts.exits[:-_EXITS_SHOWN]):
        rows.append(("earlier runs", f"{earlier}, which --json lists"))
    return rows + [("a run", _describe(end)) for end in facts.exits[-_EXITS_SHOWN:]]


def _describe(end: Exit) -> str:
    if end.code is None:
        return f"ended at {end.time}, with a code that the engine no longer has"
    names = {128 + number: f" ({number.name})" for number in signal.Signals}
    how = (
        "was stopped"
        if end.was_stopped
        else "had an OOM kill, and ended"
        if end.oom_killed
        else "ended"
    )
    return f"{how} at {end.time} with {end.code}{names.get(end.code, '')}"


def _seconds(time: str) -> float:
    return datetime.datetime.fromisoformat(time).timestamp()


def _utc(seconds: float) -> str:
    return f"{datetime.datetime.fromtimestamp(seconds, datetime.UTC):%Y-%m-%dT%H:%M:%SZ}"
