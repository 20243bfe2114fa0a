"""Letters that wait for a claim, or claims for a letter, found without a search."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")
Slot = tuple[int, int]  # kind, tag
Source = int | None  # a claim's None is any rank


class Pigeonholes(Generic[T]):
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._holes: dict[Slot, dict[Source, OrderedDict[int, T]]] = {}  # none is empty

    def __bool__(self) -> bool:
        return bool(self._holes)

    def put(self, slot: Slot, source: Source, item: T) -> int:
        """Return a number, for `discard`."""
        number = next(self._numbers)
        self._holes.setdefault(slot, {}).setdefault(source, OrderedDict())[number] = item
        return number

    def take(self, slot: Slot, sources: Iterable[Source] | None) -> T | None:
        """The oldest item from those sources, or from any."""
        row = self._holes.get(slot, {})
        firsts = [(next(iter(row[each])), each) for each in sources or row if each in row]
        if not firsts:
            return None
        number, source = min(firsts)
        return self.discard(slot, source, number)

    def discard(self, slot: Slot, source: Source, number: int) -> T | None:
        row = self._holes.get(slot, {})
        if number not in row.get(source, ()):
            return None
        item = row[source].pop(number)
        if not row[source]:
            del row[source]
        if not row:
            del self._holes[slot]
        return item

    def sources(self) -> Iterator[tuple[Slot, Source]]:
        return ((slot, source) for slot, row in self._holes.items() for source in row)

    def clear(self) -> None:
        self._holes.clear()
