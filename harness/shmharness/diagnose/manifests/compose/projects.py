"""A Compose file, and the project that one or several make."""

import dataclasses
import functools
import re
from collections.abc import Sequence

from shmharness.diagnose.manifests.compose.merging import Extender, merge, services_of
from shmharness.diagnose.manifests.compose.services import Service, read_service
from shmharness.diagnose.manifests.compose.variables import known_text
from shmharness.diagnose.manifests.nodes import Node

_TOP_LEVEL_KEYS = {"version", "name", "include", "volumes", "networks", "secrets", "configs"}
_OVERRIDE_NAME = re.compile(r"\.override(?=\.ya?ml$)")


@dataclasses.dataclass(frozen=True, eq=False)
class ComposeFile:
    path: str
    services: dict[str, Node]
    has_includes: bool
    defines: frozenset[str]  # the services that it gives an image
    borrows: frozenset[str]  # the donors that it names and does not have

    @property
    def is_override(self) -> bool:
        return self.is_named_override or bool(self.services.keys() - self.defines)

    @property
    def is_named_override(self) -> bool:
        return bool(_OVERRIDE_NAME.search(self.path))


@dataclasses.dataclass(frozen=True)
class Project:
    services: dict[str, Service]
    is_partial: bool  # a file that was not read may add services

    @functools.cached_property
    def _by_mode(self) -> dict[str, Service]:
        modes = {}
        for service in self.services.values():
            modes[f"service:{service.name}"] = service
            if name := known_text(service.node["container_name"]):
                modes[f"container:{name}"] = service
        return modes

    def donor_of(self, service: Service) -> Service | None:
        return self._by_mode.get(service.ipc or "")

    @functools.cached_property
    def owners(self) -> dict[Service, Service | None]:
        """The last in each service's line of donors; None where the line ends in a circle."""
        owners: dict[Service, Service | None] = {}
        for service in self.services.values():
            line: dict[Service, None] = {}
            last = service
            while last not in owners and last not in line and (donor := self.donor_of(last)):
                line[last] = None
                last = donor
            owner = None if last in line else owners.setdefault(last, last)
            owners |= dict.fromkeys(line, owner)
        return owners

    @functools.cached_property
    def sharers(self) -> dict[Service, list[Service]]:
        """For each owner, the services that see its /dev/shm."""
        sharers: dict[Service, list[Service]] = {}
        for service, owner in self.owners.items():
            sharers.setdefault(owner if owner and not service.mount else service, []).append(
                service
            )
        return sharers


def is_compose(document: Node) -> bool:
    if not document.is_mapping:
        return False
    entries = {key: node for key, node in document.entries.items() if not key.startswith("x-")}
    if "services" in entries or (document.entries and entries.keys() <= _TOP_LEVEL_KEYS):
        return True
    # Version 1. A CI file's jobs have an image too, but also a script.
    return bool(entries) and all(
        node.is_mapping
        and (node["image"].is_scalar or node["build"].is_scalar or node["extends"].is_mapping)
        and not node["script"]
        for node in entries.values()
    )


def load_file(documents: Sequence[Node]) -> ComposeFile:
    extender = Extender()
    layers = []
    for own in map(services_of, documents):
        layers.append({name: extender.resolve(node, own) for name, node in own.items()})
    services = _merge_services(layers)
    # Reading each now refuses a broken file before it is merged with a sound one.
    modes = [read_service(name, node, is_partial=True).ipc or "" for name, node in services.items()]
    donors = {mode.removeprefix("service:") for mode in modes if mode.startswith("service:")}
    return ComposeFile(
        path=documents[0].file,
        services=services,
        has_includes=any(document["include"] for document in documents),
        defines=frozenset(name for name, node in services.items() if _has_image(node)),
        borrows=frozenset(donors - services.keys()),
    )


def _has_image(service: Node) -> bool:
    return bool(service["image"] or service["build"] or service["provider"])


def _merge_services(layers: Sequence[dict[str, Node]]) -> dict[str, Node]:
    services: dict[str, Node] = {}
    for layer in layers:
        for name, node in layer.items():
            services[name] = merge(services[name], node) if name in services else node
    return services


def combine(files: Sequence[ComposeFile]) -> Project:
    lacks_base = all(file.is_named_override for file in files)
    services = {
        name: read_service(
            name, node, is_partial=lacks_base or bool(node["extends"]) or not _has_image(node)
        )
        for name, node in _merge_services([file.services for file in files]).items()
        if node.tag != "!reset"
    }
    is_fragment = lacks_base or not all(_has_image(each.node) for each in services.values())
    return Project(services, is_fragment or any(file.has_includes for file in files))
