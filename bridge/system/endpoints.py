"""When an utterance of a live stream ends: Kaldi's rules, under Kaldi's option names."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from bridge.errors import InputError
from bridge.kaldi.options import StandardOptions, option, parse_arguments
from bridge.lm.phrases import BETWEEN_PHRASES_COST

# Whatever the rules say. It bounds what a stream holds, and what a client must keep in case its server dies.
LONGEST_UTTERANCE_SECONDS = 120
_BREATH_WORDS, _MOST_LIVE_WORDS = 20, 250

_CONDITIONS = ("must-contain-nonsilence", "min-trailing-silence", "max-relative-cost", "min-utterance-length")
ENDPOINT_OPTIONS = ("endpoint.silence-phones", *(f"endpoint.rule{n}.{name}" for n in "12345" for name in _CONDITIONS))


@dataclass
class EndpointRule(StandardOptions):
    """One of Kaldi's rules for ending a live utterance. It fires when all of its conditions hold."""

    must_contain_nonsilence: bool = option(True, "The best path has more than silence")
    min_trailing_silence: float = option(0.0, "It ends with this many seconds of silence")
    max_relative_cost: float = option(math.inf, "The best path to a final state costs at most this much more")
    min_utterance_length: float = option(0.0, "The utterance has lasted this many seconds")


@dataclass(frozen=True)
class Endpoints:
    """An utterance ends when any rule fires."""

    silence_phones: tuple[int, ...] = ()
    """If empty, those that belong to no word."""
    rules: tuple[EndpointRule, ...] = (
        EndpointRule(must_contain_nonsilence=False, min_trailing_silence=5.0),
        EndpointRule(min_trailing_silence=0.5, max_relative_cost=2.0),
        EndpointRule(min_trailing_silence=1.0, max_relative_cost=8.0),
        EndpointRule(min_trailing_silence=2.0),
        EndpointRule(must_contain_nonsilence=False, min_utterance_length=20.0),
    )

    def with_options(self, options: Mapping[str, object]) -> Self:
        """These rules, changed by options such as `endpoint.rule2.min-trailing-silence`. `endpoint.` is optional."""
        phones, rules = self.silence_phones, list(self.rules)
        for given, value in options.items():
            name = given.lower().replace("_", "-").removeprefix("--").removeprefix("endpoint.")
            if name == "silence-phones" and re.fullmatch(r"([0-9]{1,9}(:[0-9]{1,9})*)?", str(value)):
                phones = tuple(int(phone) for phone in str(value).split(":") if phone)
            elif f"endpoint.{name}" in ENDPOINT_OPTIONS[1:]:
                rule, flag = name.removeprefix("rule").split(".")
                field, parsed = flag.replace("-", "_"), parse_arguments(EndpointRule, [f"--{flag}={value}"])[0]
                rules[int(rule) - 1] = replace(rules[int(rule) - 1], **{field: getattr(parsed, field)})
            else:
                raise InputError(
                    f"Invalid option {given[:80]}={str(value)[:80]}: expected one such as "
                    "endpoint.rule2.min-trailing-silence=0.5 or endpoint.silence-phones=1:2:3"
                )
        return replace(self, silence_phones=phones, rules=tuple(rules))

    def for_phrases(self, most_words: int) -> Self:
        """These rules, for a list whose longest phrase has that many words. A phrase that is cut in two is not heard.

        So an utterance's length never ends it within a phrase and, if a phrase is long, nor does a pause for breath.
        """
        if most_words > _MOST_LIVE_WORDS:
            raise InputError(
                f"a phrase has {most_words} words: expected at most {_MOST_LIVE_WORDS} in a live stream, "
                f"whose utterances last at most {LONGEST_UTTERANCE_SECONDS} s"
            )

        def between_phrases(rule: EndpointRule) -> EndpointRule:
            may_cut = rule.min_utterance_length > 0 or (rule.must_contain_nonsilence and most_words > _BREATH_WORDS)
            is_open = may_cut and rule.max_relative_cost == math.inf
            return replace(rule, max_relative_cost=BETWEEN_PHRASES_COST) if is_open else rule

        return replace(self, rules=tuple(map(between_phrases, self.rules)))

    def is_reached(self, seconds: float, trailing_silence: float, relative_cost: Callable[[], float]) -> bool:
        """Whether an utterance of that length and state ends, by a rule or by our limit."""
        return seconds >= LONGEST_UTTERANCE_SECONDS or self.fires(seconds, trailing_silence, relative_cost)

    def fires(self, seconds: float, trailing_silence: float, relative_cost: Callable[[], float]) -> bool:
        """Whether any of the rules holds."""
        return any(
            (seconds > trailing_silence or not rule.must_contain_nonsilence)
            and trailing_silence >= rule.min_trailing_silence
            and seconds >= rule.min_utterance_length
            and relative_cost() <= rule.max_relative_cost
            for rule in self.rules
        )
