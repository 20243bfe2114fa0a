"""`doctor --pod`: inspects one container of a pod, through the Kubernetes API.

The spec and the status tell about any pod. In a container that runs, so does `doctor --script`.
"""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any

import pydantic

from shmharness.diagnose.cluster import Cluster, ClusterError
from shmharness.diagnose.doctor import exits
from shmharness.diagnose.doctor.facts import Exit, Facts, Memory, Shm
from shmharness.diagnose.doctor.local import Diagnosis, make_diagnosis
from shmharness.diagnose.doctor.outside import all_findings
from shmharness.diagnose.doctor.rules import DEFAULT_SIZES
from shmharness.diagnose.doctor.standalone import build_script
from shmharness.diagnose.findings import Confidence, Finding
from shmharness.diagnose.fixes import fix_for
from shmharness.diagnose.lint import reader
from shmharness.diagnose.lint.kubernetes import volumes
from shmharness.diagnose.lint.kubernetes.pods import find_pods
from shmharness.diagnose.lint.kubernetes.rules import check_pod
from shmharness.diagnose.lint.units import KUBERNETES
from shmharness.util.errors import CannotRunError

_WARNINGS_SHOWN = 5
_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
# If memory runs out, the kernel is to kill doctor and not the job. The input cannot be closed.
_LOADER = (
    "import pathlib, sys; pathlib.Path('/proc/self/oom_score_adj').write_text('1000'); "
    "exec(sys.stdin.buffer.read({}))"
)


