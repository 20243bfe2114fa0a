"""Two ranks use the backend, which torch has to find by itself, and then RPC."""

import importlib

import torch
from torch import distributed
from torch.distributed import rpc

distributed.init_process_group("shm")
total = torch.ones(1)
distributed.all_reduce(total)

ours = importlib.import_module("shmtransport.pytorch.rpc")
rank = distributed.get_rank()
rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=ours.backend_options())
if rank == 0:
    answer = rpc.rpc_sync("worker1", torch.add, (total, 1))
    print(total, answer, {each.transport for each in ours.connections()})
rpc.shutdown()
distributed.destroy_process_group()
