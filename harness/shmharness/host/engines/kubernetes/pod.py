"""Creates one Job, follows its pod and its logs, and deletes it."""

import contextlib
import datetime
import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shmharness.diagnose.cluster import Cluster, ClusterError
from shmharness.host.engines.base import LaunchError, UnmetConditionsError
from shmharness.host.engines.in_image import PYTHON
from shmharness.model import pod_logs
from shmharness.model.cell import HELPER, MAIN
from shmharness.util.text import as_text

_POLL_SECONDS, _DELETE_SECONDS, _LOG_RETRY_SECONDS = 0.5, 30, 60
_EVENT_SECONDS = 2
_KUBELET_RETRY_SECONDS = 30  # in this time, kubelet tries three times to pull an image
_DRAIN_SECONDS = 2  # containerd drops what it has not logged this long after a container's exit
_NORMAL_WAITS = (None, "ContainerCreating", "PodInitializing")
_FINAL_WAITS = ("InvalidImageName", "ErrImageNeverPull")
_REFUSALS = ("is forbidden", "is invalid", "denied the request")
# A quota may have room once other pods have ended, and a new namespace takes a moment to set up.
_PASSING_REFUSALS = ("exceeded quota", "status unknown for quota", '"default" not found')
_GAP = b"\n[output may be missing here: the log was rotated, or the container restarted]\n"

_log = logging.getLogger("shmharness")