class PodInspection:
    """Inspects the container `wanted`, or else the first that failed, or else kubectl's choice."""

    def __init__(self, cluster: Cluster, name: str, wanted: str | None) -> None:
        self._cluster, self._name = cluster, name
        manifest = cluster.request("GET", f"pods/{name}")
        self._metadata, self._whole = manifest["metadata"], manifest["status"]
        [self._pod] = find_pods(reader.parse(json.dumps(manifest).encode(), name)[0])
        containers = {each.node["name"].text: each for each in self._pod.containers}
        self._statuses: dict[str, Any] = {key: {"state": {}} for key in containers}
        for key in ("containerStatuses", "initContainerStatuses"):
            self._statuses |= {each["name"]: each for each in self._whole.get(key, ())}
        failed = [key for key in containers if any(end["exitCode"] for end in self._ends(key))]
        default = self._metadata.get("annotations", {}).get(_DEFAULT_CONTAINER)
        choices = [wanted] if wanted else [*failed, default, *containers]
        self._chosen = next((key for key in choices if key in containers), "")
        if not self._chosen:
            raise CannotRunError(f"{name} has no container {wanted}, only {', '.join(containers)}")
        self._container, self._status = containers[self._chosen], self._statuses[self._chosen]
        self._running = [key for key in containers if "running" in self._statuses[key]["state"]]
        self._limit, mount = volumes.pod_limit(self._pod), self._container.shm_mount
        self._volume = self._pod.volumes[mount["name"].text] if mount else None
        size = self._volume["emptyDir"]["sizeLimit"].text if self._volume else ""
        self._size_limit = KUBERNETES.parse(size or "0")

    def diagnose(self, need: int | None, platform: str | None) -> Diagnosis:
        """Return the diagnosis. `need` and `platform` are the options' values."""
        facts = self._facts()
        facts.platform = platform or facts.platform or "kubernetes"
        events = self._events(facts)
        self._read_exits(facts, events)
        known = [*self._known_causes(facts), *exits.explain_history(facts, oom_killed=False)]
        has_exited = self._chosen not in self._running
        findings = all_findings(facts, need, self._log(facts), known, has_exited=has_exited)
        if volumes.own_limit(self._pod):
            where = "and as much more for the pod" if self._container.limit_bytes else "of the pod"
            for index, each in enumerate(findings):
                fix = re.sub(r"limits: \{memory: .*", rf"\g<0>  # {where}", each.fix)
                findings[index] = dataclasses.replace(each, fix=fix)

        state = next(iter(self._status["state"]), "not started")
        if reason := self._status["state"].get(state, {}).get("reason"):
            state += f" ({reason})"
        others = ", ".join(key for key in self._statuses if key != self._chosen)
        warnings = [each for each in events if each["type"] == "Warning"][-_WARNINGS_SHOWN:]
        rows = [
            ("pod", f"{self._name} ({self._cluster})"),
            ("", self._whole.get("message", "")),
            ("container", f"{self._chosen}, {state}"),
            ("other containers", others and f"{others}; choose one with --container"),
            *(("event", f"{each['reason']}: {each['message']}") for each in warnings),
            *exits.summarise(facts),
        ]
        variables = {each["name"].text: each["value"] for each in self._container.node["env"].items}
        allowed = variables.get("SHMTRANSPORT_TRANSPORTS")
        details = {"pod": f"{self._cluster.namespace}/{self._name}", "container": self._chosen}
        more = {"status": state, "pod_memory_limit": self._limit or None, "events": events}
        return make_diagnosis(
            facts, findings, allowed.text if allowed else "", rows, **details, **more
        )

    def _facts(self) -> Facts:
        """Return what the kubelet makes of the spec, or better, what can be measured inside."""
        facts, own, mount = Facts(), self._container.limit_bytes, self._container.shm_mount
        if own or self._limit:
            facts.memory = Memory(own or self._limit, owner="itself" if own else "pod")
        if mount and self._volume and volumes.is_in_memory(self._volume):
            size = min(filter(None, (self._size_limit, self._limit)), default=None)
            facts.shm = Shm(size, read_only=mount["readOnly"].is_true)
        elif not mount and not self._pod.has_sized_default:
            facts.shm = Shm(DEFAULT_SIZES[0])
        if self._chosen in self._running:
            try:
                return self._with_pod_limit(self._measure(self._chosen), facts.memory)
            except ClusterError as error:
                facts.mark_incomplete(f"what is in use, since python3 cannot run there: {error}")
        elif self._ends(self._chosen):
            facts.unchecked.append("what /dev/shm holds: the container is not running")
        else:
            facts.mark_incomplete("anything but its settings: the container has not started")
        return facts

    def _measure(self, container: str) -> Facts:
        script, output, failure = build_script().encode(), b"", ClusterError("it gave no report")
        command = ["python3", "-c", _LOADER.format(len(script)), "--json"]
        try:
            for part in self._cluster.execute(self._name, container, command, stdin=script):
                output += part
        except ClusterError as error:  # a finding gives one too, after the whole report
            failure = error
        try:
            return pydantic.TypeAdapter(Facts).validate_python(json.loads(output)["facts"])
        except (ValueError, LookupError, TypeError):
            raise failure from None

    def _with_pod_limit(self, facts: Facts, in_spec: Memory | None) -> Facts:
        """Add up what the containers use, and take the pod's limit if that leaves the least."""
        own = facts.memory = facts.memory or in_spec  # gVisor shows none
        facts.is_memory_known = True
        facts.unchecked = [each for each in facts.unchecked if "memory limit" not in each]
        if not self._limit or not own or own.used is None:
            return facts
        shm = facts.situation()  # a /dev/shm above the limit is the host's, with others' files
        private, shared = 0, (shm.shm_used or 0) if (shm.shm_size or 0) <= self._limit else 0
        for key in self._running:
            try:
                each = facts if key == self._chosen else self._measure(key)
            except ClusterError:
                facts.unchecked.append(f"what {key} uses of the pod's limit")
                continue
            memory = each.memory or Memory(0)
            private += (memory.used or 0) - (memory.shared or 0)
            held = sum(size for kind, size in each.by_kind.items() if kind != "dev_shm")
            shared += min(held, (memory.shared or 0) - memory.charged_elsewhere)
        pods = Memory(self._limit, private + shared, shared, "pod")
        is_tighter = own.limit < pods.limit and pods.headroom < own.headroom
        facts.memory = pods if is_tighter or not self._container.limit_bytes else own
        return facts

    def _events(self, facts: Facts) -> list[dict[str, str]]:
        try:
            found = self._cluster.events(self._metadata["uid"])
        except ClusterError as error:
            facts.mark_incomplete(f"its events: {error}")
            return []
        return [{key: each.get(key, "") for key in ("type", "reason", "message")} for each in found]

    def _ends(self, container: str) -> list[Any]:
        """Return the last two terminations, which are all that the API keeps."""
        states = (self._statuses[container].get(key, {}) for key in ("lastState", "state"))
        return [state["terminated"] for state in states if "terminated" in state]

    def _read_exits(self, facts: Facts, events: list[dict[str, str]]) -> None:
        facts.restarts = self._status.get("restartCount", 0)
        # The kubelet kills a container after a failed probe, and for an eviction.
        kills = [each["message"].split() for each in events if each["reason"] == "Killing"]
        is_killed = self._whole.get("reason") == "Evicted" or any(
            self._chosen in each for each in kills
        )
        for end in self._ends(self._chosen):
            code, is_oom = end["exitCode"], end.get("reason") == "OOMKilled"
            was_stopped = is_killed and not is_oom and code in (137, 143)
            facts.exits.append(Exit(end.get("finishedAt") or "?", code, is_oom, was_stopped))

    def _known_causes(self, facts: Facts) -> Iterator[Finding]:
        """Yield the findings that only a pod can have."""
        situation, message = facts.situation(), self._whole.get("message", "")
        if self._volume and f'EmptyDir volume "{self._volume["name"].text}"' in message:
            # Only a volume on a disk can pass its size, and in memory it would need a larger one.
            fix = fix_for("shm-too-small", situation._replace(shm_size=self._size_limit))
            yield Finding("shm-setting-ignored", "certain", f"it was evicted: {message}", fix)
        for each in check_pod(self._pod):
            # Doctor's own rules cover the others, which are about sizes.
            if each.cause == "shm-setting-ignored" or each.confidence == "certain":
                yield dataclasses.replace(each, file=None, line=None)
        # With the limit used up by an earlier run, the runtime dies before it can start another.
        can_fill = 0 < self._limit <= (situation.shm_size or 0)
        if can_fill and facts.restarts and facts.exits and situation.shm_used is None:
            end = self._ends(self._chosen)[-1]
            is_starved = end["exitCode"] in (128, 137) and "exec: " not in end.get("message", "")
            confidence: Confidence = "likely" if is_starved else "possible"
            evidence = "/dev/shm keeps the files of earlier runs, and they can take the whole limit"
            yield Finding(
                "shm-memory-limit", confidence, evidence, fix_for("shm-memory-limit", situation)
            )
            yield Finding("shm-leaked", "possible", evidence, fix_for("shm-leaked", situation))

    def _log(self, facts: Facts) -> Iterator[bytes]:
        """Yield the kubelet's message on the pod, and the logs of the last run and of this one."""
        if "EmptyDir" not in (message := self._whole.get("message", "")):
            yield f"{message}\n".encode()
        queries = [{"previous": True}] * bool(self._status.get("lastState"))
        for query in queries + [{}] * bool(self._status["state"].keys() - {"waiting"}):
            try:
                yield from self._cluster.log(self._name, self._chosen, **query)
            except ClusterError as error:
                is_gone = error.status in (400, 404)  # with its container, as after an eviction
                (facts.unchecked.append if is_gone else facts.mark_incomplete)(f"its log: {error}")
