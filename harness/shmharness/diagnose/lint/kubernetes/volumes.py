"""Rules for a volume that is mounted on /dev/shm."""

from collections.abc import Iterator, Sequence

from shmharness.diagnose.findings import Finding
from shmharness.diagnose.fixes import USUAL_BYTES
from shmharness.diagnose.lint import rules
from shmharness.diagnose.lint.advice import SHM, finding_at, ignored, nested, yaml_fix
from shmharness.diagnose.lint.kubernetes.containers import Container, is_placeholder, read_quantity
from shmharness.diagnose.lint.kubernetes.pods import Pod
from shmharness.diagnose.lint.needs import largest_need
from shmharness.diagnose.lint.nodes import Node, quote
from shmharness.diagnose.lint.units import KUBERNETES, Size
from shmharness.util.sizes import in_whole_units

_EMPTY_DIR_KEYS = {"name", "emptyDir", "medium", "sizeLimit"}
_POD_LIMIT = "the pod's memory limit"
_ON_DISK = ("persistentVolumeClaim", "ephemeral", "nfs")


def is_in_memory(volume: Node) -> bool:
    """Return whether the volume is an emptyDir with `medium: Memory`."""
    return volume["emptyDir"]["medium"].text == "Memory"


def volume_fix(
    sentence: str, name: str, size: Size | None, users: Sequence[Container], pod: Pod
) -> str:
    """Return the fix that defines a volume in memory, of this size or of a suitable one."""
    need, limit = largest_need(user.need for user in users), limit_on(users, pod)
    text, room = rules.choose_size(size, KUBERNETES, limit, need)
    empty_dir = {"medium": "Memory", "sizeLimit": text}
    return yaml_fix(sentence, {"volumes": [{"name": name, "emptyDir": empty_dir}]}) + room


def check_volume(volume: Node, users: Sequence[Container], pod: Pod) -> Iterator[Finding]:
    """Yield the findings for a volume that the containers in `users` mount on /dev/shm."""
    name, empty_dir = volume["name"].text, volume["emptyDir"]
    subject = f"In {pod.owner}, the volume {quote(name)} on {SHM}"
    size = read_quantity(empty_dir["sizeLimit"] or volume["sizeLimit"])
    need, limit = largest_need(user.need for user in users), limit_on(users, pod)
    # A job may use any amount of a volume with no size, so the fix gives it all that it can.
    most = limit and max(limit.bytes, 0 if is_in_memory(volume) else USUAL_BYTES)
    kept = size or (Size(empty_dir, "", KUBERNETES, most) if most else None)
    fix = volume_fix("Define the volume as:", name, kept, users, pod)
    if not size and not (limit and is_in_memory(volume)):
        fix += "\nAny `sizeLimit` must exceed the job's use, which `shmharness size` measures."
    if size:
        yield from rules.check_unit(size, need, limit)
    if source := next((key for key in _ON_DISK if volume[key]), None):
        evidence = f"{subject} is storage (`{source}`), so shared memory is written out to it."
        yield ignored(volume[source], "possible", evidence, fix)
    if volume.entries.keys() - _EMPTY_DIR_KEYS:  # a volume with no source is an emptyDir too
        return
    medium = empty_dir["medium"]
    if misplaced := volume["medium"] or volume["sizeLimit"]:
        evidence = f"{subject} has {misplaced.as_written} beside `emptyDir`, not under it."
        yield ignored(misplaced, "certain", evidence, fix)
    elif is_in_memory(volume):
        for setting in filter(None, (user.limit for user in users)):
            yield from rules.check_unit(setting, cause="shm-memory-limit")
        if size:
            yield from rules.check_size(subject, size, need, limit, has_swap=False)
        elif kept and limit:
            yield rules.exceeds(kept, f"{subject} has no `sizeLimit`", limit, fix)
        else:
            evidence = f"{subject} has no `sizeLimit`, so it can take all of the node's memory."
            yield finding_at(empty_dir, "shm-memory-limit", "possible", evidence, fix)
    elif not medium.text:
        evidence = (
            f"{subject} is an emptyDir without `medium: Memory`. That is a directory on the node's "
            "disk: slow, and the pod is evicted if it grows past a `sizeLimit`."
        )
        yield ignored(empty_dir, "certain", evidence, fix)
    elif not medium.text.startswith("HugePages") and not is_placeholder(medium):
        evidence = (
            f"{subject} has {medium.as_written}. The kubelet knows only `Memory`, in that case, "
            "so the pod never starts: unknown storage medium."
        )
        yield ignored(medium, "certain", evidence, fix)


def own_limit(pod: Pod) -> int:
    """Return the memory limit in the pod's own `resources`, or 0."""
    size = read_quantity(pod.spec["resources"]["limits"]["memory"])
    return (size.bytes or 0) if size else 0


def pod_limit(pod: Pod) -> int:
    """Return the memory limit that the kubelet puts on the whole pod, or 0."""
    if own_limit(pod) or not all(each.limit_bytes for each in pod.containers):
        return own_limit(pod)
    most, sidecars = sum(each.limit_bytes for each in pod.containers if not each.is_init), 0
    for each in pod.containers:  # an init container runs beside the sidecars that come before it
        if each.is_init:
            most = max(most, sidecars + each.limit_bytes)
        elif each.node in pod.spec["initContainers"].items:
            sidecars += each.limit_bytes
    return most


def limit_on(users: Sequence[Container], pod: Pod) -> rules.Limit | None:
    """Return how much memory the containers can use together, or None if there is no limit.

    A page is charged to the container that writes it, and also to its pod.
    """
    bounds: dict[str, int] = {}
    holders: dict[str, int] = {}  # the limits that a fix has to raise
    largest = max(users, key=lambda user: (not user.is_init, user.limit_bytes))
    if all(user.limit_bytes for user in users):
        name = "the total of its users' limits" if users[1:] else f"the memory limit of {largest}"
        bounds[name] = sum(user.limit_bytes for user in users)
        holders[str(largest)] = largest.limit_bytes
    if pod_limit(pod):
        bounds[_POD_LIMIT] = pod_limit(pod)
    if own_limit(pod) and pod.spec is not largest.node:
        holders["the pod"] = own_limit(pod)
    if not bounds:
        return None
    path = f"{largest.resources.key}.limits.memory"

    def raise_by(size: int) -> str:
        fixes = []
        for holder, present in holders.items():
            raised = KUBERNETES.format(in_whole_units(present + size))
            fixes.append(yaml_fix(rules.RAISE_LIMIT.format(holder), nested(path, raised)))
        return "\n".join(fixes)

    name = min(bounds, key=bounds.__getitem__)
    return rules.Limit(bounds[name], f"{name}, {KUBERNETES.format(bounds[name])}", raise_by)
