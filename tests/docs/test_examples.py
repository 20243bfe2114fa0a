import sys
from pathlib import Path

import pytest

from docs.examples import examples_in
from docs.plans import UnclaimedError, examples_to_run, plan_for
from docs.running import carry_out

PROGRAMS = Path(sys.executable).parent


@pytest.mark.parametrize("example", examples_to_run("quick"), ids=str)
def test_example(example, tmp_path, request):
    carry_out(plan_for(example), tmp_path, PROGRAMS, request)


@pytest.mark.parametrize(
    ("page", "error"),
    [
        ("```ruby\nputs 1\n```", UnclaimedError),
        ("```sh\nfrobnicate\n```", UnclaimedError),
        ("```sh\n# a comment\n```", UnclaimedError),
        ("```\nwho prints this?\n```", UnclaimedError),
        ("- In a list:\n\n  ~~~ruby\n  puts 1\n  ~~~", UnclaimedError),
        ("```python\nraise SystemExit(1)\n```", AssertionError),
        ("```python\nprint(1)\n```", AssertionError),
        ("```python\nprint(1)\n```\nIt prints:\n```text\n2\n```", AssertionError),
        ("```sh\nshmharness explain --no-such-flag\n```", AssertionError),
        ("```console\n$ shmharness explain job.log\nall is well\n```", AssertionError),
        ("```sh\nci/tox -e no-such-tier\n```", AssertionError),
        ("```yaml\nservices: {a: {image: a, ipc: host, shm_size: 1g}}\n```", AssertionError),
    ],
)
def test_a_wrong_or_unclaimed_example_fails(page, error, tmp_path, request):
    [example] = examples_in("page.md", page)
    with pytest.raises(error):
        carry_out(plan_for(example), tmp_path, PROGRAMS, request)
