"""One queue for a device. A batch forms whenever the device is free, from whatever is waiting."""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field

from bridge.engine.pieces import Piece
from bridge.engine.planning import Policy, plan_batch
from bridge.engine.request import Matrix

Run = Callable[[Sequence[Piece]], list[Matrix]]

# Planning looks no further into the queue, so that its cost does not grow with the queue.
_HORIZON = 512


@dataclass
class Load:
    """What a scheduler has done and has waiting."""

    batches: int = 0
    pieces: int = 0
    waiting_frames: int = 0


@dataclass(eq=False)
class _Task:
    piece: Piece
    run: Run
    group: Hashable
    future: Future[Matrix] = field(default_factory=Future)


class Scheduler:
    """Runs pieces on a worker thread. Cancelled pieces are dropped, and a bad piece fails only itself."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.load = Load()
        self._waiting: list[_Task] = []
        self._changed = threading.Condition()
        self._closed = False
        self._worker = threading.Thread(target=self._work, name="scheduler", daemon=True)
        self._worker.start()

    def submit(self, pieces: Sequence[Piece], run: Run, group: Hashable) -> list[Future[Matrix]]:
        """Queue `pieces`. Within one `group`, any of the `run` functions may be given any of the pieces."""
        tasks = [_Task(piece, run, (group, piece.shape)) for piece in pieces]
        with self._changed:
            if self._closed:
                raise CancelledError
            self._waiting += tasks
            self.load.waiting_frames += sum(len(piece.features) for piece in pieces)
            self._changed.notify()
        return [task.future for task in tasks]

    def close(self) -> None:
        """Cancel what is waiting, and wait for what is running."""
        with self._changed:
            self._closed = True
            for task in self._waiting:
                task.future.cancel()
            self._changed.notify()
        self._worker.join()

    def _work(self) -> None:
        while taken := self._take():
            if batch := [task for task in taken if task.future.set_running_or_notify_cancel()]:
                self._run(batch)
            # Do not keep the last results alive while idle.
            del taken, batch

    def _take(self) -> list[_Task]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            if self._closed:
                return []
            ahead = self._waiting[:_HORIZON]
            alike = [task for task in ahead if task.group == ahead[0].group]
            batch = [alike[i] for i in plan_batch([len(task.piece.features) for task in alike], self.policy)]
            taken = set(batch)
            self._waiting[:_HORIZON] = [task for task in ahead if task not in taken]
            self.load.waiting_frames -= sum(len(task.piece.features) for task in batch)
            return batch

    def _run(self, batch: list[_Task]) -> None:
        try:
            outputs = batch[0].run([task.piece for task in batch])
        except Exception as error:
            if len(batch) == 1:
                batch[0].future.set_exception(error)
            else:
                self._run(batch[: len(batch) // 2])
                self._run(batch[len(batch) // 2 :])
            return
        self.load.batches += 1
        self.load.pieces += len(batch)
        for task, output in zip(batch, outputs, strict=True):
            task.future.set_result(output)
