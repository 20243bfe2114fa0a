"""Drives vLLM's MultiprocExecutor, whose two worker processes load no model. Prints a report."""

import json
import os
import sys
import threading
import time

import torch
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.executor.multiproc_executor import MultiprocExecutor  # before the plugin loads
from vllm.v1.worker.worker_base import WorkerBase

from shmtransport import TransportError


class Worker(WorkerBase):
    def init_device(self):
        parallel_state.init_distributed_environment(
            2, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        self.group = parallel_state.GroupCoordinator(
            [[0, 1]], self.local_rank, "gloo", False, use_message_queue_broadcaster=True
        )

    def load_model(self):
        pass

    def add(self, tensor):
        return tensor + self.rank

    def broadcast(self):
        received = self.group.broadcast_object(f"from rank {self.rank}")
        return received, self.group.mq_broadcaster.readers[0].transport

    def hang(self):
        if self.rank:
            threading.Event().wait()


def start(model, method):
    arguments = EngineArgs(
        model, tensor_parallel_size=2, enforce_eager=True, worker_cls="executor.Worker"
    )
    config = arguments.create_engine_config()
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = method  # the CPU platform has just set it
    return MultiprocExecutor(config)


def use(executor):
    queues = [executor.rpc_broadcast_mq, *executor.response_mqs]
    large = torch.arange(20 << 20, dtype=torch.int32)  # more than /dev/shm holds
    sums = executor.collective_rpc("add", args=(large,))
    futures = [executor.collective_rpc("add", args=(each,), non_block=True) for each in range(5)]
    while hasattr(futures[-1], "poll") and not futures[-1].poll():
        futures[-1].wait_briefly((), time.monotonic() + 1)
    return {
        "started_by": type(executor.workers[0].proc).__name__,
        "transports": [reader.transport for queue in queues for reader in queue.readers],
        "large": [torch.equal(each, large + rank) for rank, each in enumerate(sums)],
        "futures": [future.result() for future in futures],
        "broadcast": executor.collective_rpc("broadcast"),
    }


def shut_down(executor):
    executor.shutdown()
    for worker in executor.workers:
        worker.proc.join()
    return [worker.proc.exitcode for worker in executor.workers]


def kill_a_worker(executor):
    """Kill a worker in one call, with another unread. That call fails, and the engine is told."""
    executor.register_failure_callback((told := threading.Event()).set)
    first, _ = (executor.collective_rpc("hang", non_block=True) for _ in range(2))
    executor.workers[1].proc.kill()
    try:
        first.result()
    except TransportError:
        return {"engine was told": told.wait(300)}


if __name__ == "__main__":
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    model, method, end = sys.argv[1:]
    executor = start(model, method)
    report = use(executor)
    report["end"] = {"shutdown": shut_down, "kill": kill_a_worker}[end](executor)
    print("report:", json.dumps(report | {"left": os.listdir("/dev/shm")}))
