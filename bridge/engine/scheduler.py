"""One queue for a device. A batch forms whenever the device has room, from whatever is waiting."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field, replace

from bridge.engine.pieces import Piece
from bridge.errors import OutOfMemoryError
from bridge.forward.profile import Profile
from bridge.forward.request import Matrix
from bridge.frames.batches import Budget, next_batch

log = logging.getLogger(__name__)

RunBatch = Callable[[Sequence[Piece]], list[Matrix]]

# Planning looks no further into the queue, so that its cost does not grow with the queue.
_HORIZON = 512
# A live step is so short that reading the weights takes longer than the arithmetic. So where there are many streams,
# one waits a moment for company.
_LIVE_COMPANY, _LIVE_WAIT_SECONDS = 8, 0.03


@dataclass(eq=False)
class _Task:
    piece: Piece
    run: RunBatch
    group: Hashable
    profile: Profile
    since: float = field(default_factory=time.perf_counter)
    future: Future[Matrix] = field(default_factory=Future)


class Scheduler:
    """Runs pieces on worker threads. Cancelled pieces are dropped, and a bad piece fails only itself."""

    def __init__(self, budget: Budget, workers: int = 1) -> None:
        self.budget = budget
        self.totals = Profile()
        self.waiting_frames = 0
        self._waiting: list[_Task] = []
        self._live: list[_Task] = []
        self._recent_streams: deque[Profile] = deque(maxlen=4 * _LIVE_COMPANY)
        self._changed = threading.Condition()
        self._closed = False
        self._workers = [threading.Thread(target=self._work, name="device", daemon=True) for _ in range(workers)]
        for worker in self._workers:
            worker.start()

    def submit(
        self, pieces: Sequence[Piece], run: RunBatch, group: Hashable, profile: Profile, *, is_live: bool = False
    ) -> list[Future[Matrix]]:
        """Queue `pieces`. Within one `group`, any of the `run` functions may be given any of the pieces.

        Those of a live stream go before all others.
        """
        tasks = [_Task(piece, run, (group, piece.shape), profile) for piece in pieces]
        with self._changed:
            if self._closed:
                raise CancelledError
            (self._live if is_live else self._waiting).extend(tasks)
            self._recent_streams.extend([profile] * is_live)
            self.waiting_frames += sum(piece.frames for piece in pieces)
            self._changed.notify_all()
        return [task.future for task in tasks]

    def close(self) -> None:
        """Cancel what is waiting, and wait for what is running."""
        with self._changed:
            self._closed = True
            for task in (*self._live, *self._waiting):
                task.future.cancel()
            self._changed.notify_all()
        for worker in self._workers:
            worker.join()

    def _work(self) -> None:
        while taken := self._take():
            if batch := [task for task in taken if task.future.set_running_or_notify_cancel()]:
                self._run(batch)
            # Do not keep the last results alive while idle.
            del taken, batch

    def _take(self) -> list[_Task]:
        with self._changed:
            self._changed.wait_for(lambda: self._live or self._waiting or self._closed)
            if self._live and not self._waiting and len(set(map(id, self._recent_streams))) > _LIVE_COMPANY:
                patience = self._live[0].since + _LIVE_WAIT_SECONDS - time.perf_counter()
                self._changed.wait_for(lambda: len(self._live) >= _LIVE_COMPANY or self._closed, patience)
                self._changed.wait_for(lambda: self._live or self._waiting or self._closed)  # another worker was first
            if self._closed:
                return []
            queue = self._live or self._waiting
            ahead = queue[:_HORIZON]
            alike = [task for task in ahead if task.group == ahead[0].group]
            batch = [alike[i] for i in next_batch([task.piece.frames for task in alike], self.budget)]
            taken = set(batch)
            queue[:_HORIZON] = [task for task in ahead if task not in taken]
            self.waiting_frames -= sum(task.piece.frames for task in batch)
            return batch

    def _run(self, batch: list[_Task]) -> None:
        start, padded = time.perf_counter(), max(task.piece.frames for task in batch) * len(batch)
        try:
            outputs = batch[0].run([task.piece for task in batch])
        except Exception as error:
            if len(batch) == 1:
                batch[0].future.set_exception(error)
                return
            if isinstance(error, OutOfMemoryError | MemoryError) and padded // 2 < self.budget.frames:
                self.budget = replace(self.budget, frames=padded // 2)
                log.warning("Memory ran out; batches now hold at most %d frames", self.budget.frames)
        else:
            self._account(batch, start, padded)
            for task, output in zip(batch, outputs, strict=True):
                task.future.set_result(output)
            return
        self._run(batch[: len(batch) // 2])
        self._run(batch[len(batch) // 2 :])

    def _account(self, batch: list[_Task], start: float, padded: int) -> None:
        seconds, frames = time.perf_counter() - start, sum(task.piece.frames for task in batch)
        with self._changed:
            for task in batch:
                share = task.piece.frames / frames
                part = Profile(
                    queued_seconds=start - task.since,
                    inference_seconds=seconds * share,
                    pieces=1,
                    batches=1 / len(batch),
                    frames=task.piece.frames,
                    padded_frames=padded * share,
                    fill=min(padded / self.budget.frames, 1) / len(batch),
                )
                task.profile.add(part)
                self.totals.add(part)
