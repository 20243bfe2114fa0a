"""Each Kubernetes rule needs a case in tests/cluster/lint_cases.py, which a real kubelet runs."""

import ast
import json
import traceback
from pathlib import Path

from cluster.lint_cases import CASES

from shmharness.diagnose.findings import Finding
from shmharness.diagnose.lint import advice, kubernetes, reader
from shmharness.diagnose.lint.kubernetes.pods import find_pods
from shmharness.diagnose.lint.kubernetes.rules import check_pod

MAKERS = {"Finding", "finding_at", "ignored", "lacks", "exceeds", "check_unit", "check_size"}


def test_every_line_that_makes_a_finding_has_a_case(monkeypatch):
    rules = {
        (str(file), call.lineno)
        for file in Path(kubernetes.__file__).parent.glob("*.py")
        for call in ast.walk(ast.parse(file.read_text()))
        if isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2] in MAKERS
    }
    stacks, reached = {}, set()

    def record(*fields):
        finding = Finding(*fields)
        stacks[finding] = {(each.filename, each.lineno) for each in traceback.extract_stack()}
        return finding

    monkeypatch.setattr(advice, "Finding", record)
    for case in CASES.values():
        [pod] = find_pods(reader.parse(json.dumps(case.pod).encode(), "pod.json")[0])
        findings = check_pod(pod)
        assert [f"{each.cause} {each.confidence}" for each in findings] == [case.finding] * bool(
            case.finding
        )
        reached.update(*(stacks[each] for each in findings))
    assert rules
    assert rules - reached == set()
