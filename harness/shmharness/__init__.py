"""Tests shared-memory transports in real containers. Its interface is the `shmharness` command."""
