"""What nnet3-compute and nnet3-latgen-faster share: options, i-vectors, and skipping."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bridge.cli.standing_in import BridgeOptions
from bridge.engine.request import Options, Utterance
from bridge.errors import InputError
from bridge.kaldi.options import option
from bridge.kaldi.readers import RandomAccessTable
from bridge.kaldi.specifiers import parse_rspecifier
from bridge.kaldi.text import read_map

log = logging.getLogger(__name__)


@dataclass
class Nnet3Options(BridgeOptions):
    IGNORED = (
        *("optimization.*", "computation.debug", "debug-computation", "cuda-*"),
        *("minibatch-size", "edge-minibatch-size", "partial-minibatch-factor", "ensure-exact-final-context"),
    )

    frame_subsampling_factor: int = option(1, "Give every this-many-th frame; 3 for most chain models")
    frames_per_chunk: int = option(50, "Input frames in a chunk; matters with recurrence or online i-vectors")
    extra_left_context: int = option(0, "Frames of context beyond what the network needs, for recurrences")
    extra_right_context: int = option(0, "The same on the right, for backward recurrences")
    extra_left_context_initial: int = option(-1, "If 0 or more, --extra-left-context for the first chunk")
    extra_right_context_final: int = option(-1, "If 0 or more, --extra-right-context for the last chunk")
    ivectors: str = option("", "Rspecifier of one i-vector for each utterance or, with --utt2spk, speaker")
    utt2spk: str = option("", "Rspecifier of each utterance's speaker, for --ivectors")
    online_ivectors: str = option("", "Rspecifier of i-vectors estimated online, as matrices")
    online_ivector_period: int = option(0, "Frames for each row of --online-ivectors")
    looped: bool = option(False, "Faster: change online i-vectors as Kaldi's looped decoder does", ours=True)

    def nnet3_request(self, **others: Any) -> Options:
        """The engine's options."""
        if self.ivectors and self.online_ivectors:
            raise InputError("expected --ivectors or --online-ivectors, not both")
        if self.online_ivectors and self.online_ivector_period < 1:
            raise InputError("--online-ivectors needs --online-ivector-period")
        if (factor := self.frame_subsampling_factor) < 1:
            raise InputError(f"Invalid option --frame-subsampling-factor={factor}: expected 1 or more")
        period = self.online_ivector_period if self.online_ivectors else 0
        return self.request(online_ivector_period=period, **others)


def with_ivectors(
    utterances: Iterable[Utterance], args: Nnet3Options, note: Callable[[str, bool], object]
) -> Iterator[Utterance]:
    """Add i-vectors. As in Kaldi, an utterance that is empty or has none is skipped with a warning.

    `note(key, is_skipped)` is called for each utterance, in order.
    """
    with ExitStack() as stack:
        table = speakers = None
        if rspecifier := args.ivectors or args.online_ivectors:
            table = stack.enter_context(RandomAccessTable(rspecifier, 1 if args.ivectors else 2))
        if args.ivectors and args.utt2spk:
            speakers = read_map(parse_rspecifier(args.utt2spk).rxfilename)
        for utterance in utterances:
            key, problem = utterance.key, ""
            if not len(utterance.features):
                problem = "Zero-length utterance:"
            elif table:
                owner = key if speakers is None else speakers.get(key)
                if owner is None or (found := table.get(owner)) is None:
                    problem = f"No {'' if args.ivectors else 'online '}iVector available for utterance"
                else:
                    utterance = replace(utterance, ivectors=np.atleast_2d(found).astype(np.float32, copy=False))
            note(key, bool(problem))
            if problem:
                log.warning("%s %s", problem, key)
            else:
                yield utterance
