"""From file names to findings. A broken file costs only its own."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from shmharness.diagnose.findings import Finding, best_first
from shmharness.diagnose.manifests.compose import grouping, projects
from shmharness.diagnose.manifests.compose.rules import check_project
from shmharness.diagnose.manifests.kubernetes import pods
from shmharness.diagnose.manifests.kubernetes.rules import check_pod
from shmharness.diagnose.manifests.nodes import BrokenFileError, Node
from shmharness.diagnose.manifests.reader import read_documents


@dataclasses.dataclass
class Report:
    findings: list[Finding] = dataclasses.field(default_factory=list)
    errors: list[BrokenFileError] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)  # what could not be judged

    @contextlib.contextmanager
    def keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except BrokenFileError as error:
            self.errors.append(error)


def lint_files(paths: Sequence[str]) -> Report:
    report = Report()
    compose_files = []
    paths = list(dict.fromkeys(paths))
    for path in paths:
        with report.keeping_errors():
            if documents := _lint_manifests(read_documents(path), report):
                compose_files.append(projects.load_file(documents))
    for files, possible_bases in grouping.group(compose_files):
        with report.keeping_errors():
            _lint_project(files, possible_bases, report)
    order = {path: index for index, path in enumerate(paths)}
    # A mistake in an anchor is met once for each use.
    findings = dict.fromkeys(report.findings)
    report.findings = best_first(
        sorted(findings, key=lambda found: (order.get(found.file or "", len(order)), found.line))
    )
    report.errors = list({str(error): error for error in report.errors}.values())
    return report


def _lint_manifests(documents: list[Node], report: Report) -> list[Node]:
    """Returns the Compose documents, which cannot be judged until every file is read."""
    compose_documents = []
    for document in documents:
        with report.keeping_errors():
            if pods.is_object(document):
                for pod in pods.find_pods(document):
                    report.findings += check_pod(pod)
            elif projects.is_compose(document):
                compose_documents.append(document)
            else:
                raise document.broken(
                    "neither a Compose file (it has no `services`) "
                    "nor a Kubernetes manifest (it needs `apiVersion` and `kind`)"
                )
    return compose_documents


def _lint_project(
    files: list[projects.ComposeFile], possible_bases: list[projects.ComposeFile], report: Report
) -> None:
    project = projects.combine(files)
    findings = check_project(project)
    if possible_bases:  # keep what is wrong whether the files run alone or on top of those
        layered = check_project(projects.combine(possible_bases + files))
        places = {(found.file, found.line, found.cause) for found in layered}
        findings = [found for found in findings if (found.file, found.line, found.cause) in places]
    report.findings += findings
    report.notes += [
        f"{service.node.file}:{service.node.line}: {service} is completed by a file that was "
        "not read, so what it lacks is not reported"
        for service in project.services.values()
        if service.is_partial
    ]
