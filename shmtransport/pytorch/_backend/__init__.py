"""The `torch.distributed` backend "shm": an adapter from torch's process group to our `Group`.

Start with `process_group`, which has the class that torch creates, and then read `operations`.

A collective takes one of two paths. The general path checks its tensors, copies those that are not
plain memory, and may queue the call. The direct path serves a synchronous call on contiguous
tensors, and passes their memory straight to the group. It exists because a model's computation
evicts the general path from the CPU's caches, which slows every small collective.

- `operations`: torch's collectives and point-to-point calls. `arguments` reads their arguments.
- `steps`: a collective on the general path. `tensors` turns its tensors into plain memory.
- `scheduler`: runs a collective on the caller's thread, or queues it.
- `sparse`: `all_reduce` of a sparse tensor. `observers`: the profiler, and fake and meta tensors.
- `work`: the handles that calls return. `errors` gives our errors torch's type as well.
- `gloo`: the bridge that carries the payload between hosts.
"""
