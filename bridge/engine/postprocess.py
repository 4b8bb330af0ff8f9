"""The steps after the network."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from bridge.engine.validate import check_priors, is_finite
from bridge.errors import InputError, error_context
from bridge.forward.request import Matrix, Options
from bridge.frames.pooling import pool
from bridge.model.description import Description

log = logging.getLogger(__name__)

# Kaldi adds this before a log.
TINY = np.float32(1e-20)
# Every step passes over a block, so it should stay in the processor's cache.
_BLOCK_BYTES = 1 << 19


@dataclass(frozen=True)
class ScoreSteps:
    """The log, priors, scale and exp applied to scores, in order. Requests with equal steps can share a batch."""

    log: bool = False
    log_priors: bytes = b""
    scale: float = 1.0
    exp: bool = False

    def apply(self, block: Matrix) -> None:
        """Turn a block of the network's output into scores, in place."""
        with np.errstate(all="ignore"):
            if self.log:
                np.log(np.add(block, TINY, out=block), out=block)
            if self.log_priors:
                block -= np.frombuffer(self.log_priors, np.float32)
            if self.scale != 1:
                block *= np.float32(self.scale)
            if self.exp:
                np.exp(block, out=block)


@dataclass(frozen=True)
class Postprocessor:
    """The steps that turn one model's output into what one request asked for."""

    options: Options
    output: str
    """The graph output to start from."""
    before_pooling: ScoreSteps
    steps: ScoreSteps
    on_device: ScoreSteps = field(default_factory=ScoreSteps)

    @classmethod
    def plan(cls, options: Options, description: Description, *, use_device: bool) -> Self:
        """Choose the output and the steps for `options`. Priors that do not fit are refused."""
        check_priors(options, description.output_dim)
        signature, priors = description.signature, options.log_priors
        if options.use_priors and description.priors:
            with np.errstate(all="ignore"):
                stored = np.log(np.array(description.priors, np.float32))
            priors = stored if priors is None else stored + priors
        skips = options.no_softmax and bool(signature.logits)
        output = signature.logits if skips else signature.output
        # A softmax that is spelled out in other operators cannot be skipped; its log decodes the same.
        undoes = options.no_softmax and not skips and description.output_kind == "probabilities"
        steps = ScoreSteps(
            log=options.apply_log or (undoes and not options.pool),
            log_priors=b"" if priors is None else np.asarray(priors, np.float32).tobytes(),
            scale=options.acoustic_scale,
            exp=options.apply_exp,
        )
        if use_device and not options.pool and description.output_dim and signature.output_layout[-1] == "D":
            return cls(options, output, ScoreSteps(), ScoreSteps(), steps)
        return cls(options, output, ScoreSteps(log=undoes and bool(options.pool)), steps)

    def rows(self, frames: int) -> int:
        """The length of the result for an output of `frames`."""
        return -(-frames // (self.options.pool_stride or frames)) if self.options.pool else frames

    def apply(self, key: str, parts: Iterable[Matrix], frames: int) -> Iterator[Matrix]:
        """The result in blocks, for an utterance's output in `parts`, which are overwritten."""
        options = self.options
        blocks = (block for part in parts for block in _blocks(part))
        if options.pool:
            checked = (self._checked(key, block, self.before_pooling) for block in blocks)
            blocks = (block for block in pool(checked, frames, options.pool, options.pool_stride or frames))
        should_warn = options.apply_log and self.steps.log
        for block in blocks:
            if should_warn and (block.min() < 0 or block.max() > 1):
                log.warning("Applying 'log()' to data which don't seem to be probabilities, %s", key)
                should_warn = False
            yield self._checked(key, block, self.steps)

    def in_place(self, key: str, output: Matrix) -> None:
        """Turn contiguous rows of the network's output into scores, with no pooling."""
        self._checked(key, output, self.steps)

    def _checked(self, key: str, block: Matrix, steps: ScoreSteps) -> Matrix:
        with error_context(f"utterance {key}"):
            check_priors(self.options, block.shape[1])
            steps.apply(block)
            if not is_finite(block):
                raise InputError("NaN or inf found in the output")
        return block


def _blocks(part: Matrix) -> Iterator[Matrix]:
    rows = max(_BLOCK_BYTES // (4 * part.shape[1]), 1)
    return (np.ascontiguousarray(part[start : start + rows], np.float32) for start in range(0, len(part), rows))
