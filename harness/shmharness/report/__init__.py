"""A run's results, for people and for CI."""

from pathlib import Path

from shmharness import results
from shmharness.report import junit


def write_all(found: results.Results, out: Path) -> None:
    (out / results.FILE_NAME).write_text(found.model_dump_json(indent=1), encoding="utf-8")
    (out / "junit.xml").write_text(junit.render(found), encoding="utf-8")
