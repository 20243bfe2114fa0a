import json

import pytest
from sanitize.toolchain import ASAN_UBSAN, HERE, SECONDS, SEED, TIME_LIMIT, TSAN, build, run

pytestmark = TIME_LIMIT

ONE_MAPPING = HERE / "stress" / "one_mapping.c"
CONNECTIONS = [
    ("ring", 4096),  # the smallest
    ("ring", 13_001),  # no multiple of a page or a slot
    ("ring", 160 << 10),  # holds records that are long enough for the bulk copy
    ("ring", (2 << 20) + 4096),  # the default, which holds the longest records
    ("unix", 4096),
    ("unix", 200 << 10),
    ("tcp", 512 << 10),
]


@pytest.fixture(scope="module", params=["asan-ubsan", "tsan"])
def stress(request, tmp_path_factory):
    program = tmp_path_factory.mktemp(request.param) / "stress"
    sources = sorted(HERE.glob("stress/*.c"))
    if request.param == "tsan":
        return build(program, sources, TSAN, wrapped=["shmt_segment_map", "shmt_segment_unmap"])
    return build(program, [source for source in sources if source != ONE_MAPPING], ASAN_UBSAN)


@pytest.mark.parametrize(("kind", "size"), CONNECTIONS)
def test_every_message_arrives_whole_and_in_order(stress, kind, size):
    totals = json.loads(run(stress, kind, size, SEED, SECONDS / len(CONNECTIONS)).stdout)
    print(totals)
    assert totals["delivered"] > 10_000
    assert totals["abandoned"] >= totals["cut_short"] > 0
