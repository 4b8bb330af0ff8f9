"""Join utterances with their i-vectors, and skip those that nnet3's programs do."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace

from bridge.dropin.options import Nnet3Options
from bridge.forward.request import Utterance
from bridge.kaldi.readers import RandomAccessTable
from bridge.kaldi.specifiers import parse_rspecifier
from bridge.kaldi.text import read_map

log = logging.getLogger(__name__)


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
                    utterance = replace(utterance, ivectors=found)
            note(key, bool(problem))
            if problem:
                log.warning("%s %s", problem, key)
            else:
                yield utterance
