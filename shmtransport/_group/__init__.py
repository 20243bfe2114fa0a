"""Collectives among the ranks of a group."""

from shmtransport._group.group import Group

__all__ = ["Group"]
