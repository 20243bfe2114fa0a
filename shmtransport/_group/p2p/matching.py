"""The data structure behind what MPI calls the posted-receive and unexpected-message queues."""

import itertools
from collections import deque
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")
Key = tuple[int, int, int | None]  # kind, tag and source; in a receive, None matches any source

_SPARE_KEYS = 64


class Entry(NamedTuple, Generic[T]):
    """An item that is in a `MatchQueue`, or once was. Entries sort from oldest to newest."""

    number: int
    item: T
    items: dict[int, T]

    def take(self) -> bool:
        """Remove the item, and return False if another thread was first.

        This needs no lock. It also calls nothing, so Ctrl-C cannot land after the removal.
        """
        try:
            del self.items[self.number]
        except KeyError:
            return False
        return True


class MatchQueue(Generic[T]):
    """Finds the oldest item for a key without a search. Each call needs the owner's lock."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._items: dict[int, T] = {}
        self._order: dict[Key, deque[int]] = {}  # `_first` drops the numbers of taken items
        self._prune_at = _SPARE_KEYS

    def __bool__(self) -> bool:
        return bool(self._items)

    def put(self, key: Key, item: T, *, is_oldest: bool = False) -> Entry[T]:
        """Add the item as the newest, or as the oldest."""
        if len(self._order) > self._prune_at:
            self._order = {each: self._order[each] for each in self.keys_in_use()}
            self._prune_at = 2 * len(self._order) + _SPARE_KEYS
        entry = Entry(next(self._numbers) * (-1 if is_oldest else 1), item, self._items)
        self._first(key)
        numbers = self._order.setdefault(key, deque())
        numbers.insert(0 if is_oldest else len(numbers), entry.number)
        self._items[entry.number] = item
        return entry

    def oldest(self, keys: Iterable[Key]) -> Entry[T] | None:
        """Return the oldest item under any of those keys. It stays until it is taken."""
        return min(filter(None, map(self._first, keys)), default=None)

    def _first(self, key: Key) -> Entry[T] | None:
        numbers = self._order.get(key)
        while numbers:
            if (item := self._items.get(numbers[0])) is not None:
                return Entry(numbers[0], item, self._items)
            numbers.popleft()
        return None

    def keys_in_use(self) -> list[Key]:
        """Return the keys that have at least one item."""
        return list(filter(self._first, self._order))

    def clear(self) -> None:
        """Drop every item."""
        self._items.clear()
