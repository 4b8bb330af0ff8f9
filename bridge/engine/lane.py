"""How much work one device is given. That shrinks when its memory runs out, and grows back."""

import logging
from dataclasses import replace

from bridge.errors import DeviceLostError
from bridge.frames.batches import Budget
from bridge.model.device import Device

log = logging.getLogger(__name__)

# The batches that must succeed before larger ones are tried. It doubles each time that they fail again.
_LEAST_PATIENCE, _MOST_PATIENCE = 16, 1024


class Lane:
    """One device's share of a scheduler, whose lock guards it."""

    def __init__(self, device: Device, budget: Budget, workers: int) -> None:
        self.device, self.budget, self.full_budget = device, budget, budget
        self.workers = self._most_running = workers
        self.running, self.last_start, self.batches = 0, 0.0, 0
        self.failure = ""
        """Why the device was dropped, if it was."""
        self._patience, self._successes, self._has_grown = _LEAST_PATIENCE, 0, False

    @property
    def has_room(self) -> bool:
        """Whether it may start another batch."""
        return not self.failure and self.running < self._most_running

    def lose(self, error: DeviceLostError) -> None:
        """Take no more work."""
        if not self.failure:
            self.failure = str(error)
            log.error("Dropping a device, because %s", error)

    def back_off(self, frames: int | None) -> None:
        """Run one batch at a time, of at most half the `frames` of the one that ran out of memory."""
        if self._has_grown:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        self._most_running, self._successes, self._has_grown = 1, 0, False
        if frames and frames // 2 < self.budget.frames:
            self.budget = replace(self.budget, frames=frames // 2)
            log.warning("Memory ran out on %s; batches now hold at most %d frames", self.device, frames // 2)

    def count_success(self) -> None:
        """Note a batch that ran. After enough of them, undo one step of `back_off`."""
        self.batches, self._successes = self.batches + 1, self._successes + 1
        if self._successes < self._patience:
            return
        if self._has_grown:
            self._patience = _LEAST_PATIENCE
        self._successes, self._has_grown = 0, (self.budget, self._most_running) != (self.full_budget, self.workers)
        if self.budget == self.full_budget:
            self._most_running = self.workers
        else:
            self.budget = replace(self.budget, frames=min(2 * self.budget.frames, self.full_budget.frames))
            log.info("Batches on %s may hold %d frames again", self.device, self.budget.frames)
