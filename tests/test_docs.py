import re
import subprocess
import sys

import pytest

from shmharness import matrix
from shmharness.diagnose.findings import CAUSES
from shmharness.faults.catalog import FAULTS
from shmharness.matrix_schema import Settings
from support import ROOT, in_namespaces

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def example(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("README.md", "b'hello' over shm-memfd\n"),
        ("docs/library.md", "b'HELLO' over shm-memfd\n"),
        ("docs/collectives.md", "array('f', [1.0, 20.0])\n"),
    ],
)
def test_python_example_runs(tmp_path, page, expected):
    (tmp_path / "hello.py").write_text(example(page, "python"))
    output = subprocess.check_output([sys.executable, tmp_path / "hello.py"], text=True)
    assert output == expected


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("pytorch", "tensor([2., 2.])\n{('worker1', 'shm-memfd')}\n"),
        ("queue", "['step', 7] over shm-memfd\n"),
    ],
)
def test_example_runs_under_torchrun(tmp_path, page, expected):
    (tmp_path / "example.py").write_text(example(f"docs/{page}.md", "python"))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    alone = in_namespaces("export TP_SOCKET_IFNAME=lo GLOO_SOCKET_IFNAME=lo")
    output = subprocess.check_output([*alone, *torchrun, tmp_path / "example.py"], text=True)
    assert output == expected


def test_matrix_example_loads():
    assert [cell.id for cell in matrix.parse(example("docs/matrix.md", "toml"), "example")] == [
        "small-64k-private",
        "small-1m-private",
        "small-1m-shareable",
        "locked-down",
    ]


@pytest.mark.parametrize(
    ("page", "names"), [("matrix", Settings.model_fields), ("faults", FAULTS), ("doctor", CAUSES)]
)
def test_every_key_and_fault_is_described(page, names):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    assert [name for name in names if f"`{name}" not in text] == []


def test_links_lead_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\(([^)]+)\)", page.read_text())
    ]
    assert links
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
            assert anchor in slugs, link
