"""Engines, which start the containers of a cell.

Start reading at `base`, which defines the `Engine` and `Launch` protocols. There are three
engines: `docker` (also for Podman), `kubernetes`, and `namespaces`, which needs only `unshare` and
is the shortest example. `registry` chooses one for a run. They share `scratch` (temporary
directories), `memory_watch` (OOM kills and peak memory) and `in_image` (running an image's own
Python).

CONTRIBUTING.md has the steps for adding an engine.
"""
