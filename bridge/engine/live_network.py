"""A network for live streams, whose frames arrive a few at a time. All streams' steps are batched together."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bridge.engine.io_binding import Arrays, Tables
from bridge.engine.local_model import LocalModel
from bridge.engine.pieces import Piece
from bridge.engine.postprocess import Postprocessor
from bridge.engine.runner import Runner
from bridge.engine.scheduler import Work
from bridge.engine.stream_states import StateStore, StreamState
from bridge.errors import InputError
from bridge.forward.profile import Profile
from bridge.forward.request import Forwarder, Matrix, NetworkInput, Options, Utterance
from bridge.frames.context import ContextWindow
from bridge.frames.tolerance import agree
from bridge.importer.prepare import prepare_stream
from bridge.model.description import MOST_STEPS
from bridge.model.device import Device

# As in Kaldi's looped decoder, and then rounded up to suit the network.
_LEAST_STEP_FRAMES = 24
_MOST_CONTEXT = 200


class NetworkStream(Protocol):
    """Turns one live stream's frames into scores."""

    def push(self, inputs: Sequence[NetworkInput]) -> Iterator[list[Matrix]]:
        """For each input, the scores that it completes. They must all be taken before the next push.

        It is faster, with the same result, to give several at once, or to push into other streams before taking any.
        """


@dataclass(frozen=True, eq=False, kw_only=True)
class _Run(Piece):
    state: StreamState | None = None
    """Held so that its rows go to no other stream meanwhile."""
    rows: tuple[int, int]
    """Where in its page the state is, and where the next one goes."""


