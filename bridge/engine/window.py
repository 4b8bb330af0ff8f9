"""Read ahead on a thread, by a bounded amount."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

T = TypeVar("T")

# One being written and one being computed.
_ALWAYS_AHEAD = 2


def read_ahead(
    items: Iterable[T], size: Callable[[T], int], limit: float, discard: Callable[[T], object]
) -> Generator[T, None, None]:
    """Yield `items`, drawing more while those not yet done with have a total `size` under `limit`.

    An exception from `items` is raised in its turn. If the consumer leaves early, what was drawn goes
    to `discard`.
    """
    drawn: deque[T] = deque()
    changed = threading.Condition()
    total, left = 0, False
    ending: list[BaseException | None] = []

    def draw() -> None:
        nonlocal total
        failure = None
        try:
            for item in items:
                with changed:
                    if left:
                        discard(item)
                        return
                    drawn.append(item)
                    total += size(item)
                    del item
                    changed.notify_all()
                    while not left and total >= limit and len(drawn) >= _ALWAYS_AHEAD:
                        changed.wait()
                    if left:
                        return
        except BaseException as error:
            failure = error
        with changed:
            ending.append(failure)
            changed.notify_all()

    threading.Thread(target=draw, name="read-ahead", daemon=True).start()
    try:
        while True:
            with changed:
                changed.wait_for(lambda: drawn or ending)
            if not drawn:
                break
            yield drawn[0]
            with changed:
                total -= size(drawn.popleft())
                changed.notify_all()
        if failure := ending.pop():
            raise failure
    finally:
        with changed:
            left = True
            changed.notify_all()
            while drawn:
                discard(drawn.pop())
