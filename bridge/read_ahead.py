"""Read items on a thread, a bounded way ahead of whoever uses them."""

import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Generic, TypeVar

T = TypeVar("T")

# Whatever their size: one item in use, and one being made ready.
_ALWAYS_AHEAD = 2


class ReadAhead(Generic[T]):
    """The items that have been read and not yet dropped."""

    def __init__(
        self,
        items: Iterable[T],
        size: Callable[[T], int],
        max_size: float,
        *,
        max_count: float = math.inf,
        discard: Callable[[T], object] = lambda _: None,
    ) -> None:
        """Start reading `items`.

        Reading pauses at either limit. `discard` gets each item that is still held at `close`.
        """
        self._size, self._max_size, self._max_count, self._discard = size, max_size, max_count, discard
        self._held: deque[T] = deque()
        self._changed = threading.Condition()
        self._dropped = self._held_size = self._replays = 0
        self._wanted: float = 0
        self._has_ended = self._is_closed = False
        self._failure: BaseException | None = None
        threading.Thread(target=self._read, args=(items,), name="read-ahead", daemon=True).start()

    def oldest(self) -> T | None:
        """Wait for the oldest item; None after the last. A failure to read is raised in its turn."""
        with self._changed:
            self._changed.wait_for(lambda: self._held or self._has_ended)
            if not self._held and self._failure:
                raise self._failure
            return self._held[0] if self._held else None

    def take(self, size: float, seconds: float) -> list[T]:
        """Wait until the items are of that `size`, for at most that long, and take them all."""
        with self._changed:
            self._wanted = min(size, self._max_size)
            self._changed.wait_for(lambda: (self._held and self._held_size >= self._wanted) or self._has_ended, seconds)
            items, self._wanted = list(self._held), 0
            if self.is_exhausted and self._failure:
                raise self._failure
            if not self._has_room():
                self._changed.notify_all()
            self._held.clear()
            self._held_size, self._dropped = 0, self._dropped + len(items)
            return items

    @property
    def is_exhausted(self) -> bool:
        """Whether reading has ended, and no item is left."""
        return self._has_ended and not self._held

    def drop_oldest(self) -> None:
        """Drop the oldest item, which makes room to read more."""
        with self._changed:
            self._held_size -= self._size(self._held.popleft())
            self._dropped += 1
            self._changed.notify_all()

    def replay(self) -> Iterator[T]:
        """Every item that is held, then each new one, without dropping any. An earlier replay ends."""
        with self._changed:
            self._replays += 1
            self._changed.notify_all()
            return self._items_from(self._dropped, self._replays)

    def close(self) -> None:
        """Stop reading and replaying."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            while self._held:
                self._discard(self._held.pop())

    def _items_from(self, index: int, replay: int) -> Iterator[T]:
        while True:
            with self._changed:
                while (is_current := replay == self._replays and not self._is_closed) and not self._has_ended:
                    if index < self._dropped + len(self._held):
                        break
                    self._changed.wait()
                if not is_current or index >= self._dropped + len(self._held):
                    return
                item = self._held[index - self._dropped]
            yield item
            index += 1

    def _has_room(self) -> bool:
        is_within_limits = self._held_size < self._max_size and len(self._held) < self._max_count
        return is_within_limits or len(self._held) < _ALWAYS_AHEAD

    def _read(self, items: Iterable[T]) -> None:
        try:
            for item in items:
                with self._changed:
                    if self._is_closed:
                        self._discard(item)
                        break
                    self._held.append(item)
                    self._held_size += self._size(item)
                    del item
                    if self._held_size >= self._wanted:
                        self._changed.notify_all()
                    self._changed.wait_for(lambda: self._is_closed or self._has_room())
                    if self._is_closed:
                        break
        except BaseException as error:
            self._failure = error
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()


def read_ahead(
    items: Iterable[T], size: Callable[[T], int], max_size: float, discard: Callable[[T], object]
) -> Generator[T, None, None]:
    """Iterate over a `ReadAhead`. An item counts against `max_size` until the next is asked for."""
    with closing(ReadAhead(items, size, max_size, discard=discard)) as ahead:
        while (item := ahead.oldest()) is not None:
            yield item
            del item
            ahead.drop_oldest()
