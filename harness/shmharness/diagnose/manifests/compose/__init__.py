"""Compose: files are grouped, and merged into `projects` of `services`, which the `rules` judge."""
