"""One rank of the pipe benchmark. Rank 0 prints the median seconds of a round trip or a message."""

import os
import random
import sys
from pathlib import Path

from shmharness.bench.pipe.cases import CASES, COPYING
from shmharness.bench.pipe.contenders import CONNECTORS, Endpoint, Position
from shmharness.bench.results import Case
from shmharness.bench.timing import Batches


def _run_frames(case: Case, is_first: bool, endpoint: Endpoint, own: bytearray) -> None:
    """Write each frame's number into all of its words, and check their sum at the other end."""
    import numpy  # its threads would disturb the other cases

    for number in range(1, case.batch + 1):
        if is_first and endpoint.reserve:
            with endpoint.reserve(len(own)) as frame:
                numpy.frombuffer(frame, "u8").fill(number)
        elif is_first:
            numpy.frombuffer(own, "u8").fill(number)
            endpoint.send(own, endpoint.send_option)
        else:
            if not endpoint.view:
                endpoint.receive(own, endpoint.receive_option)
            with endpoint.view() if endpoint.view else memoryview(own) as frame:
                if numpy.frombuffer(frame, "u8").sum() != number * len(own) // 8:
                    raise SystemExit("what arrived is not what was sent")


def _run_batch(
    case: Case, is_first: bool, endpoint: Endpoint, outgoing: bytearray, incoming: bytearray
) -> None:
    send, send_option, receive, receive_option = endpoint[:4]
    if COPYING in case.contenders:
        _run_frames(case, is_first, endpoint, incoming)
    elif case.pattern == "latency" and is_first:
        for _ in range(case.batch):
            send(outgoing, send_option)
            receive(incoming, receive_option)
    elif case.pattern == "latency":
        for _ in range(case.batch):
            receive(incoming, receive_option)
            send(outgoing, send_option)
    elif is_first:
        for _ in range(case.batch):
            send(outgoing, send_option)
    else:
        for _ in range(case.batch):
            receive(incoming, receive_option)


def _circulate_flag(flag: bytearray, is_first: bool, endpoint: Endpoint) -> None:
    """Tell every rank whether to continue. The flag's return shows that the batch has arrived."""
    if not is_first:
        endpoint.receive(flag, endpoint.receive_option)
    endpoint.send(flag, endpoint.send_option)
    if is_first:
        endpoint.receive(flag, endpoint.receive_option)


def measure(case: Case, position: Position, endpoint: Endpoint, seconds: float) -> float:
    """Return the median seconds of one operation, and check the last message that arrived."""
    is_first = position.rank == 0
    block = random.Random(0).randbytes(min(case.message_bytes, 1 << 20))
    outgoing = bytearray(block) * (case.message_bytes // len(block))
    incoming, more = bytearray(case.message_bytes), bytearray(b"\1")
    batches = Batches(seconds)
    while more[0]:
        more[0] = batches.wants_more(in_progress=1)
        with batches:
            _run_batch(case, is_first, endpoint, outgoing, incoming)
            _circulate_flag(more, is_first, endpoint)
    has_received = case.pattern == "latency" or not is_first
    if has_received and COPYING not in case.contenders and incoming != outgoing:
        raise SystemExit("what arrived is not what was sent")
    operations = case.batch + (case.pattern == "latency")  # the flag makes a round trip too
    return batches.median() / operations


def main(contender: str, case_name: str, directory: str, seconds: str, rank: str = "") -> None:
    """Measure one contender in one case. Without `rank`, this process was started by mpirun."""
    case = next(case for case in CASES if case.name == case_name)
    number = int(rank or os.environ["OMPI_COMM_WORLD_RANK"])
    if rank:  # mpirun does its own binding
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: case.cpus])
    position = Position(number, case.ranks, Path(directory), case.message_bytes)
    with CONNECTORS[contender](position) as endpoint:
        result = measure(case, position, endpoint, float(seconds))
        if number == 0:
            print(result)
        position.barrier("finished")


if __name__ == "__main__":
    main(*sys.argv[1:])