class Pod:
    """The one pod of a Job. Its methods raise ClusterError, or LaunchError if the pod is lost."""

    def __init__(self, cluster: Cluster, title: str, start_seconds: float) -> None:
        self._cluster, self._title = cluster, title
        self._deadline, self._start_seconds = time.monotonic() + start_seconds, start_seconds
        self._reported: set[str] = set()
        self._read_at = -math.inf
        self._is_closed = False
        self._first_stamp = self._last_stamp = b""
        self.name = ""
        self.object: Any = {}

    @contextlib.contextmanager
    def run(self, job: Any, secret: Any = None) -> Iterator[None]:
        """Create the Job, wait until `main` has started, and delete the Job when the block ends.

        Raises UnmetConditionsError if the cluster refuses the pod, or does not start it in time.
        """
        name = job["metadata"]["name"]
        try:
            uid = self._create("jobs", job)["metadata"]["uid"]
            if secret:  # as the Job's dependant, it has the Job's time to live
                owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}
                secret["metadata"]["ownerReferences"] = [owner]
                self._create("secrets", secret)
            self._await_pod(uid)
            self._await_start()
            yield
        finally:
            self._is_closed = True
            self._delete(name)

    def _create(self, kind: str, manifest: Any) -> Any:
        while True:
            try:
                return self._cluster.request("POST", kind, manifest, fieldValidation="Strict")
            except ClusterError as error:
                if error.status == 409 and "already exists" in str(error):  # a reply was lost
                    name = manifest["metadata"]["name"]
                    return kind == "jobs" and self._cluster.request("GET", f"jobs/{name}")
                if error.status not in (400, 403, 409, 413, 422):
                    raise
                self._wait(str(error), is_final=error.status != 409)

    def _await_pod(self, uid: str) -> None:
        selector = f"batch.kubernetes.io/controller-uid={uid}"
        while not (pods := self._cluster.request("GET", "pods", labelSelector=selector)["items"]):
            why = self._last_failure(uid)
            self._wait(why, is_final=any(words in why for words in _REFUSALS))
        self.name = pods[0]["metadata"]["name"]

    def _await_start(self) -> None:
        failing_since = time.monotonic()
        while not self.state(MAIN).keys() & {"running", "terminated"}:
            status = self.object["status"]
            if status["phase"] == "Failed":
                raise LaunchError(f"the pod failed before its cell started: {self.failure()}")
            waits = [each["state"].get("waiting", {}) for each in self._statuses()]
            if failed := [each for each in waits if each.get("reason") not in _NORMAL_WAITS]:
                is_late = time.monotonic() > failing_since + _KUBELET_RETRY_SECONDS
                reason = failed[0]["reason"]
                why = f"{reason}: {failed[0].get('message')}"
                self._wait(why, is_final=is_late or reason in _FINAL_WAITS)
            else:
                failing_since = time.monotonic()
                self._wait(self._last_failure(self.object["metadata"]["uid"]))

    def _last_failure(self, uid: str) -> str:
        """Return the object's latest failure. A pod that starts at once costs no such request."""
        if time.monotonic() < self._deadline - self._start_seconds + _EVENT_SECONDS:
            return ""
        events = [each for each in self._cluster.events(uid) if "Failed" in each.get("reason", "")]
        return f"{events[-1]['reason']}: {events[-1].get('message')}" if events else ""

    def _wait(self, why: str, *, is_final: bool = False) -> None:
        """Pause before the next look, or raise UnmetConditionsError if there is no hope or time."""
        if is_final and not any(words in why for words in _PASSING_REFUSALS):
            raise UnmetConditionsError(why)
        if time.monotonic() > self._deadline:
            late = f"the pod did not start within the --start-timeout of {self._start_seconds:g} s"
            raise UnmetConditionsError(f"{late}: {why or 'the cluster gives no reason'}")
        if why and (kind := why.partition(":")[0]) not in self._reported:
            self._reported.add(kind)
            _log.warning("%s", as_text(f"{self._title} is waiting: {why}"))
        if self._cluster.cancelled.wait(_EVENT_SECONDS if why else _POLL_SECONDS):
            raise UnmetConditionsError("the run was interrupted")

    def _statuses(self) -> list[Any]:
        status = self.object["status"]
        return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]

    def status(self, role: str, max_age: float = _POLL_SECONDS) -> Any:
        """Return the status of a container, as it was at most `max_age` seconds ago."""
        if time.monotonic() >= self._read_at + max_age:
            try:
                self.object = self._cluster.request("GET", f"pods/{self.name}")
            except ClusterError as error:
                if error.status != 404:
                    raise
                raise LaunchError(f"the pod {self.name} was deleted") from None
            self._read_at = time.monotonic()
        status = self.object["status"]
        causes = [each for each in status.get("conditions", ()) if _is_disruption(each)]
        if causes or status.get("reason"):  # its exit code then says nothing about the cell
            cause = (causes or [status])[0]
            raise LaunchError(f"the pod was ended: {cause['reason']}: {cause.get('message')}")
        if "deletionTimestamp" in self.object["metadata"]:
            raise LaunchError(f"the pod {self.name} was deleted")
        return next((each for each in self._statuses() if each["name"] == role), {})

    def state(self, role: str, max_age: float = _POLL_SECONDS) -> Any:
        """Return a container's `state`, which has the key waiting, running or terminated."""
        return self.status(role, max_age).get("state", {})

    def failure(self) -> str:
        """Describe how the containers have ended that did so with an error."""
        ends = {each["name"]: each["state"].get("terminated", {}) for each in self._statuses()}
        return "; ".join(
            f"{name} exited with {end['exitCode']} ({end.get('message') or end.get('reason')})"
            for name, end in ends.items()
            if end.get("exitCode")
        )

    def copy_helpers_log(self, role: str, path: Path) -> None:
        """Copy the output that the helper keeps, until it has ended. An outage only delays this."""
        with path.open("ab", buffering=0) as log:
            while not self._is_closed:
                command = [PYTHON, "-m", pod_logs.__name__, role, str(log.tell())]
                with contextlib.suppress(ClusterError):
                    log.writelines(self._cluster.execute(self.name, HELPER, command))
                    return
                time.sleep(_POLL_SECONDS)

    def follow_log(self, role: str) -> Iterator[bytes]:
        """Yield kubelet's log of a container until it has exited, and resume after an interruption.

        kubelet serves only the latest file of a log that it has rotated, so parts may be missing.
        """
        # The timestamps of the last line and of the newest, since two streams share the log.
        last = newest = b""
        give_up_at = math.inf
        while not self._is_closed:
            is_over = "terminated" in self.state(role)
            query = {"sinceTime": last.decode()} if last else {}
            is_resuming = bool(last)
            try:
                for line in self._cluster.log(
                    self.name, role, follow=True, timestamps=True, **query
                ):
                    stamp, _, text = line.partition(b" ")
                    if not stamp[:4].isdigit():  # kubelet's own error
                        raise ClusterError(line.decode(errors="replace"), 400)
                    if is_resuming and stamp <= newest:
                        is_resuming = stamp != last
                        continue
                    self._first_stamp, self._last_stamp = self._first_stamp or stamp, stamp
                    yield _GAP + text if is_resuming else text
                    last, newest, is_resuming = stamp, max(stamp, newest), False
                if is_over:
                    return
            except ClusterError as error:
                if is_over:
                    give_up_at = min(give_up_at, time.monotonic() + _LOG_RETRY_SECONDS)
                    if not self._cluster.is_transient(error) or time.monotonic() > give_up_at:
                        raise
            time.sleep(_POLL_SECONDS)

    def has_whole_log(self, quiet_until: float) -> bool:
        """Return whether `follow_log` is known to have given all the output of `main`.

        kubelet must still have its first file. No rotation was possible by the node's time
        `quiet_until`, and a later file starts later. And containerd must have kept up to the end.
        """
        query = {"timestamps": True, "limitBytes": 64}
        head = self._cluster.retry(lambda: b"".join(self._cluster.log(self.name, MAIN, **query)))
        if (first := head.partition(b" ")[0]) != self._first_stamp:
            return False
        if not first:
            return quiet_until == math.inf
        cut_at = parse_time(self.state(MAIN)["terminated"]["finishedAt"]) + _DRAIN_SECONDS
        started, ended = parse_time(first.decode()), parse_time(self._last_stamp.decode())
        return started <= quiet_until and ended < cut_at

    def _delete(self, job: str) -> None:
        """Delete the Job, and wait for its pod to go, so that --jobs also bounds a quota's use."""
        deadline = time.monotonic() + _DELETE_SECONDS
        try:
            self._cluster.request("DELETE", f"jobs/{job}", propagationPolicy="Background")
            while self.name and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                self._cluster.request("GET", f"pods/{self.name}")
        except ClusterError as error:
            if error.status != 404:
                _log.warning("%s", as_text(f"the Job {job} may be left to expire: {error}"))


def parse_time(text: str) -> float:
    """Return one of the API's timestamps in seconds since the epoch."""
    return datetime.datetime.fromisoformat(text).timestamp()


def _is_disruption(condition: Any) -> bool:
    return bool(condition["type"] == "DisruptionTarget" and condition["status"] == "True")
