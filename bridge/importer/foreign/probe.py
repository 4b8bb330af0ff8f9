"""Trial runs of an exported model, under one candidate way of calling it."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge.errors import InputError
from bridge.frames.tolerance import agree
from bridge.importer.foreign.declarations import OUTPUT_LAYOUTS
from bridge.importer.graph_builder import MAX_TABLE, check_limit
from bridge.model.description import Description, OutputKind, Signature
from bridge.model.session import Session
from bridge.model.tensor_layout import make_feed, stack, unstack

Frames = NDArray[np.float32]

# Pairs of lengths to try, in turn, since a model may have a longest input. Each pair differs by a multiple
# of the usual subsampling factors. The round ones are for models that stack frames, and take only multiples.
FRAME_LENGTHS = (
    (61, 181),
    (37, 61),
    (13, 25),
    (5, 9),
    (601, 721),
    (120, 240),
    (128, 256),
    (24, 48),
    (56, 112),
    (1008, 2016),
)
SAMPLE_LENGTHS = ((8001, 27201), (1601, 4801), (9600, 28800), (16000, 32000), (10240, 20480))


def noise(frames: int, dim: int, scale: float = 1.0) -> Frames:
    """Features that differ with their length and scale, and never between runs."""
    check_limit(MAX_TABLE, frames * dim, "values in a trial input")
    rng = np.random.default_rng([frames, round(scale * 100)])
    return (scale * (rng.standard_normal((frames, dim)) + rng.standard_normal(dim) / 2)).astype(np.float32)


@dataclass(frozen=True)
class CallCandidate:
    """A way to call the model that is known to run, at two `lengths`."""

    session: Session
    signature: Signature
    dim: int
    lengths: tuple[int, int]
    _alone: dict[tuple[int, float], NDArray[Any]] = field(default_factory=dict, init=False)

    def alone(self, frames: int, scale: float = 1.0) -> NDArray[Any]:
        """[T, P]: the output for `noise` of that length and scale, run by itself."""
        if (frames, scale) not in self._alone:
            self._alone[frames, scale] = self._run(stack([noise(frames, self.dim, scale)]), [frames])[0]
        return self._alone[frames, scale]

    def output_kind(self) -> OutputKind:
        """Whether the rows sum to one, before or after exp."""
        y = self.alone(self.lengths[0]).astype(np.float64)
        with np.errstate(all="ignore"):
            if (y >= 0).all() and np.allclose(y.sum(1), 1, atol=5e-3):
                return "probabilities"
            return "log-probabilities" if np.allclose(np.exp(y).sum(1), 1, atol=5e-3) else "logits"

    def keeps_order(self) -> bool:
        """Whether a change to the end of the input shows far more in the output's last rows than in its first."""
        frames = self.lengths[0]
        x = noise(frames, self.dim)
        x[frames - frames // 3 :] = noise(frames, self.dim, 2.0)[frames - frames // 3 :]
        change = np.abs(self._run(stack([x]), [frames])[0].astype(float) - self.alone(frames)).mean(axis=1)
        third = len(change) // 3
        return bool(third and 4 * change[:third].max() < np.median(change[-third:]))

    def subsampling(self) -> int:
        """Input frames for each output frame."""
        short, long = self.lengths
        gained = len(self.alone(long)) - len(self.alone(short))
        return max(round((long - short) / gained if gained else long / len(self.alone(long))), 1)

    def batchable(self) -> "CallCandidate | None":
        """This candidate with a layout for batches, if utterances of one length cannot affect each other; else None."""
        if "B" not in self.signature.input_layout:
            return None
        layout = self.signature.output_layout
        for choice in ("BTD", "TBD") if layout == "TD" else (layout,):
            candidate = replace(self, signature=replace(self.signature, output_layout=choice))
            scales, frames = (1.0, 0.1, 8.0), self.lengths[0]
            with contextlib.suppress(InputError):
                outputs = candidate._run(stack([noise(frames, self.dim, s) for s in scales]), [frames] * 3)
                if all(agree(y, self.alone(frames, s)) for y, s in zip(outputs, scales, strict=True)):
                    return candidate
        return None

    def with_padding(self, description: Description) -> Description:
        """`description`, allowed to pad if nothing that is put in the padding changes any result."""
        short, long = self.lengths
        step = description.subsampling
        with contextlib.suppress(InputError):
            # Padding that leaks almost always shows at once; only then is the length rule worth finding.
            if short == long or not self._ignores_padding([short], long):
                return description
            grows_at = self._next_longer(short, step)
            offset = len(self.alone(short)) * step + 1 - grows_at
            padded = replace(description, batching="padded", length_offset=offset, shortest_padded=short)
            # Each phase of the subsampling meets the padding differently.
            lengths = sorted({short, grows_at - 1, grows_at, *range(short, short + min(step, 8)), long - 1})
            if not self._ignores_padding(lengths, long, padded):
                return description
            with contextlib.suppress(InputError):  # the model may refuse such a length anyway
                if not self._ignores_padding([short, long], 3 * long, padded):
                    return description
            for frames in (short // 4, short // 16):
                with contextlib.suppress(InputError):
                    if frames and self._ignores_padding([frames], long, padded):
                        padded = replace(padded, shortest_padded=frames)
                        continue
                break
            return padded
        return description

    def _ignores_padding(self, lengths: Sequence[int], longest: int, rule: Description | None = None) -> bool:
        every = [*lengths, longest]
        for x in self._paddings(every):
            outputs = self._run(x, every)
            for frames, y in zip(lengths, outputs, strict=False):
                expected = self.alone(frames)
                if rule and rule.output_frames(frames) != len(expected):
                    return False
                if not agree(y[: len(expected)], expected):
                    return False
        return True

    def _paddings(self, lengths: Sequence[int]) -> Iterator[Frames]:
        """The batch padded with loud noise, with zeros, and as the engine pads it."""
        x = stack([noise(frames, self.dim) for frames in lengths])
        is_padding = (np.arange(x.shape[1]) >= np.array(lengths)[:, None])[..., None]
        yield np.where(is_padding, noise(x.shape[1], self.dim, 30.0), x)
        yield np.where(is_padding, np.float32(0), x)
        yield x

    def _next_longer(self, frames: int, step: int) -> int:
        """The least length whose output is longer than that of `frames`."""
        low, high = frames, frames + step
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if len(self.alone(middle)) > len(self.alone(frames)) else (middle, high)
        return high

    def _run(self, x: Frames, lengths: Sequence[int]) -> list[NDArray[Any]]:
        signature = self.signature
        names = [name for name in (signature.output, signature.output_lengths) if name]
        return unstack(signature, len(lengths), *self.session.run(names, make_feed(signature, x, lengths)))


def find_candidates(
    session: Session, signature: Signature, dim: int, lengths: tuple[int, int], outputs: list[str], counts: list[str]
) -> list[CallCandidate]:
    """A candidate for each axis of `outputs` that may be time. `counts` are the outputs that may be lengths."""
    runs = [session.run(outputs + counts, make_feed(signature, stack([noise(n, dim)]), [n])) for n in lengths]
    by_name = {name: pair for name, *pair in zip(outputs + counts, *runs, strict=True)}
    candidates = []
    for name in outputs:
        short, long = by_name[name]
        for layout in _output_layouts(short.shape, long.shape, lengths[0] == lengths[1]) if short.size else []:
            rows = [y.shape[layout.index("T")] for y in (short, long)]
            fitting = (c for c in counts if all(_could_count(n, t) for n, t in zip(by_name[c], rows, strict=True)))
            found = replace(signature, output=name, output_layout=layout, output_lengths=next(fitting, ""))
            candidates.append(CallCandidate(session, found, dim, lengths))
    return candidates


def _could_count(value: NDArray[Any], rows: int) -> bool:
    """Whether an output may be the count of valid rows. Some exports give a row or two more than they count."""
    return value.size == 1 and max(rows - 2, 1) <= value.item() <= rows


def _output_layouts(short: tuple[int, ...], long: tuple[int, ...], is_fixed: bool) -> list[str]:
    """The axis that grows with the input is time. With a fixed length none does, and either may be."""
    layouts = []
    for layout in OUTPUT_LAYOUTS:
        if len(layout) == len(short) == len(long):
            a, b = dict(zip(layout, short, strict=True)), dict(zip(layout, long, strict=True))
            if (is_fixed or a["T"] < b["T"]) and a["D"] == b["D"] and a.get("B", 1) == b.get("B", 1) == 1:
                layouts.append(layout)
    return layouts if is_fixed else layouts[:1]
