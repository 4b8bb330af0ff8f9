"""The queues for an engine's devices. A batch forms whenever a device has room, from whatever is waiting."""

import functools
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from typing import NamedTuple

from bridge.engine.lane import Lane
from bridge.engine.pieces import Piece
from bridge.errors import DeviceLostError, OutOfMemoryError
from bridge.forward.profile import Profile
from bridge.forward.request import Matrix
from bridge.frames.batches import Budget, next_batch
from bridge.model.device import CPU, Device

# Planning looks no further into the queue, so that its cost does not grow with the queue.
_HORIZON = 512
# On a GPU, a piece may lack memory only because another batch had it, or had left the arena in fragments.
_GPU_ATTEMPTS = 3


class Work(NamedTuple):
    """How and where to run some pieces. Within one `group`, any of the `run` functions may be given any piece."""

    run: Callable[[Device, Sequence[Piece]], list[Matrix]]
    group: Hashable
    devices: tuple[Device, ...]
    is_live: bool = False
    """The pieces of live streams go before all others."""


@dataclass(eq=False)
class _Task:
    piece: Piece
    work: Work
    profile: Profile
    attempts_alone: int = 0
    since: float = field(default_factory=time.perf_counter)
    future: Future[Matrix] = field(default_factory=Future)

    def start(self) -> bool:
        """False if it has been cancelled. One that was put back has started already."""
        return self.future.running() or self.future.set_running_or_notify_cancel()

    def is_like(self, other: "_Task") -> bool:
        """Whether the two can share a batch."""
        return self.work.group == other.work.group and self.piece.shape == other.piece.shape


