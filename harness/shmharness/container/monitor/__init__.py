"""Runs beside a user's command, to measure its use of /dev/shm and to inject its fault.

Start reading at `__main__`. `sampler` does the measuring, and `faults` injects. The host controls
the monitor through the files of `model.monitor_files`.

In Docker the command has a container to itself, and the monitor runs in up to three others:

- The watcher owns the command's /dev/shm. It samples it, and injects the faults that send no
  signal.
- The probe has the command's other options, and reports whether they took effect.
- The killer shares the command's pid namespace. It measures the other kinds of shared memory,
  injects the faults that send signals, and ends the command at its deadline if the host has died.

With the namespaces engine, one monitor in the role `main` starts the command and does all three.
In a pod, the helper is both the watcher and the killer: see `PodMonitor`.
"""