class CarriedNetwork:
    """An nnet3 network that carries its state, and gives the scores of Kaldi's looped decoder."""

    def __init__(
        self, model: LocalModel, options: Options, subsampling: int, least_frames: int = _LEAST_STEP_FRAMES
    ) -> None:
        self._engine, self._description, self.subsampling = model.engine, model.description, subsampling
        content, self.layout = prepare_stream(model.source, subsampling, least_frames, self._engine.precision)
        self.step_frames, self.lookahead = self.layout.step_frames, self.layout.lookahead
        # A step is too small to share among threads.
        self._runners = self._engine.place(model.name, content, self._warm_up, threads=1)
        self._states = StateStore(self._runners, self.layout.states)
        self._postprocessor = Postprocessor.plan(options, model.description, use_device=False)

    def start(self, profile: Profile) -> NetworkStream:
        """A new stream, whose share of the batches is added to `profile`. It stays on the device with the fewest."""
        devices = list(self._runners)
        return _CarriedStream(self, self._states.take(self._engine.scheduler.working(devices) or devices), profile)

    def defer(self, steps: Sequence[Matrix], state: StreamState, profile: Profile) -> Callable[[], Matrix]:
        """A function that gives the scores of a stream's next steps, up to MOST_STEPS of them."""
        page, frames = state.page, np.concatenate(steps)

        def run(device: Device, batch: Sequence[Piece]) -> list[Matrix]:
            scores = self._run(self._runners[device], page.tables, batch)
            self._postprocessor.in_place("live", scores.reshape(-1, scores.shape[2]))
            return list(scores)

        piece = _Run(frames, slice(None), len(steps), len(frames), state=state, rows=state.advance())
        return self._engine.scheduler.defer(piece, Work(run, page, (page.device,), is_live=True), profile)

    def _run(self, runner: Runner, tables: Tables, batch: Sequence[Piece]) -> Matrix:
        rows = np.array([piece.rows for piece in batch if isinstance(piece, _Run)], np.int64)
        frames = np.array([piece.features for piece in batch])
        feed: Arrays = {"frames": frames, "rows": rows[:, 0].copy(), "next_rows": rows[:, 1:].copy()}
        return runner.step(
            feed, tables, (len(batch), frames.shape[1] // self.subsampling, self._description.output_dim)
        )

    def _warm_up(self, runner: Runner) -> None:
        frames = np.zeros((self.step_frames, self._description.input_dim + self._description.ivector_dim), np.float32)
        self._run(runner, runner.zeros(2, self.layout.states), [_Run(frames, slice(None), 1, len(frames), rows=(0, 1))])


class _CarriedStream:
    def __init__(self, network: CarriedNetwork, state: StreamState, profile: Profile) -> None:
        self._network, self._state, self._profile, layout = network, state, profile, network.layout
        self._time = -layout.warm_up_steps * layout.step_frames  # of the next step's first output
        self._held: Matrix | None = None
        self._count = 0
        self._ivector: Matrix | None = None

    def push(self, inputs: Sequence[NetworkInput]) -> Iterator[list[Matrix]]:
        ready = [list(self._steps(*each)) for each in inputs]
        frames = [rows for steps in ready for rows, _ in steps]
        runs = (frames[start : start + MOST_STEPS] for start in range(0, len(frames), MOST_STEPS))
        deferred = (self._network.defer(run, self._state, self._profile) for run in runs)
        # Only the first run is noted now, since each needs the state that the one before it leaves.
        scores = (run() for run in itertools.chain(list(itertools.islice(deferred, 1)), deferred))
        size = self._network.step_frames // self._network.subsampling
        outputs = (output for run in scores for output in run.reshape(-1, size, run.shape[1]))
        return (
            [output[:count] for (_, count), output in zip(steps, outputs, strict=False) if count] for steps in ready
        )

    def _steps(self, frames: Matrix, ivector: Matrix | None, is_last: bool) -> Iterator[tuple[Matrix, int]]:
        """The graph's input for each step that `frames` complete, and how many rows of its output count at most."""
        step, lookahead = self._network.step_frames, self._network.layout.lookahead
        held = frames if self._held is None else np.concatenate([self._held, frames])
        self._count += len(frames)
        while self._count and (
            self._time < self._count if is_last else max(self._time, 0) + step + lookahead <= self._count
        ):
            first = self._time + lookahead - (self._count - len(held))
            rows = held.take(np.arange(first, first + step), axis=0, mode="clip")
            if ivector is not None:
                rows, dim = np.concatenate([rows, ivector.repeat(step, axis=0)], axis=1), rows.shape[1]
                if self._time > 0:  # as in Kaldi, each step's worth of times keeps the i-vector that it was first given
                    rows[: -lookahead % step, dim:] = self._ivector
                self._ivector = ivector
            yield rows, 0 if self._time < 0 else -((self._time - self._count) // self._network.subsampling)
            self._time += step
        self._held = held[-max(self._count - self._time - lookahead, 1) :]


class WindowedNetwork:
    """A feed-forward network, which is given each step with its context."""

    def __init__(self, model: LocalModel, options: Options, subsampling: int) -> None:
        self._model, self._options, self.subsampling = model, options, subsampling
        chunking = model.description.chunking
        self._unit = int(np.lcm(subsampling, chunking.modulus if chunking else 1))
        self.step_frames = -(-_LEAST_STEP_FRAMES // self._unit) * self._unit
        self._context = model.description.context or self._probe_context()
        self.lookahead = self._context[1]

    def start(self, profile: Profile) -> NetworkStream:
        """A new stream, whose share of the batches is added to `profile`."""
        return _WindowedStream(self, ContextWindow(*self._context, self._unit), profile)

    def defer(
        self, frames: Matrix, ivector: Matrix | None = None, profile: Profile | None = None
    ) -> Callable[[], Matrix]:
        """A function that gives the scores of a window."""
        return self._model.start_live(Utterance("live", frames, ivector), self._options, profile or Profile())

    def _probe_context(self) -> tuple[int, int]:
        """How far a change in a few frames reaches. It is trusted only if a window then gives the whole's scores."""
        unit, dim = self._unit, self._model.description.input_dim
        middle, rng = 2 * _MOST_CONTEXT // unit * unit, np.random.default_rng(0)
        frames = rng.standard_normal((2 * middle, dim), np.float32)
        whole, changed = self.defer(frames)(), frames.copy()
        changed[middle : middle + unit] += 10 * rng.standard_normal((unit, dim), np.float32)
        reached = np.append(np.flatnonzero((self.defer(changed)() != whole).any(axis=1)) * unit, middle)
        left, right = (int(reach) + 2 * unit for reach in (reached.max() - middle, middle - reached.min()))
        if max(left, right) <= _MOST_CONTEXT:
            window = self.defer(frames[middle - left : middle + unit + right])()
            if agree(window[left // unit], whole[middle // unit]):
                return left, right
        raise InputError(f"its output depends on frames over {_MOST_CONTEXT} away, or on where they are")


class _WindowedStream:
    def __init__(self, network: WindowedNetwork, window: ContextWindow, profile: Profile) -> None:
        self._network, self._window, self._profile = network, window, profile

    def push(self, inputs: Sequence[NetworkInput]) -> Iterator[list[Matrix]]:
        factor, windows = self._network.subsampling, [self._defer(*each) for each in inputs]
        return ([scores()[new.start // factor : -(-new.stop // factor)]] if scores else [] for scores, new in windows)

    def _defer(
        self, frames: Matrix, ivector: Matrix | None, is_last: bool
    ) -> tuple[Callable[[], Matrix] | None, slice]:
        rows, new = self._window.push(frames, is_last=is_last)
        return self._network.defer(rows, ivector, self._profile) if new.start < new.stop else None, new


def live_network(model: Forwarder, options: Options, subsampling: int) -> CarriedNetwork | WindowedNetwork:
    """Prepare a model for live streams, or refuse it with the reason. `subsampling` is the whole factor."""
    if not isinstance(model, LocalModel):
        raise InputError("its network is on a server")
    description = model.description
    if description.sample_rate or description.normalization:
        raise InputError(
            "it takes a waveform" if description.sample_rate else "it normalises each utterance as a whole"
        )
    if (chunking := description.chunking) and chunking.sees_end:
        raise InputError("it is bidirectional, so it needs the end of an utterance")
    if model.source.network.format == "nnet3":
        return CarriedNetwork(model, options, subsampling)
    if chunking and chunking.sees_start:
        raise InputError("it is recurrent, and only its original nnet3 file can carry the state")
    if description.origin == "nnet1" and not description.context:
        raise InputError("it is a recurrent nnet1 model, or pools over the utterance")
    return WindowedNetwork(model, options, subsampling)
