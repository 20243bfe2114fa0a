"""The data that the host and the containers exchange.

Start with `cell`, which describes one test. The host sends it to a container in a `job`, and gets
back an `outcome` and a `history`.

- `conditions` checks that a container is what its cell asked for, using what `observe` reads.
- `capabilities` finds the programs, packages and CPUs that cells can use.
- `engine_requests` lets a cell ask the host to kill, start or pause a container.
- `monitor_files` names the files between the host and the monitor of a user's command.
- `cell_files` and `pod_logs` send a cell's files and output to a host that cannot see them.
- `junit` reads pytest's reports.

Every container imports this package, so it uses none of the host's third-party packages. The field
names in `cell` and `outcome`, and the events of `history`, are stored in results files. Renaming
one would stop old results from opening.
"""
