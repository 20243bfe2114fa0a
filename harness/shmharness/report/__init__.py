"""A run's results, for people and for CI."""

from pathlib import Path

from shmharness import results
from shmharness.report import html, junit, markdown


def write_all(found: results.Results, out: Path) -> None:
    files = {
        results.FILE_NAME: found.model_dump_json(indent=1),
        "junit.xml": junit.render(found),
        "summary.md": markdown.render(found),
        "report.html": html.render(found, out),
    }
    for name, text in files.items():
        (out / name).write_text(text, encoding="utf-8")
