"""The utterances that have been read but not answered, kept so that they can be sent again."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator

from bridge.engine.request import Utterance
from bridge.rpc.codec import check_size

_LIMIT_BYTES = 8 << 20
_LIMIT_COUNT = 256


class Backlog:
    """Reads `utterances` on a thread of its own, a bounded way ahead of the answers."""

    def __init__(self, utterances: Iterable[Utterance]) -> None:
        self._waiting: deque[Utterance] = deque()
        self._changed = threading.Condition()
        self._answered = self._bytes = self._replay = 0
        self._ended = self._closed = False
        self._failure: BaseException | None = None
        threading.Thread(target=self._read, args=(utterances,), name="read-ahead", daemon=True).start()

    def replay(self) -> Iterator[Utterance]:
        """Every unanswered utterance, then each new one. Any earlier replay ends."""
        with self._changed:
            self._replay += 1
            self._changed.notify_all()
            return self._from(self._answered, self._replay)

    def oldest(self) -> Utterance | None:
        """Waits for the utterance whose answer is due; None after the last. A failure to read is raised here."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._ended)
            if not self._waiting and self._failure:
                raise self._failure
            return self._waiting[0] if self._waiting else None

    def answer(self) -> None:
        """Drop the oldest."""
        with self._changed:
            self._bytes -= self._waiting.popleft().features.nbytes
            self._answered += 1
            self._changed.notify_all()

    def close(self) -> None:
        """Stop reading and replaying."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _from(self, index: int, replay: int) -> Iterator[Utterance]:
        while True:
            with self._changed:
                while (is_due := replay == self._replay and not self._closed) and not self._ended:
                    if index < self._answered + len(self._waiting):
                        break
                    self._changed.wait()
                if not is_due or index >= self._answered + len(self._waiting):
                    return
                utterance = self._waiting[index - self._answered]
            yield utterance
            index += 1

    def _has_room(self) -> bool:
        return len(self._waiting) < 2 or (self._bytes < _LIMIT_BYTES and len(self._waiting) < _LIMIT_COUNT)

    def _read(self, utterances: Iterable[Utterance]) -> None:
        try:
            for utterance in utterances:
                check_size(utterance.key, utterance.features.shape, utterance.ivectors)
                with self._changed:
                    self._waiting.append(utterance)
                    self._bytes += utterance.features.nbytes
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._closed or self._has_room())
                    if self._closed:
                        break
        except BaseException as error:
            self._failure = error
        with self._changed:
            self._ended = True
            self._changed.notify_all()
