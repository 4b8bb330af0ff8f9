"""The text of a CTC graph's transition model and transducers.

Each token is a one-state phone, once for each position in a word, and its pdf is the token's column. The
blank is two phones: one inside words and one between them. So lattice-align-words works as it does for any
Kaldi system, and a word ends with its last token, not with the pause after it.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from bridge.ctc.alphabet import Alphabet
from bridge.ctc.spelling import Spelling
from bridge.transcripts.scripts import is_unspaced

_POSITIONS = ("begin", "internal", "end", "singleton")


class Phones:
    """The phones of a CTC graph. Phone ids count from 1. After them come the disambiguation symbols #0, #1, ..."""

    def __init__(self, alphabet: Alphabet) -> None:
        self.alphabet = alphabet
        special = {alphabet.blank: ("nonword", "internal"), alphabet.separator: ("nonword",)}
        pairs = [(c, where) for c in range(len(alphabet.tokens)) for where in special.get(c, _POSITIONS)]
        self.ids = {pair: number for number, pair in enumerate(pairs, 1)}

    def disambiguation(self, number: int) -> int:
        """The id of the disambiguation symbol #`number`."""
        return len(self.ids) + 1 + number

    def symbols(self) -> Iterator[str]:
        """The lines of phones.txt."""
        yield "<eps> 0"
        for (column, where), phone in self.ids.items():
            yield f"{self.alphabet.tokens[column].replace(' ', '<space>')}_{where[0].upper()} {phone}"

    def word_boundary(self) -> Iterator[str]:
        """The lines of phones/word_boundary.int."""
        return (f"{phone} {where}" for (_, where), phone in self.ids.items())

    def transition_model(self) -> Iterator[str]:
        """The lines of the transition model.

        Phone p has transition-id 2p - 1 for its self-loop and 2p for its exit. Neither costs anything.
        """
        yield f"<TransitionModel> <Topology> <TopologyEntry> <ForPhones> {' '.join(map(str, self.ids.values()))}"
        yield "</ForPhones> <State> 0 <PdfClass> 0 <Transition> 0 0.5 <Transition> 1 0.5 </State>"
        yield f"<State> 1 </State> </TopologyEntry> </Topology> <Triples> {len(self.ids)}"
        yield from (f"{phone} 0 {column}" for (column, _), phone in self.ids.items())
        yield f"</Triples> <LogProbs> [ {'0 ' * (2 * len(self.ids) + 1)}] </LogProbs> </TransitionModel>"

    def topology(self, otherwise: int) -> Iterator[str]:
        """The lines of the transducer H.

        Phones to transition-ids, in Kaldi's reordered convention: a phone's exit, then its self-loops.

        State p is inside phone p. Equal tokens need a blank between them, so they lead nowhere, and every other phone
        is reached through the failure label `otherwise`. That keeps the size linear.
        """
        blank = self.alphabet.blank
        hub, nowhere = len(self.ids) + 1, len(self.ids) + 2
        pause = self.ids[blank, "nonword"]
        yield from (f"0 {pause} 0 {2 * pause}", f"0 {hub} {otherwise} 0", "0")
        for (column, where), phone in self.ids.items():
            yield from (f"{phone} {phone} 0 {2 * phone - 1}", f"{phone} {hub} {otherwise} 0", f"{phone}")
            if column != blank:
                gap = self.ids[blank, "internal"] if where in ("begin", "internal") else pause
                yield from (f"{hub} {phone} {phone} {2 * phone}", f"{phone} {gap} 0 {2 * gap}")
                same = (self.ids.get((column, position)) for position in (*_POSITIONS, "nonword"))
                yield from (f"{phone} {nowhere} {other} 0" for other in same if other)


def lexicon(spellings: Sequence[Spelling], phones: Phones, words: dict[str, int]) -> Iterator[str]:
    """L: phones to words. A separator, if the model has one, is allowed at the ends, and needed between words
    unless one of them is in a script without spaces.
    """
    start, after_word, after_separator = 0, 1, 2
    backoff = f"{phones.disambiguation(0)} {words['#0']}"
    yield from (f"{start} {start} {backoff}", f"{start}")
    if (column := phones.alphabet.separator) is None:
        after_word, entries = start, [start]
    else:
        entries = [start, after_separator]
        yield from (f"{state} {after_separator} {phones.ids[column, 'nonword']} 0" for state in range(3))
        yield from (f"{after_word} {after_word} {backoff}", f"{after_word}", f"{after_separator}")
    sharing, numbered = Counter(spelling.text for spelling in spellings), Counter[str]()
    new_states = itertools.count(3)
    for spelling in spellings:
        states = {position: next(new_states) for position in sorted({a for arc in spelling.arcs for a in arc[:2]})}
        sources = {*entries, after_word} if is_unspaced(spelling.text[0]) else entries
        target = start if is_unspaced(spelling.text[-1]) else after_word
        if sharing[spelling.text] > 1:
            numbered[spelling.text] += 1
            yield f"{states[spelling.length]} {target} {phones.disambiguation(numbered[spelling.text])} 0"
        else:
            states[spelling.length] = target
        for first, last, column in spelling.arcs:
            begins, ends = first == 0, last == spelling.length
            where = ("singleton" if begins else "end") if ends else ("begin" if begins else "internal")
            for source in sorted(sources) if begins else [states[first]]:
                yield f"{source} {states[last]} {phones.ids[column, where]} {words[spelling.word] * begins}"
