"""Finds out why shared memory fails in a container, and how to fix it.

There is one package for each subcommand: `doctor` inspects a machine or a container, `explain`
reads a log, and `lint` reads Compose files and Kubernetes manifests. Start reading at `findings`,
which defines what all three report. `fixes` writes the advice for each cause, from the settings in
`platforms` and the ways out in `programs`. `cluster` connects to a Kubernetes API server.
"""
