"""Decode a chunk at a time, for when the best path so far decides the i-vector's weights or where to stop."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from bridge.arrays import Array
from bridge.dropin.online2.inputs import Arrivals
from bridge.dropin.online2.options import Online2Options, prefixed_words
from bridge.engine.live_network import CarriedNetwork
from bridge.errors import InputError
from bridge.forward.profile import Profile
from bridge.forward.request import NetworkInput
from bridge.kaldi.options import StandardOptions, option, parse_arguments
from bridge.search.beam_search import BeamSearch
from bridge.system.endpoints import Endpoints

# As in Kaldi, a weight can change until this many more frames of the search have come.
_UNSETTLED_FRAMES = 100


@dataclass
class SilenceWeighting(StandardOptions):
    """The options `--ivector-silence-weighting.*`."""

    silence_phones: str = option("", "Their ids, with colons between")
    silence_weight: float = option(1.0, "What a frame of them counts for in the i-vector")
    max_state_duration: float = option(-1.0, "A transition-id that lasts this many frames counts as silence")

    @functools.cached_property
    def phones(self) -> list[int]:
        """The ids of the phones of silence."""
        words = self.silence_phones.replace(",", ":").split(":")
        if not all(word.isdecimal() and len(word) < 10 for word in words):
            raise InputError(f"expected silence phones such as 1:2:3, found {self.silence_phones[:80]!r}")
        return list(map(int, words))

    def update(self, weights: Array, alignment: Array, phones: Array, frames: int) -> Array:
        """The `weights` of the search's frames, now for that many, given the best path and its `phones`.

        Frames that have not been searched yet are taken to be like the last that has.
        """
        first = max(len(weights) - _UNSETTLED_FRAMES, 0)
        is_silent = np.isin(phones[first:], self.phones)
        if self.max_state_duration > 0:
            runs = (np.diff(alignment[first:], prepend=0) != 0).cumsum()
            is_silent |= np.bincount(runs)[runs] >= int(self.max_state_duration)
        known = np.append(weights[:first], np.where(is_silent, self.silence_weight, 1))
        return np.append(known, np.full(frames - len(known), known[-1] if len(known) else self.silence_weight))


@dataclass(frozen=True)
class Feedback:
    """What the search's progress is used for."""

    weighting: SilenceWeighting | None
    endpoints: Endpoints | None

    @classmethod
    def of(cls, argv: Sequence[str], args: Online2Options) -> Self | None:
        """What a command asks for, if anything."""
        weighting = parse_arguments(SilenceWeighting, prefixed_words(argv, "ivector-silence-weighting"))[0]
        is_weighted = args.ivector_extraction_config and weighting.silence_weight != 1 and weighting.silence_phones
        rules = dict(word.partition("=")[::2] for word in prefixed_words(argv, "endpoint"))
        endpoints = Endpoints().with_options(rules)
        if args.do_endpointing and not endpoints.silence_phones:
            raise InputError("--do-endpointing needs --endpoint.silence-phones")
        if not (is_weighted or args.do_endpointing):
            return None
        return cls(weighting if is_weighted else None, endpoints if args.do_endpointing else None)

    def decode(
        self, arrivals: Arrivals, network: CarriedNetwork, phone_of: Array, frame_seconds: float, search: BeamSearch
    ) -> None:
        """Advance a new search through an utterance, or up to its endpoint. `phone_of` is by transition-id."""
        _, features, ready, ivectors, ends, cmvn = arrivals
        inputs = copy.deepcopy(cmvn).apply(features) if cmvn else features
        stream, factor, step = network.start(Profile()), network.subsampling, network.step_frames
        weights, alignment, traced, given, count = np.empty(0), np.empty(0, int), np.empty(0, int), 0, 0
        for chunk, (count, end) in enumerate(zip(ready.tolist(), ends.tolist(), strict=True), 1):
            if self.weighting:
                weights = self.weighting.update(weights, traced, phone_of[traced], -(-count // factor))
            if chunk < len(ready) and count < search.frames * factor + step + network.layout.lookahead:
                continue
            counted = weights.repeat(factor)[:end] if self.weighting else np.ones(end)
            ivector = ivectors.reweigh(counted) if ivectors else None
            for block in next(stream.push([NetworkInput(inputs[given:count], ivector, chunk == len(ready))])):
                search.advance(block)
            if not search.has_tokens:
                break
            given, before, alignment = count, alignment, search.best_path(use_finals=False).alignment
            # Kaldi traces back only to where the paths part, and keeps the transition that it had out of there.
            kept = min(np.append(before != alignment[: len(before)], True).argmax() + 1, len(before))
            traced = np.append(traced[:kept], alignment[kept:])
            if self.endpoints:
                trailing = np.append(np.isin(phone_of[alignment[::-1]], self.endpoints.silence_phones), False).argmin()
                seconds, silence = (frame_seconds * int(frames) for frames in (len(alignment), trailing))
                if self.endpoints.fires(seconds, silence, search.relative_cost):
                    break
        if ivectors:
            ivectors.end(count)
        if cmvn:
            cmvn.apply(features[:count])
