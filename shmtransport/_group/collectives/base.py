"""The three primitives that every collective of a `Group` reduces to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from shmtransport._native import Buffer

ALL_RANKS = -1


class Collectives(Protocol):
    """Runs collectives among some ranks, all of which must make the same call.

    Lists and roots are indexed by position among those ranks. A `dtype` of None is read from the
    buffer's format. If the ranks disagree, all of them raise MismatchError, no buffer changes, and
    later calls still work. Any other failure of a call that has begun is final.
    """

    def reduce(self, buffer: Buffer, op: str, dtype: str | None, root: int, /) -> None:
        """Reduce in place, on `root` or on ALL_RANKS. A workspace combines its ranks in order."""

    def reduce_scatter(
        self, output: Buffer, inputs: Sequence[Buffer], op: str, dtype: str | None, /
    ) -> None:
        """Reduce every rank's `inputs[i]` into the `output` of rank i, which may be that input."""

    def exchange(
        self, label: str, sends: Sequence[Buffer | None], receives: Sequence[Buffer | None], /
    ) -> None:
        """Copy `sends[j]` of rank i to `receives[i]` of rank j. None stands for no bytes.

        `label` describes the call in at most 63 characters, and must be the same on all ranks.
        """

    def abandon(self) -> None:
        """Make the collectives of every rank fail from now on. It may be called again."""
