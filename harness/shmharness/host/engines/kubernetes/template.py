"""Reads the user's pod template, and merges the parts of a manifest."""

import os
from pathlib import Path
from typing import Any, Literal

import pydantic
import yaml

from shmharness.diagnose.lint import reader
from shmharness.diagnose.lint.nodes import BrokenFileError
from shmharness.model.cell import HELPER, MAIN
from shmharness.util.errors import CannotRunError

_MAX_BYTES = 1 << 20
# These would change a cell's conditions, or let a fault reach the node.
_RESERVED = ("hostIPC", "hostPID", "shareProcessNamespace", "initContainers", "resources")


class _Part(pydantic.BaseModel, extra="allow"):
    """What the harness reads of a template. The API server checks the rest."""


class _Mount(_Part):
    path: str = pydantic.Field(alias="mountPath")


class _Container(_Part):
    name: Literal["main", "helper"]
    mounts: list[_Mount] = pydantic.Field([], alias="volumeMounts")
    env: list[Any] = []


class _Spec(_Part):
    containers: list[_Container] = []


class _Template(_Part):
    metadata: dict[str, pydantic.JsonValue] = {}
    spec: _Spec


def read(path: Path) -> dict[str, Any]:
    """Return the `metadata` and `spec` of a Pod or a PodTemplate, or raise CannotRunError."""
    try:
        content = reader.read_bytes(str(path), _MAX_BYTES)
        reader.parse(content, str(path))  # it has limits, and finds a key that is given twice
        documents = list(filter(None, yaml.load_all(content, yaml.CSafeLoader)))
    except BrokenFileError as error:
        raise CannotRunError(str(error)) from None
    except (yaml.YAMLError, ValueError) as error:
        raise CannotRunError(f"{path} is not valid YAML: {error}") from None
    if len(documents) != 1 or not isinstance(document := documents[0], dict):
        raise CannotRunError(f"{path} has to be one Pod or PodTemplate, or just its `spec:`")
    if (kind := document.get("kind", "Pod")) not in ("Pod", "PodTemplate"):
        raise CannotRunError(f"{path} has to be a Pod or a PodTemplate, and not a {kind}")
    document = document.get("template", document)
    try:
        template = _Template.model_validate(document)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise CannotRunError(f"{path}: {where}: {first['msg']}") from None
    for key in document.keys() - {"apiVersion", "kind", "metadata", "spec", "status"}:
        raise CannotRunError(f"{path}: {key} is not a field of a Pod; indent it under `spec:`")
    for key in filter(document["spec"].get, _RESERVED):
        raise CannotRunError(f"{path}: spec.{key} is the harness's to set, from a cell's keys")
    for mount in (mount for each in template.spec.containers for mount in each.mounts):
        if os.path.normpath(mount.path).lstrip("/") in ("dev", "dev/shm"):
            raise CannotRunError(f"{path}: a mount on {mount.path} would undo a cell's shm_size")
    metadata = {key: template.metadata.get(key) or {} for key in ("labels", "annotations")}
    return {"metadata": metadata, "spec": document["spec"]}


def container(template: dict[str, Any], role: str) -> Any:
    """Return the template's settings for a container. Those of `main` also apply to its peers."""
    name = HELPER if role == HELPER else MAIN
    listed = template.get("spec", {}).get("containers", ())
    return next((each for each in listed if each["name"] == name), {})


def merge(first: Any, *others: Any) -> Any:
    """Lay each part over the earlier ones. Lists are joined, and None removes a key."""
    for other in others:
        if isinstance(other, dict):
            first = first if isinstance(first, dict) else {}
            merged = first | {key: merge(first.get(key), value) for key, value in other.items()}
            first = {key: value for key, value in merged.items() if value is not None}
        else:
            first = first + other if isinstance(first, list) and isinstance(other, list) else other
    return first