class Scheduler:
    """Runs pieces on worker threads. Cancelled pieces are dropped, and a bad piece fails only itself."""

    def __init__(self) -> None:
        self.lanes: dict[Device, Lane] = {}
        self.totals = Profile()
        self.waiting_frames = 0
        self._queues: defaultdict[tuple[bool, tuple[Device, ...]], list[_Task]] = defaultdict(list)
        self._deferred: weakref.WeakSet[_Task] = weakref.WeakSet()
        self._changed = threading.Condition()
        self._closed = False
        self._workers: list[threading.Thread] = []

    def add_device(self, device: Device, budget: Budget, workers: int = 1) -> None:
        """Start the workers for a device, unless it has them."""
        with self._changed:
            if device not in self.lanes:
                lane = self.lanes[device] = Lane(device, budget, workers)
                for _ in range(workers):
                    self._workers.append(threading.Thread(target=self._work, args=[lane], name="device", daemon=True))
                    self._workers[-1].start()

    def drop_device(self, device: Device, error: DeviceLostError) -> None:
        """Run nothing more there. Work that no other device can take fails with `error`."""
        with self._changed:
            self.lanes[device].lose(error)
            for (_, devices), queue in self._queues.items():
                if not self.working(devices):
                    self._abandon(queue, error)
            self._changed.notify_all()

    def working(self, devices: Sequence[Device]) -> list[Device]:
        """Those of `devices` that have not been dropped."""
        return [device for device in devices if not self.lanes[device].failure]

    def submit(self, pieces: Sequence[Piece], work: Work, profile: Profile) -> list[Future[Matrix]]:
        """Queue `pieces`."""
        tasks = [_Task(piece, work, profile) for piece in pieces]
        with self._changed:
            if self._closed:
                raise CancelledError
            if not self.working(work.devices):
                raise DeviceLostError(self.lanes[work.devices[0]].failure)
            self._queues[work.is_live, work.devices].extend(tasks)
            self.waiting_frames += _frames(tasks)
            self._changed.notify_all()
        return [task.future for task in tasks]

    def defer(self, piece: Piece, work: Work, profile: Profile) -> Callable[[], Matrix]:
        """Note a live stream's step, and return a function that gives its output.

        The first such call runs all the steps that have been noted by then as one batch: on the CPU, on its own thread.
        """
        # A stream's profile has only the time of the device's threads.
        task = _Task(piece, work, Profile() if work.devices == (CPU,) else profile)
        with self._changed:
            self._deferred.add(task)
        return functools.partial(self._resolve, task)

    def _resolve(self, task: _Task) -> Matrix:
        with self._changed:
            batch = list(filter(task.is_like, self._deferred)) if task in self._deferred else []
            self._deferred -= set(batch)
            if self._closed:
                _fail(batch, CancelledError())
            elif batch and task.work.devices != (CPU,):
                self._put_back(batch)
        if batch and task.work.devices == (CPU,) and not task.future.done():
            try:
                self._run(self.lanes[CPU], batch)
            except BaseException:  # such as Ctrl-C, after which other threads must not wait for ever
                for other in batch:
                    other.future.cancel()
                raise
        return task.future.result()

    def close(self) -> None:
        """Cancel what is waiting, and wait for what is running."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for worker in self._workers:
            worker.join()
        for queue in self._queues.values():
            self._abandon(queue, CancelledError())

    def _abandon(self, queue: list[_Task], error: BaseException) -> None:
        _fail(queue, error)
        self.waiting_frames -= _frames(queue)
        queue.clear()

    def _work(self, lane: Lane) -> None:
        while taken := self._take(lane):
            if batch := [task for task in taken if task.start()]:
                self._run(lane, batch)
            # Do not keep the last results alive while idle.
            del taken, batch
            with self._changed:
                lane.running -= 1
                self._changed.notify_all()

    def _next_queue(self, lane: Lane) -> list[_Task]:
        """The queue that `lane` should serve now, or an empty one. Work goes to the least busy device that has room."""

        def is_turn(devices: tuple[Device, ...]) -> bool:
            free = [other for other in map(self.lanes.__getitem__, devices) if other.has_room]
            return min(free, key=lambda other: (other.running, other.last_start), default=None) is lane

        queues = (queue for (_, devices), queue in self._queues.items() if queue and is_turn(devices))
        return min(queues, key=lambda queue: (not queue[0].work.is_live, queue[0].since), default=[])

    def _take(self, lane: Lane) -> list[_Task]:
        with self._changed:
            while not self._closed:
                if not (queue := self._next_queue(lane)):
                    self._changed.wait()
                else:
                    ahead, first = queue[:_HORIZON], queue[0]
                    alike = list(filter(first.is_like, ahead))
                    batch = [alike[i] for i in next_batch([task.piece.frames for task in alike], lane.budget)]
                    taken = set(batch)
                    queue[:_HORIZON] = [task for task in ahead if task not in taken]
                    self.waiting_frames -= _frames(batch)
                    lane.running, lane.last_start = lane.running + 1, time.perf_counter()
                    self._changed.notify_all()  # it may now be another device's turn
                    return batch
            return []

    def _run(self, lane: Lane, batch: list[_Task]) -> None:
        start, padded = time.perf_counter(), max(task.piece.frames for task in batch) * len(batch)
        try:
            outputs = batch[0].work.run(lane.device, [task.piece for task in batch])
        except DeviceLostError as error:
            with self._changed:
                self._put_back(batch)
                self.drop_device(lane.device, error)
            return
        except Exception as error:
            is_short_of_memory = isinstance(error, OutOfMemoryError | MemoryError)
            batch[0].attempts_alone += len(batch) == 1
            may_retry = is_short_of_memory and lane.device.gpu is not None and batch[0].attempts_alone < _GPU_ATTEMPTS
            if len(batch) == 1 and not may_retry:
                batch[0].future.set_exception(error)
                return
            if is_short_of_memory:
                with self._changed:
                    lane.back_off(padded if len(batch) > 1 else None)
                    self._put_back(batch)
                return
        else:
            self._account(lane, batch, start, padded)
            for task, output in zip(batch, outputs, strict=True):
                task.future.set_result(output)
            return
        self._run(lane, batch[: len(batch) // 2])
        self._run(lane, batch[len(batch) // 2 :])

    def _put_back(self, batch: list[_Task]) -> None:
        work = batch[0].work
        (queue := self._queues[work.is_live, work.devices])[:0] = batch
        self.waiting_frames += _frames(batch)
        if not self.working(work.devices):
            self._abandon(queue, DeviceLostError(self.lanes[work.devices[0]].failure))
        self._changed.notify_all()

    def _account(self, lane: Lane, batch: list[_Task], start: float, padded: int) -> None:
        seconds, frames = time.perf_counter() - start, _frames(batch)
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
                    fill=min(padded / lane.budget.frames, 1) / len(batch),
                )
                task.profile.add(part)
                self.totals.add(part)
            lane.count_success()


def _fail(tasks: Sequence[_Task], error: BaseException) -> None:
    for task in filter(_Task.start, tasks):
        task.future.set_exception(error)


def _frames(tasks: Sequence[_Task]) -> int:
    return sum(task.piece.frames for task in tasks)
